"""Faults that users of other gateways met. Each test stands for a kind of fault."""

import asyncio
import json
import random
import re

import openai
import psutil
import pytest
from aiohttp import web
from openai.types.responses import ResponseErrorEvent

from crossdock import CrossdockError
from support.engine import EVENTS, MODEL, Engine, answers, chunk, event, sends
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until

USAGE = event(chunk() | {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})
HEL = event(chunk("Hél"))
WHOLE = HEL + event(chunk("lo")) + event(chunk(finish="stop")) + USAGE + b"data: [DONE]\n\n"
RAW_UTF8 = WHOLE.replace(b"\\u00e9", "é".encode())


async def read_http(front, text="hi"):
    """The text that the SDK got, and the error that ended it."""
    got = ""
    try:
        async for part in await front.openai.chat.completions.create(**chat(text, stream=True)):
            got += part.choices[0].delta.content or ""
    except openai.APIError as error:
        return got, error
    return got, None


async def read_grpc(front, text="hi"):
    got = ""
    try:
        async for part in front.client.stream_generate(text, model=MODEL):
            got += part.text
    except CrossdockError as error:
        return got, error
    return got, None


async def test_how_a_stream_is_cut_changes_neither_its_text_nor_its_token_counts(front, engine):
    crlf = RAW_UTF8.replace(b"\n", b"\r\n")
    for pieces in (
        [WHOLE],
        [crlf],
        [crlf[n : n + 1] for n in range(len(crlf))],
        [RAW_UTF8[n : n + 7] for n in range(0, len(RAW_UTF8), 7)],
        [b": ping\n\n\n\ndata:\n\n", WHOLE.replace(b"data: ", b"data:")],
        [WHOLE.removesuffix(b"\n\ndata: [DONE]\n\n")],
    ):
        engine.script = sends(*pieces)
        replies = await collect(front.client.stream_generate("hi", model=MODEL))
        assert "".join(reply.text for reply in replies) == "Héllo"
        assert (replies[-1].usage.prompt_tokens, replies[-1].usage.completion_tokens) == (7, 2)
        assert await read_http(front) == ("Héllo", None)


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b"data: [DONE]\n\n",
        b'data: {"error": {"message": "out of memory", "code": 500}}\n\ndata: [DONE]\n\n',
        b'error: {"code":400}\n\ndata: [DONE]\n\n',
        event(chunk(finish="abort")) + b"data: [DONE]\n\n",
        b'data: {"choices": [{"index": 0, "delta": {"content": "lo',
    ],
)
async def test_a_stream_without_a_clean_finish_reaches_the_caller_as_an_error(
    front, engine, ending
):
    engine.script = sends(HEL, ending)
    for read in (read_http, read_grpc):
        text, error = await read(front)
        assert text == "Hél"
        assert error is not None


async def test_an_error_field_inside_a_200_before_any_token_keeps_its_status(front, engine):
    engine.script = sends(b'error: {"code":400,"message":"too long"}\n\ndata: [DONE]\n\n')
    text, error = await read_http(front)
    assert (text, error.status_code, error.body["message"]) == ("", 400, "too long")


@pytest.mark.parametrize(("features", "requests"), [(["-resume"], 2), ([], 4)])
async def test_no_second_answer_follows_bytes_that_went_out(stack, features, requests):
    """These engines start again, whatever they are asked to go on from."""
    engines = [await stack.engine() for _ in range(2)]
    front = await stack.router(policy(pool(*engines, features=features)))
    for engine in engines:
        engine.script = sends(HEL, then_die=True)
    for read in (read_http, read_grpc):
        text, error = await read(front)
        assert text == "Hél"
        assert "closed the connection" in str(error)
    assert sum(len(engine.seen) for engine in engines) == requests


async def test_a_job_line_records_only_a_complete_attempt(front, tpu):
    async def dies_once(request, body):
        tpu.script = None
        request.transport.write(b'HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"choices": [{"Hel')
        request.transport.close()
        await asyncio.Event().wait()

    tpu.script = dies_once
    _, (result,) = await front.run_job(job_file(["Hello there"]))
    assert (text_of(result), result["crossdock"]["attempts"]) == ("Hello there", 2)


@pytest.mark.parametrize("read", [read_http, read_grpc])
async def test_a_hang_up_before_the_first_token_frees_engine_and_slot(front, engine, read):
    call = asyncio.create_task(read(front, "hold"))
    await until(lambda: engine.running == 1)
    call.cancel()
    await until(lambda: engine.aborted == 1, seconds=3)
    assert await front.running() == 0


