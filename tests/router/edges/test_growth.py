"""The router's CPU and memory grow no faster than the request, on every route."""

import gc
import io
import json
import time
import tracemalloc
from functools import partial

import pytest
from aiohttp import web

from support.engine import MODEL, chunk
from support.stack import chat, keyed, policy, pool

USUAL = 400
WORD = "word " * 40
FUNCTION = {"type": "function", "parameters": {"type": "object"}}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]


def turns(roles, content):
    return lambda n: [{"role": roles[i % len(roles)], "content": content} for i in range(n)]


def parts(role, part):
    return lambda n: [{"role": role, "content": [part] * n}]


def calls(n):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": WORD}
    return [call] * (n // 2) + [
        {"type": "function_call_output", "call_id": "c", "output": WORD}
    ] * (n // 2)


def allowed_tools(n):
    tools = [FUNCTION | {"name": f"tool{i}"} for i in range(n)]
    return {
        "input": "hi",
        "tools": tools,
        "tool_choice": {"type": "allowed_tools", "tools": tools[::-1]},
    }


def as_field(name, make, **others):
    return lambda n: {name: make(n), **others}


TEXT, IMAGE = {"type": "text", "text": WORD}, {"type": "image_url", "image_url": {"url": "data:,a"}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}
CONVERSATIONS = [
    turns(["user"], WORD),
    turns(["assistant"], WORD),
    turns(["user", "assistant"], WORD),
]
SHAPES = {
    CHAT: [
        *(as_field("messages", make) for make in (*CONVERSATIONS, parts("user", IMAGE))),
        as_field("stop", lambda n: ["a" * (n // 4)] * 4, messages=HI),
    ],
    "/v1/completions": [
        as_field("prompt", lambda n: [WORD] * n),
        as_field("prompt", lambda n: [7] * 40 * n),
    ],
    "/v1/embeddings": [as_field("input", lambda n: [WORD] * n)],
    "/v1/rerank": [as_field("documents", lambda n: [WORD] * n, query="hi")],
    "/tokenize": [as_field("messages", CONVERSATIONS[2])],
    RESPONSES: [
        *(as_field("input", make) for make in (*CONVERSATIONS, calls, parts("assistant", TEXT))),
        allowed_tools,
    ],
    MESSAGES: [
        as_field("messages", make, max_tokens=1)
        for make in (*CONVERSATIONS, parts("assistant", TEXT), parts("user", RESULT))
    ],
    f"{MESSAGES}/count_tokens": [as_field("messages", make) for make in CONVERSATIONS],
    "/v1/batches": [
        as_field(
            "metadata", lambda n: {str(i): WORD for i in range(n)}, input_file_id="f", endpoint=CHAT
        )
    ],
}


@pytest.fixture
async def front(stack):
    """Its engine answers without parsing, so nearly all of this thread's work is the router's."""

    async def handle(request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": MODEL}]})
        size = len(await request.read())
        choice = {"index": 0, "message": {"content": "hi"}, "text": "hi", "finish_reason": "stop"}
        vectors = [{}] * (size // len(json.dumps(WORD) + ", "))
        return web.json_response(
            chunk() | {"choices": [choice], "data": vectors, "results": [], "tokens": []}
        )

    app = web.Application(client_max_size=2**30)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app)
    await runner.setup()
    stack.cleanup.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    return await stack.router(policy(pool(url, features=["-responses", "-resume"])))


@pytest.fixture(scope="module", autouse=True)
def tracing():
    """CPython can crash if tracing stops while a router's native threads run, so it stops once."""
    tracemalloc.start()
    yield
    tracemalloc.stop()


async def cost(send, tries):
    """Returns the CPU time and the peak memory of each try."""
    seconds, peaks = [], []
    gc.disable()  # a collection costs as much as the whole test process holds
    try:
        for _ in range(tries):
            tracemalloc.reset_peak()
            began, held = time.thread_time(), tracemalloc.get_traced_memory()[0]
            await send()
            seconds.append(time.thread_time() - began)
            peaks.append(tracemalloc.get_traced_memory()[1] - held)
    finally:
        gc.enable()
    return seconds, peaks


async def assert_linear(send_of_size, size):
    """Quadratic work would take 100 times as much."""
    seconds, peaks = await cost(send_of_size(size), 4)
    more_seconds, more_peaks = await cost(send_of_size(10 * size), 2)
    assert min(more_seconds) < 25 * max(min(seconds), 0.002)
    # A small request's peak can hide behind an earlier one's memory being freed.
    assert min(more_peaks) < 25 * max(*peaks, 100_000)


@pytest.mark.parametrize("path", SHAPES)
async def test_ten_times_the_request_costs_about_ten_times_as_much(front, path):
    def send_of_size(shape, size):
        data = json.dumps({"model": MODEL} | shape(size)).encode()

        async def send():
            reply = await front.request("POST", path, data=io.BytesIO(data))
            assert reply.status == (400 if path == "/v1/batches" else 200), reply.content_bytes

        return send

    for shape in SHAPES[path]:
        await assert_linear(partial(send_of_size, shape), USUAL)


async def test_so_does_a_grpc_call(front):
    def send_of_size(size):
        messages = CONVERSATIONS[2](size)
        return lambda: front.client.generate(messages, model=MODEL)

    await assert_linear(send_of_size, USUAL)


async def test_every_route_that_takes_json_has_a_shape(front):
    table = front.router.http.handler.__self__
    posts = {path for path, methods in table._exact.items() if "POST" in methods}
    assert posts - {"/v1/files"} == SHAPES.keys()  # an upload goes to disk as it arrives


OVER_THE_LIMITS = [
    (CHAT, {"messages": HI, "stop": ["a"] * 100_000}, "stop has 100,000 entries"),
    (CHAT, {"messages": HI, "stop": "a" * 1025}, "may have 1,024 characters"),
    (RESPONSES, {"input": HI * 90_000}, "input has 90,000 entries"),
    (RESPONSES, {"input": "hi", "tools": [{}] * 5000}, "tools has 5,000 entries"),
    (RESPONSES, {"input": parts("user", {})(100_001)}, "content parts"),
    (MESSAGES, {"messages": HI * 90_000, "max_tokens": 1}, "messages has 90,000 entries"),
    (MESSAGES, {"messages": HI, "max_tokens": 1, "stop_sequences": ["a"] * 257}, "257 entries"),
    (
        MESSAGES,
        {"messages": parts("user", RESULT | {"content": [{}] * 60_000})(2)},
        "content parts",
    ),
]


async def test_a_list_over_its_limit_is_refused_by_name(front):
    for path, fields, message in OVER_THE_LIMITS:
        data = io.BytesIO(json.dumps({"model": MODEL} | fields).encode())
        reply = await front.request("POST", path, data=data)
        assert reply.status == 400 and message in reply.content_bytes.decode()


@pytest.mark.parametrize(("path", "field"), [(RESPONSES, "input"), (MESSAGES, "messages")])
async def test_a_tenant_at_its_limit_is_refused_before_its_body_is_translated(
    stack, engine, path, field
):
    team = keyed("k", tokens_per_month=1)
    front = await stack.router(
        policy(pool(engine, features=["-responses"]), tenants={"team": team})
    )
    untranslatable = {"model": MODEL, "max_tokens": 1, field: [{"role": "nobody", "content": "hi"}]}
    assert (await front.post(untranslatable, path, authorization="Bearer k")).status == 400
    await front.post(chat("hi"), authorization="Bearer k")
    assert (await front.post(untranslatable, path, authorization="Bearer k")).status == 429
