"""A tenant's webhook hears of each job's end at least once."""

import pytest

from crossdock import CrossdockError
from support.engine import MODEL
from support.receiver import SECRET, Receiver
from support.stack import job_file, policy
from support.waiting import until


@pytest.fixture
async def receiver(stack, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    return await stack.engine(Receiver)


async def test_every_kind_of_end_has_its_event(stack, engine, receiver):
    front = await stack.router(policy(engine, tenants=receiver.tenant("team", admin=True)))
    client, sdk = front.client_for("team"), front.openai_for("team")
    completed = await client.submit_job(job_file(["a"]))
    response = await sdk.responses.create(model=MODEL, input="a", background=True)
    await client.submit_job(job_file(["a"]), dry_run=True)
    await until(lambda: len(receiver.events) == 2)
    await front.admin("DrainPool", key="team", pool="gpu", drain=True)
    cancelled = await client.cancel_job((await client.submit_job(job_file(["a"]))).id)
    expired = await client.submit_job(job_file(["a"]), deadline=0.1)
    await until(lambda: len(receiver.events) == 4)
    assert receiver.events == {
        completed.id: "batch.completed",
        response.id: "response.completed",
        cancelled.id: "batch.cancelled",
        expired.id: "batch.expired",
    }


async def test_an_event_survives_a_restart_and_the_loss_of_redis(stack, engine, receiver):
    rules, receiver.status = policy(engine, tenants=receiver.tenant("team")), 503
    front = await stack.router(rules, redis=await stack.redis())
    job = await front.client_for("team").submit_job(job_file(["a"]))
    await until(lambda: receiver.tries)
    await front.stop()
    receiver.status = 200
    await stack.router(rules, redis=await stack.redis())
    await until(lambda: receiver.events == {job.id: "batch.completed"})
    await until(lambda: not [p for p in stack.blobs.glob("**/webhooks/**/*") if p.is_file()])


async def test_a_receiver_that_hangs_delays_no_other_tenant(stack, engine, receiver):
    slow = await stack.engine(Receiver)
    slow.hangs = True
    front = await stack.router(policy(engine, tenants=slow.tenant("a") | receiver.tenant("b")))
    for _ in range(10):
        await front.client_for("a").submit_job(job_file(["a"]))
    await until(lambda: slow.tries)
    job = await front.client_for("b").submit_job(job_file(["a"]))
    await until(lambda: receiver.events, 8)
    assert list(receiver.events) == [job.id]


async def test_a_webhook_that_keeps_failing_is_a_problem(stack, engine, receiver):
    stack.use_timings(webhook_problem=0.1)
    receiver.status = 500
    front = await stack.router(policy(engine, tenants=receiver.tenant("team", admin=True)))
    client = front.client_for("team")
    await client.submit_job(job_file(["a"]))

    async def causes():
        found = (await front.admin("ListProblems", key="team")).problems
        return [problem.cause for problem in found if problem.kind == "webhook_failing"]

    assert await until(causes) == ["The receiver answered 500"]
    receiver.status = 200

    async def is_over():
        return not await causes()

    await until(is_over)


async def test_a_policy_whose_secret_is_missing_is_refused(stack, engine, receiver):
    tenants = receiver.tenant("team", admin=True)
    front = await stack.router(policy(engine, tenants=tenants))
    tenants["team"]["webhook"]["secret_env"] = "NOT_SET"
    with pytest.raises(CrossdockError, match=r"tenants.team.webhook.*NOT_SET"):
        await front.apply(policy(engine, tenants=tenants), key="team")
