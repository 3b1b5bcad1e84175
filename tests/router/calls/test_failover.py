"""Each row of the failure table, for calls and lines, while /health passes throughout."""

import asyncio
import itertools
import sys
import time

import pytest
from aiohttp import web

from crossdock import CrossdockError
from crossdock_router.fleet.health import Scope
from support.engine import MODEL, answers, chunk, event, hangs_up_once, prompt_of, sends
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until


@pytest.fixture(autouse=True)
def quick(stack):
    stack.use_timings(max_ejection=0.25, line_backoff=0.01)


def error(status, headers=None, code="their_code"):
    return answers(status, {"error": {"message": "no, with sk-secret", "code": code}}, headers)


def only(condition, script):
    async def sometimes(request, body):
        return await script(request, body) if condition(body) else None

    return sometimes


def is_poison(body):
    return prompt_of(body).startswith("poison")


async def endpoint_of(front, engine):
    pools = await front.client.list_pools()
    return next(e for found in pools for e in found.endpoints if e.url == engine.url)


async def is_out(front, engine, out=True):
    async def shown():
        endpoint = await endpoint_of(front, engine)
        return endpoint.healthy != out and endpoint

    return await until(shown)


async def statuses(front, calls, callers=16, text="hi"):
    async def caller():
        return [(await front.post(chat(text))).status for _ in range(calls // callers)]

    return [s for some in await asyncio.gather(*(caller() for _ in range(callers))) for s in some]


async def test_endpoints_that_fail_fast_attract_no_traffic_and_come_back_unaided(stack):
    engines = [await stack.engine(prefill=0.01) for _ in range(8)]
    front = await stack.router(policy(pool(*engines)))
    for engine in engines[:3]:
        engine.script = error(500)
    assert await statuses(front, 400) == [200] * 400
    assert sum(len(engine.seen) for engine in engines[:3]) < 30
    assert "probe request failed" in (await endpoint_of(front, engines[0])).problem

    engines[0].script = None
    await is_out(front, engines[0], False)
    before = len(engines[0].seen)
    await statuses(front, 160)
    assert len(engines[0].seen) - before > 10


@pytest.mark.parametrize("status", [401, 402, 403, 404, 429, 500, 503])
async def test_every_line_succeeds_on_the_endpoint_that_works(stack, engine, tpu, status):
    front = await stack.router(policy(pool(engine, tpu), batch={"max_attempts": 1}))
    engine.script = error(status)
    job, results = await front.run_job(job_file(["hi"] * 200))
    assert (job.completed, {r["crossdock"]["attempts"] for r in results}) == (200, {1})
    shown = await front.cli("pools") if status == 404 else None
    assert not shown or f"{engine.url} is ejected for {MODEL}: a probe request failed" in shown.err


@pytest.mark.parametrize(
    ("status", "why"), [(503, "is busy"), (402, "wants payment"), (500, "fails (status 500)")]
)
async def test_a_job_waits_for_a_broken_pool_with_few_tries_and_says_why(
    stack, engine, tpu, status, why
):
    front = await stack.router(policy(engine, pool(tpu, max_concurrency=8)))
    tpu.script = error(status)
    job = await front.client.submit_job(job_file(["hi"] * 200))
    job = await front.job_reaches(job.id, lambda job: job.waiting)
    assert why in job.waiting and "sk-secret" not in job.waiting
    await until(lambda: len(tpu.tests) >= 5)
    assert len(tpu.seen) <= 8
    tpu.script = None
    assert (await front.client.wait_for_job(job.id)).completed == 200


@pytest.mark.parametrize(("status", "ours"), [(500, 502), (404, 404), (403, 403), (503, 503)])
async def test_poison_lines_fail_alone_with_the_engines_code(front, tpu, status, ours):
    tpu.script = only(is_poison, error(status))
    job, results = await front.run_job(job_file(["fine"] * 20 + ["poison"] * 30 + ["fine"] * 20))
    assert (job.completed, job.failed) == (40, 30)
    for result in results[20:50]:
        assert (result["response"]["status_code"], result["error"]["code"]) == (ours, "their_code")
        assert result["crossdock"]["attempts"] == 3


@pytest.mark.parametrize("status", [500, 404, 401, 503])
async def test_one_callers_errors_take_no_pool_from_the_others(stack, engine, tpu, status):
    front = await stack.router(policy(pool(engine, tpu)))
    engine.script = tpu.script = only(is_poison, error(status))
    poisoned, fine = await asyncio.gather(
        statuses(front, 160, 8, "poison"), statuses(front, 160, 4)
    )
    assert set(fine) == {200} and 200 not in poisoned


@pytest.mark.parametrize("writes", [True, False])
async def test_an_unanswered_probe_ejects_an_endpoint_only_if_it_writes_nothing(stack, writes):
    stack.use_timings(probe_request_timeout=0.5)
    engine = await stack.engine(token=0.01, slots=1)
    front = await stack.router(policy(engine))
    engine.script = only(is_poison, error(500))
    long = asyncio.create_task(front.post(chat("word " * 9000 if writes else "hold", stream=True)))
    await until(lambda: engine.running)
    assert (await front.post(chat("poison"))).status == 502
    (endpoint,) = front.router.endpoints.all()
    assert await endpoint.health.check(Scope(MODEL), "chat") == writes
    assert (await endpoint_of(front, engine)).healthy == writes
    long.cancel()


async def test_a_route_that_an_engine_lacks_does_not_take_its_model_out(front, engine):
    engine.script = only(lambda body: "input" in body, error(404))
    assert (await front.post({"model": MODEL, "input": "hi"}, "/v1/embeddings")).status == 404
    assert (await front.post(chat("hi"))).status == 200


async def test_a_broken_model_leaves_the_endpoints_other_models_in(stack):
    engine = await stack.engine(models=[MODEL, "adapter"])
    front = await stack.router(policy(engine))
    engine.script = only(lambda body: body["model"] == "adapter", error(404, code=None))
    response = await front.post(chat("hi", model="adapter"))
    assert response.status == 502
    assert "does not have the model" in (await response.json())["error"]["message"]
    assert (await front.post(chat("hi"))).status == 200
    shown = await endpoint_of(front, engine)
    assert shown.healthy and shown.problem.startswith("ejected for adapter")


async def test_an_endpoint_that_now_lists_another_model_says_so(stack, engine, tpu):
    front = await stack.router(policy(pool(engine, tpu)))
    engine.models = ["other"]

    async def problem():
        return (await endpoint_of(front, engine)).problem

    assert await until(problem) == f"ejected for {MODEL}: it no longer lists that; it lists other"


@pytest.mark.parametrize("form", ["600", "600.0", "date"])
async def test_an_endpoint_rests_for_all_of_retry_after(front, engine, tpu, form):
    date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 600))
    engine.tests.clear(), tpu.tests.clear()
    engine.script = tpu.script = error(429, {"retry-after": date if form == "date" else form})
    assert (await front.post(chat("hi"))).status == 429
    job = await front.client.submit_job(job_file(["hi"]))
    job = await front.job_reaches(job.id, lambda job: job.waiting)
    assert "asks for a backoff" in job.waiting
    second = await front.post(chat("hi"))
    assert 590 < int(second.headers["retry-after"]) <= 600
    assert [len(e.seen + e.tests) for e in (engine, tpu)] == [1, 1]


