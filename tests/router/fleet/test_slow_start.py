"""A deadline on a pool that takes time to start, through live routers."""

import socket

import pytest

from support.stack import job_file, policy, pool
from support.waiting import until


@pytest.fixture
def addresses(stack, monkeypatch):
    """What the pool's name resolves to."""
    found = ["127.0.0.1"]

    async def look_up(host, port):
        return [(socket.AF_INET, 0, 0, "", (address, port)) for address in found]

    monkeypatch.setattr("crossdock_router.fleet.discovery.dns._addresses_of", look_up)
    stack.use_timings(dns_interval=0.1)
    return found


async def scale_reaches(front, condition):
    async def reached():
        answer = await (await front.request("GET", "/scale/gpu")).json()
        return "endpoints" in answer and condition(answer) and answer

    return await until(reached)


@pytest.mark.full
async def test_a_submit_and_scale_allow_for_the_start(stack, addresses):
    engine = await stack.engine(prefill=0.25)
    url = f"dns+http://workers.test:{engine.port}"
    front = await stack.router(policy(pool(url, max_concurrency=1, start_time="10m")))
    lines = job_file(["a"] * 4000, max_tokens=1)
    await front.run_job(job_file(["a"] * 2, max_tokens=1))

    job = await front.client.submit_job(lines, deadline=1000)
    assert not job.warnings  # though the one endpoint that is up needs over 1,000 s
    asked = await scale_reaches(front, lambda answer: answer["starting"])
    assert (asked["starting"], asked["start_seconds"]) == (asked["endpoints"] - 1, 600)
    late = await front.client.submit_job(lines, deadline=500)
    assert "cannot be met" in late.warnings[0]

    for each in (job, late):
        await front.client.cancel_job(each.id)
        await front.client.wait_for_job(each.id)
    assert (await scale_reaches(front, bool))["endpoints"] >= asked["endpoints"]
    assert "starting; a start takes 10m (start_time)" in (await front.cli("pools")).err


async def test_replicas_measure_a_start_from_zero_and_agree(stack, engine, addresses):
    addresses.clear()
    rules, redis = policy(pool(f"dns+http://workers.test:{engine.port}")), await stack.redis()
    first, second = [await stack.router(rules, redis) for _ in range(2)]
    await scale_reaches(first, lambda answer: answer["endpoints"] == 0)
    job = await first.client.submit_job(job_file(["a"]))
    assert "'gpu' is starting" in job.warnings[0]

    async def pool_of_second():
        (found,) = await second.client.list_pools()
        return found

    async def shows(field):
        return getattr(await pool_of_second(), field)

    assert await until(lambda: shows("starting")) == 1
    addresses.append("127.0.0.1")
    assert (await first.client.wait_for_job(job.id)).completed == 1
    await until(lambda: shows("start_measured"))
    assert 0 < await shows("start_seconds") < 60
    await scale_reaches(first, lambda answer: answer["start_seconds"] and not answer["endpoints"])