async def test_aborts_at_mixed_stages_leak_no_slot_and_break_no_cap(stack):
    engine = await stack.engine(prefill=0.02, token=0.01)
    front = await stack.router(policy(pool(engine, max_concurrency=2)))
    chance = random.Random(1)

    async def abort(read, after):
        call = asyncio.create_task(read(front, "word " * 30))
        await asyncio.wait([call], timeout=after)
        call.cancel()

    reads = [chance.choice([read_http, read_grpc]) for _ in range(50)]
    await asyncio.gather(*(abort(read, chance.uniform(0, 2)) for read in reads))

    async def settled():
        return engine.running == 0 and await front.running() == 0

    await until(settled)
    assert engine.aborted > 0
    assert engine.peak == 2
    assert await read_http(front, "still fine") == ("still fine", None)


async def test_a_json_400_to_a_streaming_call_stays_a_400(front, engine):
    engine.script = answers(400, {"object": "error", "message": "bad top_p", "code": 400})
    _, error = await read_http(front)
    assert (error.status_code, error.body["message"]) == (400, "bad top_p")


@pytest.mark.full
async def test_an_endpoint_that_never_answers_is_bypassed_until_it_heals(stack):
    good, hung = await stack.engine(token=0.01), await stack.engine()
    front = await stack.router(policy(pool(good, hung)))
    hung.awake.clear()
    calls = [asyncio.create_task(read_http(front, f"call {n}")) for n in range(8)]
    assert await asyncio.gather(*calls) == [(f"call {n}", None) for n in range(8)]
    assert hung.seen and not hung.answered
    hung.awake.set()

    async def serves_again():
        await asyncio.gather(*(read_http(front, f"again {n}") for n in range(4)))
        return hung.answered

    await until(serves_again)


async def test_the_sdk_completes_a_batch_stream_that_waited_past_every_timeout(stack, tpu, engine):
    stack.use_timings(idle_client=0.5, slow_client=0.5)
    front = await stack.router(policy(engine, pool(tpu, max_concurrency=1)))
    sdk = front.openai_for("none", "/batch/v1")
    blocker = asyncio.create_task(sdk.chat.completions.create(**chat("hold")))
    await until(lambda: tpu.running)
    waiter = asyncio.create_task(sdk.chat.completions.create(**chat("at last", stream=True)))
    done, _ = await asyncio.wait([waiter], timeout=5)
    assert not done, "headers must wait until an engine accepts"
    assert front.router.slots.snapshot().lanes["batch"].waiting_callers == 1
    tpu.release.set()
    await blocker
    assert "".join([p.choices[0].delta.content or "" async for p in await waiter]) == "at last"


