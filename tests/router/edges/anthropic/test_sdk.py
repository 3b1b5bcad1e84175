import asyncio

import anthropic
import pytest
from aiohttp import web
from anthropic.types import ErrorResponse

from crossdock.v1 import admin_pb2
from crossdock_router import limits
from support.engine import MODEL, chunk, event, sends
from support.stack import collect, policy, pool
from support.waiting import until
from support.writer import Writer, answer_to

TOOLS = [{"name": "tool", "input_schema": {"type": "object"}}]


@pytest.fixture
def sdk(stack):
    def connect(front, path="", **options):
        client = anthropic.AsyncAnthropic(
            base_url=front.url + path,
            max_retries=0,
            _strict_response_validation=True,
            **options or {"api_key": "none"},
        )
        stack.cleanup.push_async_callback(client.close)
        return client

    return connect


def asking(text, **fields):
    turn = {"role": "user", "content": text}
    return {"model": MODEL, "max_tokens": 200, "messages": [turn]} | fields


async def streamed(client, **fields):
    async with client.messages.stream(**fields) as stream:
        return await stream.get_final_message()


async def whole(client, **fields):
    return await client.messages.create(**fields)


async def recorded(front, key=None):
    await front.admin("GetReport", key)  # which flushes the record
    client = front.client_for(key)
    pages = client.call_stream(client.admin.ListCalls, admin_pb2.ListCallsRequest(), None)
    return [call for page in await collect(pages) for call in page.calls]


@pytest.mark.parametrize("path", ["", "/batch"])
async def test_answers_whole_and_streamed(stack, sdk, path):
    writer = await stack.engine(Writer)
    client = sdk(await stack.router(policy(writer)), path)
    script = '[think]Hm.[/think]Look.[call]{"a": 1}[/call][call]{"b": 2}[/call]'
    thinking = {"type": "enabled", "budget_tokens": 1024}
    for ask in (whole, streamed):
        message = await ask(client, **asking(script, tools=TOOLS, thinking=thinking))
        thought, said, first, second = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("Hm.", "Look.", "tool_use")
        assert (first.input, second.input, second.id) == ({"a": 1}, {"b": 2}, "call1")

        message = await ask(client, **asking("[think]Hm.[/think]Yes."))
        assert ([b.text for b in message.content], message.stop_reason) == (["Yes."], "end_turn")

        message = await ask(client, **asking("one two END six", stop_sequences=["zz", "END"]))
        ending = message.content[0].text, message.stop_reason, message.stop_sequence
        assert ending == ("one two ", "stop_sequence", "END")

        long = asking(f"{ask.__name__} " + "sea " * 40, max_tokens=3)
        cold, warm = await ask(client, **long), await ask(client, **long)
        assert (warm.stop_reason, warm.usage.output_tokens) == ("max_tokens", 3)
        assert (cold.usage.cache_read_input_tokens, warm.usage.cache_read_input_tokens) == (0, 32)
        assert warm.usage.input_tokens == cold.usage.input_tokens - 32


async def test_thinking_that_is_not_shown_comes_back_in_the_next_turn(stack, sdk):
    writer = await stack.engine(Writer)
    client = sdk(await stack.router(policy(writer)))
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}}
    for ask in (whole, streamed):
        first = asking("[think]Hm é.[/think]Yes.", **hidden)
        thought, said = (await ask(client, **first)).content
        assert thought.thinking == ""
        first["messages"] += [
            {"role": "assistant", "content": [thought, {"type": "text", "text": said.text}]},
            {"role": "user", "content": "More."},
        ]
        await ask(client, **first)
        assert writer.seen[-1].body["messages"][1]["reasoning_content"] == "Hm é."


async def test_a_model_thinks_only_if_it_is_asked_to(stack, sdk, engine):
    client = sdk(await stack.router(policy(engine)))
    await whole(client, **asking("a"))
    await whole(client, **asking("a", thinking={"type": "adaptive"}))
    plain, thinking = (seen.body.get("chat_template_kwargs", {}) for seen in engine.seen)
    assert (plain["enable_thinking"], thinking) == (False, {})


async def test_the_engine_counts_tokens_and_the_sdk_lists_models(stack, sdk, engine):
    client = sdk(await stack.router(policy(engine)))
    turns = asking("antidisestablishmentarianism " * 7)["messages"]
    assert (await client.messages.count_tokens(model=MODEL, messages=turns)).input_tokens == 7
    assert [model.id for model in await collect(client.models.list())] == [MODEL]


async def test_a_subagent_is_a_run_of_its_own(stack, sdk, engine):
    front = await stack.router(policy(engine))
    session = {"x-claude-code-session-id": "s1"}
    for headers in (session, session | {"x-claude-code-agent-id": "a1"}):
        await whole(sdk(front, "/batch"), **asking("a"), extra_headers=headers)
    assert len({call.run for call in await recorded(front)}) == 2


async def test_max_tokens_is_required_but_may_exceed_the_context(stack, sdk, engine):
    async def counts_max_tokens(request, body):
        if body.get("max_tokens", 0) > 1000:
            error = {"message": "This model's maximum context length is 1000 tokens."}
            return web.json_response({"error": error}, status=400)
        return None

    engine.script, front = counts_max_tokens, await stack.router(policy(engine))
    message = await streamed(sdk(front), **asking("hi", max_tokens=32000))
    assert message.content[0].text == "hi"
    reply = await front.post(asking("hi", max_tokens=None), "/v1/messages")
    assert (reply.status, b"max_tokens is required" in reply.content_bytes) == (400, True)


