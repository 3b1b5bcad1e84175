"""What goes wrong on one replica shows on the other."""

import asyncio
from datetime import timedelta

import pytest

from support.stack import chat, job_file, policy, pool
from support.waiting import problem, until


async def has_none(front, kind):
    async def is_gone():
        return kind not in [each.kind for each in (await front.admin("ListProblems")).problems]

    await until(is_gone)


@pytest.fixture
async def redis(stack):
    return await stack.redis()


@pytest.fixture
async def pair(stack, redis, engine, tpu):
    return [await stack.router(policy(engine, tpu), redis) for _ in range(2)]


@pytest.mark.full
async def test_a_replica_whose_calls_all_fail_shows_on_the_other(stack, redis):
    engine, fronts = await stack.engine(key="right"), []
    rules = policy(pool(engine, key_env="ENGINE_KEY"))
    for key in ("right", "wrong"):
        fronts.append(await stack.router_process(rules, redis=redis, ENGINE_KEY=key))
    sound, broken = fronts
    assert {(await broken.post(chat("hi"))).status for _ in range(20)} == {503}
    port = broken.url.rpartition(":")[2]
    failing = await problem(sound, "calls_failing")
    assert "20 of 20 calls" in failing.summary and f":{port})" in failing.summary
    assert (await problem(broken, "calls_failing")).summary == failing.summary
    assert (await problem(sound, "pool_down")).replicas[0].endswith(port)
    (endpoint,) = (await sound.client.list_pools())[0].endpoints
    assert not endpoint.healthy and "401" in endpoint.problem and port in endpoint.problem
    metrics = (await sound.request("GET", "/metrics")).content_bytes.decode()
    assert 'crossdock_problems{kind="calls_failing"} 1.0' in metrics

    broken.process.kill()
    assert port in (await problem(sound, "replica_lost")).summary
    await has_none(sound, "pool_down")


async def test_a_replica_that_shuts_down_is_no_problem(pair):
    first, second = pair
    await until(lambda: first.router.replicas.count == 2)
    await second.stop()
    await until(lambda: first.router.replicas.count == 1)
    assert first.router.replicas._lost == []


async def test_callers_who_give_up_are_a_problem(stack, pair, engine):
    first, second = pair
    calls = (asyncio.wait_for(first.post(chat("hold", stream=True)), 1.5) for _ in range(3))
    await asyncio.gather(*calls, return_exceptions=True)
    assert "callers gave up" in (await problem(second, "callers_give_up")).summary


async def test_a_rejected_policy_file_is_a_problem_until_it_is_corrected(pair):
    first, second = pair
    text = first.policy_file.read_text()
    first.policy_file.write_text(text + "lanse: {}\n")
    assert "lanse" in (await problem(second, "policy_rejected")).cause
    first.policy_file.write_text(text)
    await has_none(second, "policy_rejected")


async def test_endpoints_drain_one_by_one_until_the_lane_has_none(stack, redis, engine, tpu):
    first, second = [await stack.router(policy(pool(engine, tpu)), redis) for _ in range(2)]
    drained = await first.cli("pools", "drain", "gpu", "--endpoint", f"{engine.url}/v1", "--wait")
    assert f"gpu {engine.url} is drained" in drained.err
    for front in (first, second) * 3:
        assert (await front.post(chat("hi"))).status == 200
    assert not engine.seen and not (await second.admin("ListProblems")).problems
    await first.admin("DrainPool", pool="gpu", endpoint=tpu.url, drain=True)
    assert (await problem(second, "lane_drained")).severity == "critical"
    await second.admin("DrainPool", pool="gpu", endpoint=engine.url)
    await has_none(first, "lane_drained")
    unknown = await first.cli("pools", "drain", "gpu", "--endpoint", "http://typo")
    assert unknown.code == 1 and engine.url in unknown.err


async def test_jobs_that_expire_or_mostly_fail_are_problems(pair, tpu):
    first, second = pair
    good, _ = await first.run_job(job_file(["fine", "fine", "reject"]))
    bad, _ = await first.run_job(job_file(["fine", "reject", "reject"]))
    failed = await problem(second, "jobs_failed")
    assert failed.affects == bad.id != good.id and "2 of 3 lines" in failed.cause
    late = await first.client.submit_job(job_file(["hold"]), deadline=timedelta(seconds=1))
    assert (await problem(second, "jobs_expired")).affects == late.id


async def test_the_one_row_that_needs_a_pool_which_is_down_is_named(stack, engine, tpu):
    rules = policy(pool(engine, context=50_000), pool(tpu, context=1000))
    rules["lanes"]["batch"]["pools"].append("gpu")
    front = await stack.router(rules)
    await engine.stop()
    job = await front.client.submit_job(job_file(["a", "b", "long " * 5000, "c"], max_tokens=5))
    job = await front.job_reaches(job.id, lambda now: now.completed == 3 and now.waiting)
    assert job.waiting.startswith("line 3 ") and "pool 'gpu'" in job.waiting
    assert "line 3 " in (await problem(front, "jobs_waiting")).cause