@pytest.mark.parametrize("lane", ["interactive", "batch"])
async def test_a_call_that_was_refused_everywhere_hears_so_without_queueing(stack, engine, lane):
    front = await stack.router(policy(pool(engine, max_concurrency=1)))
    failing = asyncio.Event()

    async def fails_when_told(request, body):
        await failing.wait()
        return await error(401)(request, body)

    engine.script = only(is_poison, fails_when_told)
    call = asyncio.create_task(front.post(chat("poison"), x_crossdock_lane=lane))
    await until(lambda: engine.running)
    blocker = asyncio.create_task(front.post(chat("hold"), x_crossdock_lane=lane))
    await until(lambda: front.router.slots.snapshot().lanes[lane].waiting_callers)
    failing.set()
    assert (await asyncio.wait_for(call, 10)).status == 502
    engine.release.set()
    assert (await blocker).status == 200


async def test_failing_over_does_not_restart_a_deadline(stack, engine, tpu):
    front = await stack.router(policy(pool(engine, tpu, max_concurrency=1)))
    blocker = asyncio.create_task(front.post(chat("hold")))
    await until(lambda: engine.running or tpu.running)

    async def fails_late(request, body):
        await asyncio.sleep(0.5)
        return await error(500)(request, body)

    engine.script = tpu.script = only(is_poison, fails_late)
    call = asyncio.create_task(front.post(chat("poison"), x_crossdock_deadline="20s"))
    await until(lambda: front.router.slots.snapshot().lanes["interactive"].waiting_callers)
    (claim,) = [claim for claim in front.router.slots._reservations if claim.avoid]
    assert claim.expires_at - claim.first_arrived_at == pytest.approx(20)
    engine.release.set(), tpu.release.set()
    await asyncio.gather(call, blocker)


