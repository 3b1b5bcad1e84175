"""Pools whose address is a gateway or a Service, with several engines behind it."""

import asyncio
import itertools

import pytest
from aiohttp import web

from crossdock import CrossdockError
from support.engine import is_test
from support.stack import chat, job_file, policy, pool
from support.waiting import until

OBJECTIVE, FAIRNESS = "x-gateway-inference-objective", "x-llm-d-inference-fairness-id"
BY_LANE = {"interactive": {OBJECTIVE: "critical"}, "batch": {OBJECTIVE: "sheddable"}}


def gateway(engine, **settings):
    return policy(pool(engine, load_balanced=True, headers=BY_LANE, **settings))


def sheds_batch(headers):
    async def script(request, body):
        if request.headers[OBJECTIVE] == "sheddable":
            return web.Response(status=429, text="request shed", headers=headers)
        return None

    return script


async def test_each_lane_has_its_headers_and_fields_and_a_caller_cannot_replace_them(stack, engine):
    body = {"batch": {"service_tier": "flex", "nvext": {"level": 2, "tag": '"2"'}, "user": None}}
    forwarded = [OBJECTIVE, FAIRNESS.upper()]
    front = await stack.router(gateway(engine, body=body, forward_headers=forwarded))
    asked = {OBJECTIVE: "critical", FAIRNESS: "team", "x-private": "1"}
    await front.post(chat("a", user="u"), **asked)
    await front.post(chat("a", user="u"), "/batch/v1/chat/completions", **asked)
    file = await front.openai.files.create(file=("a.jsonl", job_file(["a"])), purpose="batch")
    batch = await front.openai.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="24h",
        extra_headers=asked,
    )
    await front.client.wait_for_job(batch.id, timeout=30)
    call, batch_call, line = engine.seen
    assert [seen.headers[OBJECTIVE] for seen in engine.seen] == ["critical", *["sheddable"] * 2]
    assert all(s.headers[FAIRNESS] == "team" and "x-private" not in s.headers for s in engine.seen)
    assert call.body == chat("a", user="u")
    flex = chat("a", service_tier="flex", nvext={"level": 2, "tag": "2"})
    assert batch_call.body == line.body == flex


@pytest.mark.parametrize("headers", [{"retry-after": "20"}, {}], ids=["Retry-After", "as llm-d"])
@pytest.mark.parametrize("load_balanced", [True, False])
async def test_a_shed_batch_call_holds_back_only_its_lane(stack, engine, headers, load_balanced):
    rules = policy(pool(engine, load_balanced=load_balanced, headers=BY_LANE))
    front = await stack.router(rules)
    engine.script = sheds_batch(headers)
    job = await front.client.submit_job(job_file(["a"]))
    waiting = await front.job_reaches(job.id, lambda now: now.waiting)
    assert "status 429" in waiting.waiting
    assert {(await front.post(chat("hi"))).status for _ in range(10)} == {200}
    (endpoint,) = (await front.client.list_pools())[0].endpoints
    assert endpoint.healthy and "in the batch lane" in endpoint.problem
    if not headers:
        engine.script = None
        assert (await front.client.wait_for_job(job.id, timeout=30)).completed == 1


@pytest.mark.parametrize("status", [500, 503])
async def test_one_bad_engine_behind_the_address_fails_no_work_and_ejects_nothing(
    stack, engine, status
):
    front, turns = await stack.router(gateway(engine)), itertools.count()

    async def every_fourth_fails(request, body):
        return None if next(turns) % 4 else web.Response(status=status)

    engine.script = every_fourth_fails
    assert {(await front.post(chat("hi"))).status for _ in range(30)} == {200}
    job, _ = await front.run_job(job_file(["a"] * 30))
    assert job.completed == 30
    assert not (await front.admin("ListProblems")).problems


async def test_an_address_that_fails_most_requests_is_ejected_until_it_recovers(stack, engine, tpu):
    rules = policy(pool(engine, load_balanced=True), tpu, interactive={"spill": ["tpu"]})
    front = await stack.router(rules)

    async def fails(request, body):
        return web.Response(status=502)

    async def is_healthy():
        return (await front.client.list_pools())[0].endpoints[0].healthy

    engine.script = fails
    while await is_healthy():
        await front.post(chat("hi"))
    assert (await front.post(chat("hi"))).headers["x-crossdock-pool"] == "tpu"
    engine.script = None
    await until(is_healthy)


async def test_a_caller_cannot_eject_the_address_with_requests_that_always_fail(stack, engine):
    front = await stack.router(gateway(engine))

    async def fails_for_callers(request, body):
        return None if is_test(request) else web.Response(status=500)

    engine.script = fails_for_callers
    replies = await asyncio.gather(*(front.post(chat("poison")) for _ in range(10)))
    assert {reply.status for reply in replies} == {502}
    engine.script = None
    assert (await front.post(chat("hi"))).status == 200


@pytest.mark.parametrize(("revision", "resumes"), [(None, False), ("ckpt-1", True)])
async def test_answers_resume_only_if_the_policy_vouches_for_the_weights(
    stack, engine, revision, resumes
):
    front = await stack.router(gateway(engine, revision=revision))
    (endpoint,) = (await front.client.list_pools())[0].endpoints
    assert ("resume" in endpoint.features) == resumes
    assert ("revision" in endpoint.why_restarts) != resumes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"forward_headers": ["Authorization"]}, "key_env"),
        ({"forward_headers": ["content-length"]}, "sets the header content-length itself"),
        ({"headers": {"batch": {"x-a": "1\r\nx-b: 2"}}}, "printable ASCII"),
        ({"headers": {"x-a": "1"}}, "batch"),
        ({"body": {"batch": {"stream": True}}}, "cannot set stream"),
    ],
)
async def test_settings_that_would_break_requests_are_refused(front, engine, settings, cause):
    with pytest.raises(CrossdockError, match=cause):
        await front.apply(policy(pool(engine, **settings)))
