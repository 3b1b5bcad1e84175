import asyncio
import contextlib
import gc
import io
import json
import socket
import tracemalloc

import grpc
import pytest

from crossdock import CrossdockError
from crossdock_router.edges.body_memory import BodyMemory, Hold
from crossdock_router.errors import RouterError
from crossdock_router.limits import MIB
from support.engine import MODEL, answers, is_test
from support.stack import chat, collect, job_file, keyed, policy, pool
from support.waiting import until

TENANTS = {name: keyed(name) for name in "ab"}
LARGE = "x" * 2 * MIB


@pytest.fixture
async def front(stack, engine):
    return await stack.router(policy(engine, tenants=TENANTS), body_memory=32)


def post(front, key, body, path="/v1/chat/completions"):
    return front.post(body, path, authorization=f"Bearer {key}")


async def test_a_tenant_past_its_share_is_refused_on_both_ports_and_others_go_on(front, engine):
    large = chat("hold", padding="x" * 4 * MIB)
    held = [asyncio.create_task(post(front, "a", large)) for _ in range(2)]
    await until(lambda: engine.running == 2)

    reader, writer = await asyncio.open_connection(*front.router.http_address)
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer a\r\n"
        b"content-length: 3000000\r\n\r\n"
    )
    answer = await reader.read()
    writer.close()
    assert answer.startswith(b"HTTP/1.1 429") and b"body_memory_full" in answer
    with pytest.raises(CrossdockError) as refused:
        await front.client_for("a").generate("x" * 2 * MIB)
    assert refused.value.code == "body_memory_full"

    assert (await post(front, "a", chat("small"))).status == 200
    assert (await post(front, "b", chat("hi", padding="x" * 4 * MIB))).status == 200
    held[0].cancel()
    await until(lambda: engine.aborted == 1)
    engine.release.set()
    assert (await held[1]).status == 200
    assert (await post(front, "a", chat("hi", padding="x" * 8 * MIB))).status == 200


async def unread(stack, front, line, body=b""):
    """Sends a request as tenant a, and reads only the status of its reply."""
    loop, caller = asyncio.get_running_loop(), stack.cleanup.enter_context(socket.socket())
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.setblocking(False)
    await loop.sock_connect(caller, tuple(front.router.http_address))
    head = f"{line} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer a\r\ncontent-length: {len(body)}"
    await loop.sock_sendall(caller, head.encode() + b"\r\n\r\n" + body)
    return caller, int((await loop.sock_recv(caller, 12))[9:])


@pytest.mark.parametrize("route", ["input_items", "retrieve", "answer"])
async def test_unread_replies_count_against_their_tenant_until_they_are_gone(stack, engine, route):
    rules = policy(pool(engine, features=["-responses"]), tenants=TENANTS)
    front, large = await stack.router(rules, body_memory=96), "x" * 10 * MIB
    if route == "answer":
        choice = {"index": 0, "message": {"content": large}, "finish_reason": "stop"}
        engine.script = answers(200, {"choices": [choice]})
        request = "POST /v1/chat/completions", json.dumps(chat("hi")).encode()
    else:
        items = [{"role": "developer", "content": large}, {"role": "user", "content": "hi"}]
        asked = {"input": "hi", "instructions": large} if route == "retrieve" else {"input": items}
        made = await post(front, "a", {"model": MODEL} | asked, "/v1/responses")
        path = f"/v1/responses/{json.loads(made.content_bytes)['id']}"
        request = (f"GET {path}" if route == "retrieve" else f"GET {path}/input_items",)
    callers = []
    while (sent := await unread(stack, front, *request))[1] == 200:
        callers.append(sent[0])
        assert len(callers) < 15
    assert (sent[1], len(callers) > 1) == (429, True)
    assert (await post(front, "b", chat("hi"))).status == 200
    if route != "answer":
        going_on = {"model": MODEL, "input": "?", "previous_response_id": path.split("/")[-1]}
        assert (await post(front, "a", going_on, "/v1/responses")).status == 429
    for caller in callers:
        caller.close()

    async def is_served():
        return (await unread(stack, front, *request))[1] == 200

    await until(is_served)


async def test_a_large_grpc_answer_is_released_once_it_has_been_read(front):
    for _ in range(6):
        assert len((await front.client_for("a").generate(LARGE)).text) == len(LARGE)
    await until(lambda: not front.router.http.handler.__self__._memory._used)


async def test_unread_results_count_against_their_tenant(stack, front):
    client = front.client_for("a")
    job = await client.submit_job(job_file([LARGE, LARGE]))
    await client.wait_for_job(job.id)
    file_id = (await front.openai_for("a").batches.retrieve(job.id)).output_file_id
    _, status = await unread(stack, front, f"GET /v1/files/{file_id}/content")
    assert status == 200
    with pytest.raises(CrossdockError) as refused:
        await collect(client.results(job.id))
    assert refused.value.code == "body_memory_full"


