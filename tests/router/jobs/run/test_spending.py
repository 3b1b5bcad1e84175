"""A job pauses at `max_usd`, a submit warns of the tenant's budget, and tenants see their spend."""

import pytest

from support.stack import collect, job_file, keyed, policy, pool
from support.waiting import until

DOLLAR_A_LINE = {"usd_per_million_tokens": {"input": 0, "output": 1e6}}


def tenant(name, **settings):
    return {name: keyed(name) | settings}


@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_job_pauses_at_its_limit_and_goes_on_when_that_is_raised(stack, replicas):
    engine, redis = await stack.engine(prefill=0.05), await stack.redis()
    rules = policy(pool(engine, max_concurrency=6, **DOLLAR_A_LINE))
    front, *_ = fronts = [await stack.router(rules, redis=redis) for _ in range(replicas)]
    job = await front.client.submit_job(job_file(["word"] * 300), max_usd=40)
    await front.job_reaches(job.id, lambda job: job.paused)

    async def is_quiet():
        seen = await front.client.get_job(job.id)
        return not sum([await each.running() for each in fronts]) and seen

    job = await until(is_quiet)
    assert 40 <= job.usd <= 40 + 6 and "max_usd" in job.waiting
    assert (await front.client.resume_job(job.id)).paused
    engine.prefill = 0
    assert (await front.cli("batch", "update", job.id, "--max-usd", 1000)).code == 0
    job = await front.client.wait_for_job(job.id, timeout=60)
    assert (job.completed, job.usd) == (300, 300)
    assert len(await collect(front.client.results(job.id))) == 300


async def test_the_limit_over_http(stack, engine):
    front = await stack.router(policy(pool(engine, max_concurrency=1, **DOLLAR_A_LINE)))
    engine.prefill = 0.05
    file = await front.openai.files.create(file=("a.jsonl", job_file(["a"] * 9)), purpose="batch")
    batch = await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="1h",
        extra_body={"crossdock": {"max_usd": 2}},
    )
    await front.job_reaches(batch.id, lambda job: job.paused)
    assert (await front.post({"max_usd": -1}, f"/v1/batches/{batch.id}")).status == 400
    assert (await front.post({"max_usd": 9}, f"/v1/batches/{batch.id}")).status == 200
    assert (await front.client.wait_for_job(batch.id, timeout=30)).completed == 9


async def test_a_submit_warns_if_the_job_exceeds_what_the_tenant_has_left(stack, engine):
    tenants = tenant("team", usd_per_month=25)
    front = await stack.router(policy(pool(engine, **DOLLAR_A_LINE), tenants=tenants))
    for lines, warns in ((20, False), (30, True)):
        data = job_file(["a"] * lines, max_tokens=1)
        job = await front.client_for("team").submit_job(data, dry_run=True)
        assert any("$25.00 left this month" in warning for warning in job.warnings) == warns


async def test_a_tenants_report_has_only_its_own_rows(stack, engine):
    tenants = tenant("team") | tenant("rival")
    front = await stack.router(policy(pool(engine, **DOLLAR_A_LINE), tenants=tenants))
    for name, lines in (("team", 2), ("rival", 5)):
        job = await front.client_for(name).submit_job(job_file(["a"] * lines))
        await front.client_for(name).wait_for_job(job.id)
    shown = await front.cli("report", "--json", CROSSDOCK_API_KEY="team")
    assert shown.json["total_usd"] == 2 and "rival" not in shown.out
    assert "Total cost: $2" in (await front.cli("report", CROSSDOCK_API_KEY="team")).out