async def test_a_request_sent_again_after_a_reused_connection_broke_is_an_attempt(front, engine):
    await front.post(chat("first"))
    engine.script = hangs_up_once(engine)
    assert (await front.post(chat("second"), x_request_id="twice")).status == 200
    (call,) = (await front.cli("calls", "twice", "--json")).json
    assert [attempt["outcome"] for attempt in call["attempts"]] == ["engine_failed", "ok"]
    assert [seen.prompt for seen in engine.seen] == ["first", "second", "second"]


async def test_an_endpoint_that_passes_tests_but_fails_far_more_than_the_others_is_out(stack):
    engines = [await stack.engine() for _ in range(3)]
    front = await stack.router(policy(pool(*engines)))
    turns = itertools.cycle([True, False])
    engines[0].script = only(lambda body: prompt_of(body) == "hi" and next(turns), error(500))

    async def out():
        assert set(await statuses(front, 32)) == {200}
        return (await endpoint_of(front, engines[0])).problem

    assert "and its neighbours 0%" in await until(out)


async def test_a_line_that_breaks_every_engine_that_it_meets_fails_in_the_end(stack, engine, tpu):
    stack.use_limits(excused_endpoint_faults=2)
    front = await stack.router(policy(engine, tpu))

    broken_for = 0

    async def breaks_for_a_while(request, body):
        nonlocal broken_for
        broken_for = 4 if is_poison(body) else broken_for - 1  # past a test on each of three routes
        return await error(500)(request, body) if broken_for > 0 else None

    tpu.script = breaks_for_a_while
    job, _ = await front.run_job(job_file(["poison"]))
    assert (job.failed, len(tpu.seen)) == (1, 5)


@pytest.mark.parametrize(
    ("status", "message"), [(422, "stream_options: extra input"), (400, "Invalid request")]
)
async def test_a_field_that_the_router_adds_never_costs_the_answer(stack, engine, status, message):
    engine.script = only(
        lambda body: "stream_options" in body, answers(status, {"detail": message})
    )
    front = await stack.router(policy(pool(engine, engine="openai")))
    assert not engine.tests, "a hosted API bills for probes"
    assert b'"hi"' in (await front.post(chat("hi", stream=True))).content_bytes
    await until(lambda: not front.router.endpoints.all()[0].reports_stream_usage)
    replies = await collect(front.client.stream_generate("one two", model=MODEL))
    assert "".join(reply.text for reply in replies) == "one two"
    assert replies[-1].usage.completion_tokens > 0
    assert ["stream_options" in seen.body for seen in engine.seen] == [True, False, False]
    own = chat("hi", stream=True, stream_options={"include_usage": True})
    assert (await front.post(own)).status == 400


async def test_a_priority_that_the_engine_refuses_costs_no_line(stack, engine):
    refuses = answers(503, {"message": "priority is disabled"})
    engine.script = only(lambda body: "priority" in body, refuses)
    front = await stack.router(policy(pool(engine, priority="high_first")))
    _, results = await front.run_job(job_file(["a", "b"]))
    assert [(text_of(r), r["crossdock"]["attempts"]) for r in results] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize("status", [400, 504])
async def test_no_error_teaches_the_router_to_leave_a_field_out(front, engine, status):
    message = {"error": {"message": "stream, stream_options or return_token_ids timed out"}}
    engine.script = only(is_poison, answers(status, message))
    assert (await front.post(chat("poison", stream=True))).status in (400, 502)
    assert (await front.post(chat("hi", stream=True))).status == 200
    assert {"stream_options", "return_token_ids"} <= engine.seen[-1].body.keys()


async def test_a_call_is_retried_on_its_only_endpoint(front, engine):
    turns = itertools.cycle([True, False, False, False])
    engine.script = only(lambda body: prompt_of(body) == "hi" and next(turns), error(500))
    assert await statuses(front, 16, callers=1) == [200] * 16