async def test_lanes_runs_limits_and_the_ledger_apply(stack, sdk, engine, tpu, monkeypatch):
    monkeypatch.setenv("KEY_A", "sk-agents")
    monkeypatch.setenv("KEY_B", "sk-ops")
    tenants = {
        "agents": {"key_env": "KEY_A", "tokens_per_month": 50},
        "ops": {"key_env": "KEY_B", "admin": True},
    }
    rules = [
        {"name": "leak", "when": "'x-api-key' in headers", "lane": "interactive"},
        {"name": "slow", "when": "path == '/v1/messages' && max_tokens == 7", "lane": "batch"},
    ]
    front = await stack.router(policy(engine, tpu, tenants=tenants, classify=rules))
    client, session = sdk(front, api_key="sk-agents"), {"x-claude-code-session-id": "s1"}

    reply = await client.beta.messages.with_raw_response.create(**asking("a b", max_tokens=7))
    assert (reply.headers["x-crossdock-rule"], reply.headers["x-crossdock-pool"]) == ("slow", "tpu")
    await whole(sdk(front, auth_token="sk-agents"), **asking("a"))
    batch = sdk(front, "/batch", api_key="sk-agents")
    await streamed(batch, **asking("word " * 30), extra_headers=session)
    with pytest.raises(anthropic.RateLimitError) as refused:
        await whole(client, **asking("more"))
    assert refused.value.body["error"]["type"] == "rate_limit_error"
    assert "retry-after" in refused.value.response.headers
    with pytest.raises(anthropic.AuthenticationError) as refused:
        await whole(sdk(front, api_key="sk-wrong"), **asking("a"))
    assert refused.value.body["error"]["type"] == "authentication_error"

    # Counting is open to a tenant at its limit, and is neither sent on nor booked.
    short = {"model": MODEL, "messages": asking("word " * 80)["messages"]}
    bare = await batch.messages.count_tokens(**short)
    armed = await batch.beta.messages.count_tokens(**short, tools=TOOLS, system="Be brief.")
    assert 100 <= bare.input_tokens < armed.input_tokens < 150
    assert (len(engine.seen), len(tpu.seen)) == (1, 2)

    calls = sorted(await recorded(front, "sk-ops"), key=lambda call: call.at)
    assert [(c.lane, c.completion_tokens, c.outcome) for c in calls] == [
        ("batch", 2, "ok"),
        ("interactive", 1, "ok"),
        ("batch", 30, "ok"),
        ("interactive", 0, "token_limit"),
    ]
    assert calls[0].request_id == reply.headers["request-id"]
    assert calls[2].run.startswith("s1")
    assert {(call.tenant, call.path) for call in calls} == {("agents", "/v1/messages")}
    assert "sk-agents" not in f"{calls} {engine.seen} {tpu.seen}"
    rows = (await front.admin("GetReport", "sk-ops")).rows
    assert sum(row.completion_tokens for row in rows) == 33


async def test_a_broken_stream_goes_on_as_one_message(stack, sdk):
    writers = [await stack.engine(Writer) for _ in range(2)]
    client = sdk(await stack.router(policy(pool(*writers))))
    writers[0].cuts = writers[1].cuts = [10]
    message = await streamed(client, **asking("write 30 words"))
    assert [block.text for block in message.content] == [answer_to("write 30 words")]
    assert message.usage.output_tokens == 31
    assert [len(writer.seen) for writer in writers] == [1, 1]


async def test_every_error_has_anthropics_shape(front, engine, sdk):
    async def refused(path="/v1/messages", method="POST", **options):
        response = await front.request(method, path, **options)
        body = await response.json()
        assert (body["type"], body["request_id"]) == ("error", response.headers.get("request-id"))
        if response.status not in (413, 431):  # the SDK has no type for it
            ErrorResponse.model_validate(body)
        assert body["request_id"] or "headers" in options
        return response.status, body["error"]["type"]

    bad, missing = (400, "invalid_request_error"), (404, "not_found_error")
    for path in ("/v1/messages", "/batch/v1/messages/count_tokens?beta=true"):
        for data in (b"{", b"[]", b'{"model": "\xff"}', b'{"container":' + b"[" * 10**5):
            assert await refused(path, data=data) == bad
        assert await refused(path, json=asking("a", model="other")) == missing
        assert await refused(path, "GET") == (405, "invalid_request_error")
    assert await refused(json=asking("reject", stream=True)) == bad
    assert await refused("/v1/messages/batches") == missing
    assert await refused("/v1/v1/messages") == missing
    padding = {"x-padding": "a" * 2 * limits.HEADER_BYTES}
    assert await refused(headers=padding) == (431, "request_too_large")
    assert await refused(data=bytes(limits.Limits().body_bytes + 1)) == (413, "request_too_large")

    client = sdk(front)
    odd = chunk(["a list"], "stop")
    for script in (sends(event(chunk("a")), then_die=True), sends(event(chunk("a")), event(odd))):
        engine.script = script
        with pytest.raises(anthropic.APIStatusError) as broke:
            await streamed(client, **asking("a b"), extra_headers={"x-crossdock-resume": "false"})
        assert broke.value.status_code == 200
        assert ErrorResponse.model_validate(broke.value.body).error.type == "api_error"


async def test_a_thread_goes_on_with_its_whole_history(front, engine, sdk):
    thread = sdk(front).beta.messages.thread(model=MODEL, max_tokens=9)
    for word in ("a", "b", "c"):
        await thread.send({"role": "user", "content": word})
    assert [len(seen.body["messages"]) for seen in engine.seen] == [1, 3, 5]


async def test_hanging_up_stops_the_engine(front, engine, sdk):
    call = asyncio.create_task(streamed(sdk(front), **asking("hold on")))
    await until(lambda: engine.running)
    call.cancel()
    await until(lambda: engine.aborted == 1)
