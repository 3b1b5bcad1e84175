"""`reuse` copies an earlier job's results for identical requests, and runs only the rest."""

import hashlib
import json
import shutil

import pytest

from crossdock import CrossdockError
from support.engine import MODEL, answers
from support.stack import collect, job_file, policy, pool, text_of


@pytest.fixture
async def front(stack, engine):
    return await stack.router(
        policy(pool(engine, usd_per_million_tokens={"input": 1, "output": 1}))
    )


def ran(engine):
    prompts = sorted(seen.prompt for seen in engine.seen)
    engine.seen.clear()
    return prompts


async def test_only_new_rows_run_wherever_the_old_ones_have_moved(front, engine):
    old = [f"row {n}" for n in range(150)]
    first, _ = await front.run_job(job_file(old))
    ran(engine)
    rows = ["new 1", *reversed(old[5:]), "new 2"]
    job, results = await front.run_job(job_file(rows), reuse=first.id)
    assert ran(engine) == ["new 1", "new 2"]
    assert [text_of(result) for result in results] == rows
    assert [result["custom_id"] for result in results] == [f"id-{n}" for n in range(147)]
    assert [bool(r["crossdock"].get("reused")) for r in results] == [False, *[True] * 145, False]
    assert (job.completed, job.reused_lines, job.usage.completion_tokens) == (147, 145, 4)
    assert job.usd == pytest.approx(first.usd * 2 / 150)


async def test_each_result_is_reused_once(front, engine):
    async def numbered(request, body):
        message = {"role": "assistant", "content": f"sample {len(engine.seen)}"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return await answers(200, {"choices": [choice]})(request, body)

    await front.apply(policy(pool(engine, max_concurrency=1, features=["-resume"])))
    engine.script = numbered
    first, before = await front.run_job(job_file(["same"] * 3))
    job, after = await front.run_job(job_file(["same"] * 4), reuse=first.id)
    assert job.reused_lines == 3 and len({text_of(result) for result in after}) == 4
    assert list(map(text_of, after[:3])) == list(map(text_of, before))


async def test_a_request_that_differs_or_that_failed_runs(front, engine):
    async def fails_on_b(request, body):
        if body["messages"][-1]["content"] == "b":
            return await answers(400, {"error": {"message": "no"}})(request, body)
        return None

    engine.script = fails_on_b
    first, _ = await front.run_job(job_file(["a", "b", "c"], temperature=0))
    engine.script = None
    ran(engine)
    lines = [json.loads(line) for line in job_file(["a", "b", "c"], temperature=0).splitlines()]
    lines[0]["body"] = dict(reversed(lines[0]["body"].items()))
    lines[2]["body"]["temperature"] = 1
    job, _ = await front.run_job("\n".join(map(json.dumps, lines)).encode(), reuse=first.id)
    assert (ran(engine), job.completed) == (["b", "c"], 3)


async def test_another_revision_or_model_reuses_nothing(stack, engine):
    engine.models = [MODEL, "other"]
    front = await stack.router(policy(pool(engine, revision="1"), aliases={"best": MODEL}))
    data = job_file(["a"], model="best")
    first, _ = await front.run_job(data)

    async def reused(rules):
        await front.apply(rules)
        return (await front.client.submit_job(data, reuse=first.id, dry_run=True)).reused_lines

    assert await reused(policy(pool(engine, revision="2"), aliases={"best": MODEL})) == 0
    assert await reused(policy(pool(engine, revision="1"), aliases={"best": "other"})) == 0
    assert await reused(policy(pool(engine, revision="1"), aliases={"best": MODEL})) == 1


async def test_only_the_tenants_own_jobs_can_be_reused(stack, engine):
    tenants = {
        name: {"key_sha256": hashlib.sha256(name.encode()).hexdigest(), "admin": name == "admin"}
        for name in ("owner", "other", "admin")
    }
    front = await stack.router(policy(engine, tenants=tenants))
    first = await front.client_for("owner").submit_job(job_file(["a"]))
    await front.client_for("owner").wait_for_job(first.id)
    for name in ("other", "admin"):
        client = front.client_for(name)
        with pytest.raises(CrossdockError):
            await client.submit_job(job_file(["a"]), reuse=first.id)
        assert not (await client.submit_job(job_file(["a"]), reuse="latest")).reused_lines


async def test_the_new_job_outlives_the_old(stack, engine):
    front = await stack.router(policy(engine), redis=await stack.redis())
    first, _ = await front.run_job(job_file(["a", "b"]))
    await front.admin("DrainPool", pool="gpu", drain=True)
    job = await front.client.submit_job(job_file(["b", "c", "a"]), reuse=first.id)
    (folder,) = [p for p in stack.blobs.rglob(first.id.removeprefix("batch_")) if p.is_dir()]
    shutil.rmtree(folder)
    await front.admin("DrainPool", pool="gpu", drain=False)
    await front.client.wait_for_job(job.id, timeout=30)
    assert list(map(text_of, await collect(front.client.results(job.id)))) == ["b", "c", "a"]


async def test_a_dry_run_and_a_sample_count_the_reuse(front, engine):
    first, _ = await front.run_job(job_file([f"row {n}" for n in range(30)]))
    data = job_file([f"row {n}" for n in range(40)])
    checked = await front.cli("batch", "submit", "-", "--reuse", first.id, "--dry-run", stdin=data)
    assert "40 lines (30 reused)" in checked.out
    sample, _ = await front.run_job(data, reuse=first.id, sample=40)
    estimate = await front.client.estimate_job(sample.id)
    assert (sample.reused_lines, estimate.completion_tokens.estimate) == (30, 20)
    assert estimate.usd.estimate == pytest.approx(first.usd / 3)


async def test_over_http(front, engine):
    first, _ = await front.run_job(job_file(["a"]))
    ran(engine)
    file = await front.openai.files.create(file=("a.jsonl", job_file(["b", "a"])), purpose="batch")
    batch = await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="1h",
        extra_body={"crossdock": {"reuse": first.id}},
    )
    assert (await front.client.wait_for_job(batch.id, timeout=30)).reused_lines == 1
    assert ran(engine) == ["b"]


async def test_a_job_that_has_not_ended_cannot_be_reused(front):
    await front.admin("DrainPool", pool="gpu", drain=True)
    first = await front.client.submit_job(job_file(["a"]))
    with pytest.raises(CrossdockError, match=first.id):
        await front.client.submit_job(job_file(["a"]), reuse=first.id)