@pytest.mark.parametrize("prompt", [[15496, 995], [[1, 2], [3]]])
async def test_token_id_prompts_are_forwarded_unchanged(front, tpu, prompt):
    body = {"model": MODEL, "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
    response = await front.post(body, "/v1/completions")
    assert (response.status, response.headers["x-crossdock-lane"]) == (200, "batch")
    assert tpu.seen[0].body == body


async def test_unknown_fields_reach_the_engine_on_every_lane_after_an_alias(stack, engine):
    front = await stack.router(policy(engine, aliases={"gpt-4o": MODEL}))
    extra = {"chat_template_kwargs": {"enable_thinking": False, "big": 2**70, "small": 1e-30}}
    body = chat("hi", model="gpt-4o", **extra)
    await front.post(body)
    await front.post(body, "/batch/v1/chat/completions")
    await front.run_job(job_file(["hi"], model="gpt-4o", **extra))
    assert [{key: s.body[key] for key in body} for s in engine.seen] == [
        body | {"model": MODEL}
    ] * 3


async def test_a_job_file_as_windows_saves_it_equals_a_clean_one(front):
    clean = job_file(["one", "two", "three"])
    messy = b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").rstrip()
    for data in (clean, messy):
        _, results = await front.run_job(data)
        assert [(r["custom_id"], text_of(r)) for r in results] == [
            ("id-0", "one"),
            ("id-1", "two"),
            ("id-2", "three"),
        ]


async def test_a_bad_job_file_is_refused_whole_naming_each_line(front, tpu):
    good = job_file(["fine"])
    with pytest.raises(CrossdockError) as refusal:
        await front.client.submit_job(good + b"null\n[1]\n" + good[:50] + b"\n" + good)
    assert str(refusal.value).splitlines()[1:] == [
        "  line 2: expected a JSON object, found null",
        "  line 3: expected a JSON object, found an array",
        "  line 4: not valid JSON: it is cut short",
        "  line 5: the custom_id 'id-0' repeats that of line 1",
    ]
    assert not tpu.seen
    assert await collect(front.client.list_jobs()) == []


async def test_a_line_that_the_engine_rejects_fails_alone(front, tpu):
    job, results = await front.run_job(job_file(["one", "reject me", "three"]))
    assert (job.status, job.completed, job.failed) == ("completed", 2, 1)
    assert [r["response"]["status_code"] for r in results] == [200, 400, 200]
    assert results[1]["error"]["code"] == "context_length_exceeded"
    assert len(tpu.seen) == 3


@pytest.mark.full
async def test_a_job_killed_at_line_27_of_64_ends_with_each_result_once(stack, engine):
    front = await stack.router_process(policy(engine))
    prompts = [f"line {n}" if n < 27 else f"hold {n}" for n in range(64)]
    job = await front.client.submit_job(job_file(prompts))
    await front.job_reaches(job.id, lambda job: job.completed == 27)
    redis_pid = (front.state_dir / "redis" / "redis.pid").read_text()
    front.process.kill()
    engine.release.set()
    await front.start()
    job = await front.client.wait_for_job(job.id)
    assert (job.status, job.completed) == ("completed", 64)
    assert [text_of(r) for r in await collect(front.client.results(job.id))] == prompts
    assert [seen.prompt for seen in engine.seen].count("line 0") == 1
    assert (front.state_dir / "redis" / "redis.pid").read_text() == redis_pid
    await front.process.stop()
    assert not (front.state_dir / "redis" / "redis.pid").exists(), "the adopted Redis stops too"


async def test_two_cancels_that_race_the_end_give_one_final_status(front, tpu):
    for round_number in range(6):
        tpu.release.clear()
        job = await front.client.submit_job(job_file(["hold"] * 3))
        await until(lambda: tpu.running == 3)
        tpu.release.set()
        await asyncio.sleep(round_number * 0.01)  # moves the cancels across the job's end
        replies = await asyncio.gather(*(front.client.cancel_job(job.id) for _ in range(2)))
        final = await front.client.wait_for_job(job.id)
        replies += [await front.client.cancel_job(job.id), await front.client.get_job(job.id)]
        assert {reply.status for reply in replies if reply.ended} == {final.status}
        assert final.status in ("completed", "cancelled")
        assert len(await collect(front.client.results(job.id))) == 3


@pytest.mark.full
async def test_a_200_mb_upload_leaves_memory_flat_and_chat_served(stack, engine, tmp_path):
    """How steady the first-token time stays is the million-lines benchmark."""
    front = await stack.router_process(policy(engine, pool()))
    path = tmp_path / "large.jsonl"
    with path.open("w") as file:
        for number in range(20_000):
            line = {"custom_id": str(number), "body": chat("word " * 2100)}
            file.write(json.dumps(line) + "\n")
    router = psutil.Process(front.process.process.pid)
    before = peak = router.memory_info().rss

    async def upload_both_ways():
        with path.open("rb") as file:
            stored = await front.openai.files.create(file=file, purpose="batch")
        return stored, await front.client.submit_job(path)

    uploads, chats = asyncio.create_task(upload_both_ways()), 0
    while not uploads.done():
        assert await read_http(front, "still here") == ("still here", None)
        peak, chats = max(peak, router.memory_info().rss), chats + 1
    stored, job = await uploads
    assert (stored.bytes, job.total) == (path.stat().st_size, 20_000)
    assert stored.bytes > 200e6 and chats > 10
    assert peak - before < 60e6


def pings(ping, release, *, first=HEL):
    async def script(request, body):
        if body["messages"][0]["content"] != "hi":
            return None
        response = web.StreamResponse(headers=EVENTS if body.get("stream") else {})
        await response.prepare(request)
        await response.write(first)
        while not release.is_set():
            await asyncio.sleep(0.05)
            await response.write(ping)
        await response.write(WHOLE.removeprefix(HEL))
        return response

    return script


PINGS = [b": ping\n\n", b": ping\r\n", b'event: ping\ndata: {"type": "ping"}\n\n']


@pytest.mark.parametrize("ping", PINGS)
async def test_an_engines_keep_alives_reach_the_caller_as_comments(stack, front, engine, ping):
    engine.script = pings(ping, engine.release)
    over_sdk, over_grpc = (asyncio.create_task(read(front)) for read in (read_http, read_grpc))
    url = f"{front.url}/v1/chat/completions"
    async with stack.session.post(url, json=chat("hi", stream=True)) as response:
        events = [await response.content.readuntil(b"\n\n") for _ in range(4)]
    assert events == [HEL] + [b": keep-alive\n\n"] * 3
    engine.release.set()
    assert await over_sdk == await over_grpc == ("Héllo", None)


@pytest.mark.parametrize("ping", PINGS)
async def test_a_stream_of_nothing_but_keep_alives_is_stalled(stack, engine, ping):
    front = await stack.router(policy(pool(engine, timeout="500ms")))
    engine.script = pings(ping, engine.release)
    text, error = await read_http(front)
    assert text == "Hél" and "silent for 0.5 s" in str(error)


async def test_a_plain_answer_of_nothing_but_blank_lines_is_stalled(stack, engine):
    front = await stack.router(policy(pool(engine, timeout="500ms")))
    engine.script = pings(b"\n", engine.release, first=b"\n")
    assert b"silent for 0.5 s" in (await front.post(chat("hi"))).content_bytes


@pytest.mark.parametrize(
    ("last", "code"),
    [
        ({"type": "response.completed", "response": {"status": "cancelled"}}, "engine_failed"),
        ({"type": "error", "code": "context_length_exceeded"}, "context_length_exceeded"),
        ({"type": "response.failed", "response": {"error": {"code": "theirs"}}}, "theirs"),
    ],
)
async def test_a_response_that_ends_badly_ends_in_a_numbered_error(front, engine, last, code):
    delta = {"type": "response.output_text.delta", "delta": "Hel", "sequence_number": 4}
    engine.script = sends(event(delta), event(last | {"sequence_number": 5}))
    response = await front.post({"model": MODEL, "input": "hi", "stream": True}, "/v1/responses")
    *_, error, failed = re.findall(rb"data: (.*)", response.content_bytes)
    error, failed = ResponseErrorEvent.model_validate_json(error), json.loads(failed)
    assert (error.sequence_number, error.code) == (5, code)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", code)


@pytest.mark.parametrize(
    ("written", "served", "lists_models"),
    [
        ("/api/paas/v4", "/api/paas/v4", False),
        ("/api/paas/v4/", "/api/paas/v4", True),
        ("/v1beta/openai", "/v1beta/openai", True),
        ("/v2/id/openai", "/v2/id/openai/v1", False),
        ("/v2/v1", "/v2/v1", False),
        ("/v2", "/v2/v1", True),
    ],
)
async def test_a_base_url_may_have_a_version_of_its_own(stack, written, served, lists_models):
    class Hosted(Engine):
        def add_routes(self, app):
            app.router.add_post(served + "/{route:chat/completions}", self._post)
            if lists_models:
                app.router.add_get(f"{served}/models", self.list_models)

    hosted = await stack.engine(Hosted)
    front = await stack.router(policy(pool(hosted.url + written, engine="openai", models=[MODEL])))
    assert await read_http(front) == ("hi", None)


async def test_a_batchs_usage_sums_cached_and_reasoning_tokens(front, tpu):
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
    usage |= {"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    tpu.script = answers(200, chunk("a", "stop") | {"usage": usage})
    job, _ = await front.run_job(job_file(["a", "b"]))
    usage = (await front.openai.batches.retrieve(job.id)).usage
    assert usage.input_tokens_details.cached_tokens == 8
    assert usage.output_tokens_details.reasoning_tokens == 6


async def test_the_openai_sdk_joins_two_calls_that_the_engine_gave_one_index(front, engine):
    def piece(**call):
        return event(chunk() | {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]})

    for index in ({"index": 0}, {}):
        pieces = [event(chunk() | {"choices": [{"index": 0, "delta": {"role": "assistant"}}]})]
        for name in "fg":
            function = {"name": name, "arguments": ""}
            pieces.append(piece(**index, id=f"id-{name}", type="function", function=function))
            pieces += [
                piece(**index, function={"arguments": text}) for text in ('{"', name, '": 1}')
            ]
        engine.script = sends(*pieces, event(chunk(finish="tool_calls")))
        async with front.openai.chat.completions.stream(**chat("hi")) as stream:
            calls = (await stream.get_final_completion()).choices[0].message.tool_calls
        found = [(call.function.name, call.function.arguments) for call in calls]
        assert found == [("f", '{"f": 1}'), ("g", '{"g": 1}')]


COUNTS = {"prompt_tokens": 10, "completion_tokens": 7, "reasoning_tokens": 3}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["top", "x_groq", "choice"])
async def test_chat_gives_the_usage_in_openais_form_wherever_the_engine_put_it(
    front, engine, place, stream
):
    last = chunk("hi", "stop")
    holder = {"top": last, "x_groq": last.setdefault("x_groq", {}), "choice": last["choices"][0]}
    holder[place]["usage"] = COUNTS
    engine.script = sends(event(last)) if stream else answers(200, last)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = (await front.post(chat("hi", **options))).content_bytes
    parts = [
        json.loads(part.removeprefix(b"data: ")) for part in reply.split(b"\n\n") if b"{" in part
    ]
    (usage,) = [part["usage"] for part in parts if "usage" in part]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (10, 7)
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 3
