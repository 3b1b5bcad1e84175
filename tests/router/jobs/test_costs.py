import json

import pytest

from support.engine import answers, chunk
from support.stack import chat, job_file, policy, pool


@pytest.mark.parametrize(("billing", "share"), [("reserved", 0), ("on_demand", 1), ("spot", 1)])
async def test_only_rented_capacity_adds_to_the_bill(stack, engine, tpu, billing, share):
    priced = pool(tpu, usd_per_endpoint_hour=36_000, billing=billing)
    front = await stack.router(policy(engine, priced))
    job, _ = await front.run_job(job_file(["a b c"] * 4))
    assert job.usd > 0 and job.added_usd == pytest.approx(share * job.usd)
    assert json.loads(job.batch_json)["crossdock"]["added_usd"] == job.added_usd
    said = (await front.cli("batch", "status", job.id)).out
    assert "added to the bill" in said and ("already paid for" in said) == (not share)


async def test_cached_tokens_have_their_own_price_in_jobs_and_reports(stack, engine):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10}
    usage["prompt_tokens_details"] = {"cached_tokens": 900}
    choice = {"index": 0, "message": {"content": "hi"}, "finish_reason": "stop"}
    engine.script = answers(200, chunk() | {"choices": [choice], "usage": usage})
    prices = {"input": 1000, "cached_input": 100, "output": 4000}
    front = await stack.router(policy(pool(engine, usd_per_million_tokens=prices)))
    job, (result,) = await front.run_job(job_file(["hi"], max_tokens=10))
    await front.post(chat("hi"))
    each = 0.1 + 0.09 + 0.04
    assert [job.usd, job.added_usd, result["crossdock"]["usd"]] == pytest.approx([each] * 3)
    assert (await front.admin("GetReport")).total_usd == pytest.approx(2 * each)
