import asyncio
import signal

from support.stack import chat, collect, job_file, policy, pool
from support.waiting import until


async def replicas(stack, rules):
    redis = await stack.redis()
    fronts = [await stack.router(rules, redis) for _ in range(2)]
    await until(lambda: all(front.router.replicas.others for front in fronts))
    return fronts


async def test_replicas_share_a_job_and_an_endpoints_slots(stack):
    engine = await stack.engine(prefill=0.02)
    fronts = await replicas(stack, policy(pool(engine, max_concurrency=8)))
    job = await fronts[0].client.submit_job(job_file([f"line {n}" for n in range(1200)]))
    await fronts[1].job_reaches(job.id, lambda job: job.completed > 500)
    engine.peak = 0
    await fronts[1].job_reaches(job.id, lambda job: job.completed > 700)
    assert engine.peak <= 8
    assert (await fronts[1].client.wait_for_job(job.id)).completed == 1200
    assert len(engine.seen) < 1250, "only a shrinking share makes a line run twice"


async def test_a_replica_that_joins_waits_for_the_slots_that_are_in_use(stack, engine):
    redis, rules = await stack.redis(), policy(pool(engine, max_concurrency=16))
    first = await stack.router(rules, redis)
    calls = [asyncio.create_task(first.post(chat("hold"))) for _ in range(16)]
    await until(lambda: engine.running == 16)
    second = await stack.router(rules, redis)
    calls += [asyncio.create_task(second.post(chat("hold"))) for _ in range(8)]
    await until(lambda: sum(s.waiting["interactive"] for s in first.router.replicas.states()) == 8)
    engine.release.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 24
    assert engine.peak == 16


async def test_chat_at_one_replica_wins_slots_from_anothers_backfill(stack, engine):
    rules = policy(pool(engine, max_concurrency=6), pool(), batch={"backfill": ["gpu"]})
    fronts = await replicas(stack, rules)
    await fronts[0].client.submit_job(job_file(["hold line"] * 30))
    await until(lambda: engine.running == 6)
    idle = min(fronts, key=lambda front: sum(front.router.replicas.states()[0].running.values()))
    calls = [asyncio.create_task(idle.post(chat("hold chat"))) for _ in range(5)]
    await until(lambda: [seen.prompt for seen in engine.seen].count("hold chat") == 5)
    await until(lambda: engine.running <= 6)
    engine.release.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 5


async def test_a_drained_pool_and_a_calls_record_are_seen_by_every_replica(stack, engine, tpu):
    first, second = await replicas(
        stack, policy(engine, tpu, interactive={"pools": ["gpu", "tpu"]})
    )
    await first.admin("DrainPool", pool="gpu", drain=True)
    await until(lambda: second.router.endpoints.drained)
    for number in range(4):
        response = await second.post(chat("hi"), x_request_id=f"call-{number}")
        assert response.headers["x-crossdock-pool"] == "tpu"

    async def found():
        return (await first.cli("calls", "call-2")).code == 0

    await until(found)


async def test_the_batch_queues_bound_is_divided_among_the_replicas(stack, engine):
    fronts = await replicas(stack, policy(pool(), batch={"max_queue": 4}))
    await until(lambda: all(front.router.replicas.count == 2 for front in fronts))
    calls = [
        asyncio.create_task(front.post(chat("hi"), x_crossdock_lane="batch"))
        for front in fronts * 3
    ]
    await until(lambda: sum(call.done() for call in calls) == 2)
    await fronts[0].apply(policy(engine))
    statuses = [reply.status for reply in await asyncio.gather(*calls)]
    assert sorted(statuses[::2]) == sorted(statuses[1::2]) == [200, 200, 429]


async def test_sigterm_drops_readiness_finishes_streams_and_returns_leases(stack, engine, tpu):
    redis, rules = await stack.redis(), policy(engine, pool(tpu, max_concurrency=2))
    leaving = await stack.router_process(rules, "--drain-delay", "1s", redis=redis)
    job = await leaving.client.submit_job(job_file(["hold"] * 10))
    grpc_stream = asyncio.create_task(collect(leaving.client.stream_generate("hold on")))
    http_stream = asyncio.create_task(leaving.post(chat("hold on", stream=True)))
    await until(lambda: engine.running == tpu.running == 2)
    leaving.process.send(signal.SIGTERM)

    async def not_ready():
        return not await leaving.is_ready()

    await until(not_ready)
    tpu.release.set()
    staying = await stack.router(rules, redis)
    assert (await staying.client.wait_for_job(job.id, timeout=9)).completed == 10
    assert leaving.process.alive
    engine.release.set()
    assert (await grpc_stream)[-1].finish_reason == "stop"
    assert (await http_stream).content_bytes.endswith(b"data: [DONE]\n\n")
    await until(lambda: not leaving.process.alive)
    assert leaving.process.process.returncode == 0