async def test_an_unexpected_exception_ends_the_request_as_an_internal_error(front, monkeypatch):
    def crash(*arguments):
        raise ZeroDivisionError

    monkeypatch.setattr("crossdock_router.calls.attempt.judge_answer", crash)
    assert (await front.post(chat("hi"), x_request_id="crash")).status == 500
    (call,) = (await front.cli("calls", "crash", "--json")).json
    assert (call["outcome"], len(call["attempts"])) == ("internal", 1)
    job, (result,) = await front.run_job(job_file(["hi"], max_tokens=5))
    assert (job.failed, result["error"]["code"]) == (1, "internal")


async def test_a_line_whose_answer_has_a_lone_surrogate_ends(front, tpu):
    stream = sends(
        *(event(chunk(text)) for text in ("a", "b", "\ud83d")), event(chunk(finish="stop"))
    )
    whole = {"choices": [{"message": {"content": "ab\ud83d"}, "finish_reason": "stop"}]}

    async def script(request, body):
        return await (stream if body.get("stream") else answers(200, whole))(request, body)

    tpu.script = only(lambda body: prompt_of(body) == "hi", script)
    job, _ = await front.run_job(job_file(["hi", "fine"]))
    assert (job.completed, job.failed) == (1, 1) and len(tpu.seen) < 10


async def test_a_deeply_nested_line_never_stops_its_job(front):
    accepted = 0
    for depth in range(sys.getrecursionlimit() - 45, sys.getrecursionlimit(), 3):
        deep = job_file(["deep"], extra="@").replace(b'"@"', b"[" * depth + b"]" * depth)
        try:
            job = await front.client.submit_job(job_file(["a"]) + deep.replace(b"id-0", b"id-1"))
        except CrossdockError as refusal:
            assert "line 2" in str(refusal)
            continue
        job = await front.client.wait_for_job(job.id, timeout=20)
        assert job.completed >= 1 and job.completed + job.failed == 2
        accepted += 1
    assert accepted


@pytest.mark.parametrize("inputs", [["a", "b", "c"], [[1], [2], [3]]])
async def test_one_vector_for_three_inputs_is_an_error(front, engine, inputs):
    one = {"data": [{"index": 0, "embedding": [0.5]}]}
    engine.script = only(lambda body: body.get("input") == inputs, answers(200, one))
    response = await front.post({"model": MODEL, "input": inputs}, "/v1/embeddings")
    assert response.status == 502
    assert "1 vectors for 3 inputs" in (await response.json())["error"]["message"]


@pytest.mark.parametrize(("status", "code"), [(400, "content-filter"), (500, "1214"), (429, "tpm")])
async def test_an_error_keeps_the_engines_code_on_every_route(front, engine, tpu, status, code):
    engine.script = tpu.script = only(is_poison, error(status, code=code))
    routes = {"chat/completions": chat("poison"), "completions": {"prompt": "poison"}}
    routes |= {route: {"input": "poison"} for route in ("embeddings", "responses")}
    for (route, body), stream in itertools.product(routes.items(), (False, True)):
        response = await front.post(body | {"model": MODEL, "stream": stream}, f"/v1/{route}")
        assert (await response.json())["error"]["code"] == code, route
    with pytest.raises(CrossdockError) as raised:
        await front.client.generate("poison")
    assert raised.value.code == code

    asked = {"model": MODEL, "input": "poison", "background": True}
    path = "/v1/responses/" + (await (await front.post(asked, "/v1/responses")).json())["id"]

    async def its_error():
        return (await (await front.request("GET", path)).json()).get("crossdock")

    assert (await until(its_error))["error_code"] == code


async def test_n_and_prompt_lists_take_a_slot_for_each_sequence(stack, engine):
    front = await stack.router(policy(pool(engine, max_concurrency=4)))
    sequences = peak = 0

    async def counts(request, body):
        nonlocal sequences, peak
        these = body.get("n", 1) * (len(body["prompt"]) if "prompt" in body else 1)
        sequences += these
        peak = max(peak, sequences)
        await asyncio.sleep(0.02)
        sequences -= these
        return web.json_response({"choices": [{"text": "", "finish_reason": "stop"}]})

    engine.script = counts
    listed = {"model": MODEL, "prompt": ["a", "b"], "n": 2}
    calls = [front.post(chat("hi", n=3)) for _ in range(4)]
    calls += [front.post(listed, "/v1/completions") for _ in range(4)]
    job, *replies = await asyncio.gather(front.run_job(job_file(["hi"] * 4, n=3)), *calls)
    assert (job[0].completed, {reply.status for reply in replies}, peak) == (4, {200}, 4)
