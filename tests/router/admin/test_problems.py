import asyncio
import json

from aiohttp import web

from support.engine import EVENTS, answers, chunk, event, is_test
from support.stack import chat, job_file, keyed, policy, pool
from support.waiting import problem, until


async def all_is_well(front):
    async def none():
        return not (await front.admin("ListProblems")).problems

    await until(none)


async def test_a_dead_engine_is_named_with_its_cause(stack, engine):
    other = await stack.engine()
    front = await stack.router(policy(pool(engine, other)))
    assert (await front.cli("problems", "--json")).json == []
    await other.stop()
    await front.post(chat("hi"))
    out = await problem(front, "endpoint_out")
    assert other.url in out.summary and out.cause and "1 of 2 endpoints" in out.affects
    assert (await problem(front, "endpoint_out")).since == out.since
    await engine.stop()
    await front.post(chat("hi"))
    assert (await problem(front, "pool_down")).severity == "critical"
    assert "Pool gpu has no healthy endpoint" in (await front.cli("problems")).out
    metrics = (await front.request("GET", "/metrics")).content_bytes.decode()
    assert 'crossdock_problems{kind="pool_down"} 1.0' in metrics


async def test_a_stalled_stream_is_a_problem_until_it_ends(stack, engine):
    stack.use_timings(stalled_stream=0.1)
    front = await stack.router(policy(engine))

    async def stalls(request, body):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        await response.write(event(chunk("a")))
        await engine.release.wait()
        await response.write(event(chunk(finish="stop")) + b"data: [DONE]\n\n")
        return response

    engine.script = stalls
    call = asyncio.create_task(front.post(chat("a", stream=True)))
    assert (await problem(front, "endpoint_stalled")).affects.startswith("1 of")
    engine.release.set()
    await call
    await all_is_well(front)


async def test_only_failures_that_are_not_the_callers_count(front, engine):
    await front.post(chat("reject"))
    await all_is_well(front)
    fails = answers(500, {"error": {"message": "broken"}})

    async def script(request, body):
        return None if is_test(request) else await fails(request, body)

    engine.script = script
    await front.post(chat("hi"))
    failing = await problem(front, "calls_failing")
    assert failing.summary.startswith("1 of 2 calls") and failing.cause == "1 engine_failed"


async def test_a_missed_goal_is_a_problem(stack):
    slow = await stack.engine(prefill=0.05)
    front = await stack.router(
        policy(pool(slow, max_concurrency=32), interactive={"ttft_p95": "10ms"})
    )
    await asyncio.gather(*(front.post(chat("a", stream=True)) for _ in range(20)))
    assert "goal of 0.01 s" in (await problem(front, "first_token_slow")).cause


async def test_a_job_that_cannot_run_is_named_and_comes_first(stack, engine, tpu):
    front = await stack.router(policy(engine, tpu, batch={"pools": ["tpu", "gpu"]}))
    await front.admin("DrainPool", pool="tpu", drain=True)
    stuck = await front.client.submit_job(job_file(["a"]), pool="tpu")
    later = [await front.client.submit_job(job_file(["hold"]), pool="gpu") for _ in range(9)]
    waiting = await problem(front, "jobs_waiting")
    assert waiting.affects == stuck.id and "tpu" in waiting.cause
    pages = [await front.request("GET", f"/dashboard/jobs?page={n}") for n in (1, 2)]
    listed = [job["id"] for page in pages for job in json.loads(page.content_bytes)["jobs"]]
    assert listed == [stuck.id, *(job.id for job in reversed(later))]
    assert (await front.request("GET", "/dashboard/jobs?page=0")).status == 400


async def test_endpoints_that_do_not_come_are_a_problem(stack):
    stack.use_timings(autoscaler_seconds=2.0)
    front = await stack.router(policy(pool(await stack.engine()), pool(start_time="1s")))

    async def overdue():
        # An autoscaler keeps reading the desired replicas. A pool with no reader is never overdue.
        await front.request("GET", "/scale/tpu")
        listed = (await front.admin("ListProblems")).problems
        return [each.subject for each in listed if each.kind == "endpoints_overdue"]

    await front.client.submit_job(job_file(["a"], max_tokens=1))
    assert await until(overdue) == ["tpu"]


async def test_a_replica_that_cannot_take_up_an_edit_says_so(stack, engine, monkeypatch):
    redis, rules = await stack.redis(), policy(engine)
    first, second = [await stack.router(rules, redis) for _ in range(2)]

    async def fails(*arguments):
        raise OSError("no route to the new pool")

    with monkeypatch.context() as patch:
        patch.setattr(second.router.live, "_prepare", fails)
        await first.apply(rules | {"aliases": {"x": "parrot"}})
        assert "version 1" in (await problem(second, "policy_behind")).cause
        assert second.router.replicas.name in (await problem(first, "policy_behind")).summary
    await all_is_well(second)


async def test_a_spent_budget_and_a_lost_redis(stack, engine):
    team = keyed("k", admin=True, tokens_per_month=1)
    redis = await stack.redis()
    front = await stack.router(policy(engine, tenants={"team": team}), redis)
    await front.post(chat("a b"), authorization="Bearer k")
    assert (await problem(front, "budget_spent", "k")).subject == "team tokens_per_month"
    redis.kill()
    assert "Chat goes on" in (await problem(front, "redis_down", "k")).affects
