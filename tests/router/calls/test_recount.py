"""Calls that end with no usage from the engine are billed close to the truth."""

import asyncio
import base64

import pytest
from aiohttp import web

from support.engine import EVENTS, answers, chunk, event, is_test, sends
from support.stack import chat, job_file, policy, pool
from support.waiting import until

DENSE = "a " * 5000  # 5,000 tokens to the fake engine, and 2,500 by its bytes
AUDIO = {"data": base64.b64encode(bytes(960_000)).decode(), "format": "wav"}  # 30 seconds


async def hang_up(stack, front, engine, body, after=b""):
    """Returns the call's record."""

    async def call():
        async with stack.session.post(f"{front.url}/v1/chat/completions", json=body) as reply:
            await reply.content.readuntil(after)

    calling = asyncio.create_task(call())
    await (calling if after else until(lambda: engine.running))
    calling.cancel()
    return await until(lambda: recorded(front))


async def recorded(front):
    calls = await front.router._traffic.newest(1)
    return calls and calls[0]


def writes_then_waits(*texts):
    async def script(request, body):
        if is_test(request):
            return
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        for text in (*texts, "END"):
            await response.write(event(chunk(text)))
        await asyncio.Event().wait()

    return script


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_the_engine_counts_the_prompt_of_a_caller_who_hangs_up(
    stack, engine, stream, dialect
):
    front = await stack.router(policy(pool(engine.url, engine=dialect)))
    call = await hang_up(stack, front, engine, chat(f"hold ;base64,{DENSE}", stream=stream))
    assert call.outcome == "cancelled" and call.prompt_tokens == pytest.approx(5000, rel=0.01)
    (row,) = [row for row in (await front.admin("GetReport")).rows if row.kind == "work"]
    assert row.prompt_tokens == call.prompt_tokens


@pytest.mark.parametrize(("dialect", "tokens"), [("vllm", 6000), ("openai", 7500)])
async def test_merged_chunks_count_for_all_of_their_tokens(stack, engine, dialect, tokens):
    engine.script = writes_then_waits(*["word " * 1000] * 6)
    front = await stack.router(policy(pool(engine.url, engine=dialect)))
    call = await hang_up(stack, front, engine, chat("hi", stream=True), after=b"END")
    assert call.completion_tokens == pytest.approx(tokens, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "low", "high"),
    [
        ({"content": ";base64," + "word " * 20_000}, 25_000, 25_100),
        (
            {"content": [{"type": "text", "text": "data:image/png;base64," + "a" * 100_000}]},
            25_000,
            25_100,
        ),
        ({"content": [{"type": "text", "text": "hi", "image_url": "a" * 100_000}]}, 25_000, 25_100),
        (
            {
                "content": [
                    {"type": "image_url", "image_url": {"url": "data:;base64," + "a" * 10**6}}
                ]
            },
            1000,
            1100,
        ),
        ({"content": [{"type": "input_audio", "input_audio": AUDIO}]}, 750, 1100),
    ],
)
async def test_rules_and_limits_see_text_as_text_and_media_as_media(front, fields, low, high):
    await front.post(chat("", max_tokens=1) | {"messages": [{"role": "user", **fields}]})
    assert low <= (await recorded(front)).estimated_prompt_tokens <= high


@pytest.mark.parametrize("field", ["documents", "chat_template_kwargs", "chat_template"])
async def test_text_that_a_template_may_quote_is_part_of_the_prompt(front, field):
    await front.post(chat("hi", **{field: {"text": "word " * 20_000}}))
    assert (await recorded(front)).estimated_prompt_tokens > 25_000


@pytest.mark.parametrize("count", [2**64 - 1, -5, 100_000_001, 1e300])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_count_that_cannot_be_true_is_replaced_by_an_estimate(stack, engine, count, stream):
    usage = {"prompt_tokens": 3, "completion_tokens": count}
    choice = {"index": 0, "message": {"content": "word " * 8}, "finish_reason": "stop"}
    whole = answers(200, {"choices": [choice], "usage": usage})
    pieces = event(chunk("word", "stop")), event(chunk() | {"choices": [], "usage": usage})
    engine.script = lambda request, body: (sends(*pieces) if body.get("stream") else whole)(
        request, body
    )
    front = await stack.router(policy(pool(engine.url, engine="openai")))
    reply = await front.post(chat("hi", stream=stream, stream_options={"include_usage": True}))
    assert reply.status == 200 and b"completion_tokens" not in reply.content_bytes
    _, (result,) = await front.run_job(job_file(["hi"]))
    assert result["response"]["status_code"] == 200
    (row,) = [row for row in (await front.admin("GetReport")).rows if row.kind == "work"]
    assert row.requests == 2 and 0 < row.completion_tokens < 30
    assert (await front.request("GET", "/dashboard/state")).status == 200


async def test_every_choice_is_billed_though_llama_cpp_counts_one(stack, engine):
    message = {"content": "word" * 100}
    choices = [{"index": n, "message": message, "finish_reason": "stop"} for n in range(4)]
    usage = {"prompt_tokens": 3, "completion_tokens": 100}
    engine.script = answers(200, {"choices": choices, "usage": usage})
    front = await stack.router(policy(pool(engine.url, engine="llamacpp")))
    await front.post(chat("hi", n=4))
    assert (await recorded(front)).completion_tokens == pytest.approx(400, rel=0.2)