async def test_a_body_of_no_stated_length_is_counted_as_it_comes(front):
    async def pieces():
        for _ in range(12):
            yield b" " * MIB

    headers = {"authorization": "Bearer a"}
    answer = await front.request("POST", "/v1/chat/completions", data=pieces(), headers=headers)
    assert answer.status == 413


async def test_a_body_that_swells_when_decoded_counts_as_what_it_becomes(front):
    answer = await post(front, "a", {"model": MODEL, "input": [{}] * 500_000}, "/v1/responses")
    assert answer.status == 413
    assert "Once parsed" in json.loads(answer.content_bytes)["error"]["message"]


@pytest.fixture
def large_blocks():
    """Returns a function that lists the large allocations which only `gc.collect` could free."""

    def blocks():
        ours = [tracemalloc.Filter(True, "*/crossdock*/*")]
        traces = tracemalloc.take_snapshot().filter_traces(ours).traces
        return [str(trace.traceback) for trace in traces if trace.size > MIB]

    collections = []
    gc.disable()
    gc.callbacks.append(note := lambda *call: collections.append(call))
    tracemalloc.start()
    yield blocks
    tracemalloc.stop()
    gc.callbacks.remove(note)
    gc.enable()
    assert not collections


@pytest.mark.parametrize("edge", ["chat", "stream", "responses", "messages", "grpc", "grpc stream"])
async def test_a_large_body_is_freed_without_the_garbage_collector(stack, large_blocks, edge):
    engine = await stack.engine()
    front = await stack.router(policy(pool(engine, models=[MODEL])))

    async def fails(request, body):
        return None if is_test(request) else await answers(status, {"error": "no"})(request, body)

    async def hangs_up(request, body):
        if not is_test(request):
            request.transport.abort()

    async def send(text, model=MODEL):
        if edge.startswith("grpc"):
            options = {"model": model, "options": {"user": LARGE}}
            with contextlib.suppress(CrossdockError):
                if edge == "grpc":
                    await front.client.generate(text, **options)
                else:
                    await collect(front.client.stream_generate(text, **options))
            return
        body = chat(text, model=model, user=LARGE, stream=edge == "stream", max_tokens=5)
        path = "/v1/chat/completions" if edge in ("chat", "stream") else f"/v1/{edge}"
        if edge == "responses":
            body = {"model": model, "input": text, "instructions": LARGE, "store": False}
        if edge == "messages":
            body = chat(text, model=model, system=LARGE, max_tokens=5)
        await front.request("POST", path, data=io.BytesIO(json.dumps(body).encode()))

    async def is_freed(case):
        with contextlib.suppress(AssertionError):
            await until(lambda: not large_blocks(), 3)
        assert (case, large_blocks()) == (case, [])

    await send("hi")
    await is_freed("answered")
    await send("hi", model="unknown")
    await is_freed("refused")
    held = asyncio.create_task(send("hold"))
    await until(lambda: engine.running)
    held.cancel()
    await is_freed("cancelled")
    for status, engine.script in ((400, fails), (500, fails), (0, hangs_up)):
        await send("hi")
        await is_freed(status)


def test_tenants_that_fill_the_memory_together_leave_room_for_one_that_holds_little():
    memory = BodyMemory(512 * MIB)
    Hold(memory, "a").add(224 * MIB)
    Hold(memory, "b").add(224 * MIB)
    with pytest.raises(RouterError, match="router's memory"):
        Hold(memory, "b").add(1)
    Hold(memory, "c").add(8 * MIB)


async def test_grpc_refuses_a_caller_with_no_key_before_its_message_comes(front):
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        call = channel.stream_unary("/crossdock.v1.Inference/Generate")(timeout=5)
        assert await call.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_grpc_messages_that_never_come_hold_up_only_their_tenant(stack, engine):
    stack.use_timings(slow_client=1)
    front = await stack.router(policy(engine, tenants=TENANTS))
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        method = channel.stream_unary("/crossdock.v1.Inference/Generate")
        calls = [method(metadata=(("authorization", "Bearer a"),)) for _ in range(3)]
        assert (await front.client_for("b").generate("hi")).text == "hi"
        for call in calls:
            assert "too long to arrive" in await call.details()


async def test_a_grpc_message_past_its_limit_is_told_the_limit(front):
    async with grpc.aio.insecure_channel(front.grpc) as channel:
        for path, size, limit in (
            ("/crossdock.v1.Inference/Generate", 64 * MIB + 1, str(64 * MIB)),
            ("/grpc.health.v1.Health/Check", MIB, "64 KiB"),
        ):
            call = channel.unary_unary(path)(bytes(size), metadata=(("authorization", "Bearer a"),))
            assert limit in await call.details()
