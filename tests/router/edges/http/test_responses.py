"""The Responses API on pools with and without that route, through the SDK's strict types."""

import json
import time

import openai
import pytest

from crossdock import CrossdockError
from support.engine import MODEL, chunk, event, sends
from support.stack import collect, policy, pool
from support.waiting import until
from support.writer import Writer

TOOL = {"type": "function", "name": "tool", "parameters": {"type": "object"}, "strict": False}
WORK = "[think]the tide[/think]Asking é.[call]{1}[/call][call]{2}[/call]"


def chat_only(engine, **settings):
    return pool(engine, features=["-responses"], **settings)


def said(request):
    return [(message["role"], message["content"]) for message in request.body["messages"]]


async def ended(client, response):
    async def check():
        found = await client.responses.retrieve(response.id)
        return found.status not in ("queued", "in_progress") and found

    return await until(check)


@pytest.mark.parametrize("path", ["/v1", "/batch/v1"])
async def test_a_stream_adds_up_to_the_whole_answer_even_when_it_is_resumed(stack, path):
    engine = await stack.engine(Writer)
    client = (await stack.router(policy(chat_only(engine)))).openai_for("none", path)
    whole = await client.responses.create(model=MODEL, input=WORK, tools=[TOOL])
    async with client.responses.stream(model=MODEL, input=WORK, tools=[TOOL]) as stream:
        events = await collect(stream)
        streamed = await stream.get_final_response()

    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, streamed, await client.responses.retrieve(streamed.id)):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("the tide", "Asking é.")
        assert [(c.call_id, c.arguments) for c in calls] == [("call0", "{1}"), ("call1", "{2}")]
        assert (response.status, response.usage.total_tokens) == (
            "completed",
            whole.usage.total_tokens,
        )
        assert response.tools[0].name == "tool"

    short = {"model": MODEL, "input": "write 40", "max_output_tokens": 30}
    unbroken, engine.cuts = await client.responses.create(**short), [4, 4, 4, 4]
    events = await collect(await client.responses.create(**short, stream=True))
    text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert (text, engine.cuts) == (unbroken.output_text, [])
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"


async def test_a_hosted_tool_goes_to_a_pool_with_the_route_or_is_left_out_by_name(stack):
    gpu, tpu = await stack.engine(), await stack.engine()
    asked = {"model": MODEL, "input": "hi", "tools": [TOOL, {"type": "web_search"}]}
    front = await stack.router(policy(gpu, chat_only(tpu)))
    batch = front.openai_for("none", "/batch/v1")
    await front.openai.responses.create(**asked)
    assert ([seen.path for seen in gpu.seen], tpu.seen) == (["/v1/responses"], [])

    reply = await batch.responses.with_raw_response.create(**asked)
    assert reply.headers["x-crossdock-omitted-tools"] == "web_search"
    assert [tool["function"]["name"] for tool in tpu.seen[0].body["tools"]] == ["tool"]
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        await batch.responses.create(**asked, tool_choice={"type": "web_search_preview"})
    # Nobody reads the headers of a job's line, so there the tool cannot be left out.
    with pytest.raises(openai.BadRequestError, match=r"web_search.*tools\[1\]"):
        await batch.responses.create(**asked, background=True)


async def test_an_item_reference_stands_for_an_item_of_a_stored_response(stack):
    engine = await stack.engine()
    client = (await stack.router(policy(chat_only(engine)))).openai
    first = await client.responses.create(model=MODEL, input="a")
    a, b = ({"role": "user", "content": text} for text in "ab")
    turns = [a, {"type": "item_reference", "id": first.output[0].id}, b]
    await client.responses.create(model=MODEL, input=turns)
    assert said(engine.seen[-1]) == [("user", "a"), ("assistant", "a"), ("user", "b")]

    await client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=r"input\[1\]"):
        await client.responses.create(model=MODEL, input=turns)


async def test_a_full_context_fails_a_stream_with_the_code_that_codex_recognises(stack):
    front = await stack.router(policy(chat_only(await stack.engine())))
    reply = await front.post({"model": MODEL, "input": "reject", "stream": True}, "/v1/responses")
    last = json.loads(reply.content_bytes.rpartition(b"data: ")[2])
    assert (reply.status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


async def test_a_conversation_goes_on_across_replicas_pools_and_the_background(stack):
    gpu, tpu, redis = await stack.engine(), await stack.engine(), await stack.redis()
    one, two = [await stack.router(policy(gpu, chat_only(tpu)), redis) for _ in range(2)]
    batch = two.openai_for("none", "/batch/v1")
    events = await collect(
        await one.openai.responses.create(model=MODEL, input="a", instructions="old", stream=True)
    )
    first = events[-1].response
    turn = {"model": MODEL, "instructions": "new"}
    second = await batch.responses.create(**turn, input="b", previous_response_id=first.id)
    later = await one.openai.responses.create(
        **turn, input="c", previous_response_id=second.id, background=True
    )
    third = await ended(batch, later)
    assert (third.output_text, third.previous_response_id) == ("c", second.id)
    last = await batch.responses.create(**turn, input="d", previous_response_id=third.id)

    turns = [(role, text) for text in "abcd" for role in ("user", "assistant")]
    assert said(tpu.seen[-1]) == [("system", "new"), *turns[:-1]]
    items = await collect(batch.responses.input_items.list(last.id, limit=2, order="asc"))
    assert [(item.role, item.content[0].text) for item in items] == turns[:-1]
    assert first.id in [run["run"] for run in (await two.cli("runs", "--json")).json]
    for response in (second, third):
        await batch.responses.delete(response.id)
        with pytest.raises(openai.NotFoundError):
            await one.openai.responses.retrieve(response.id)
    assert len(await collect(batch.responses.input_items.list(last.id))) == 7


async def test_responses_are_private_and_honour_store_and_keep(stack, monkeypatch):
    monkeypatch.setenv("A_KEY", "a" * 20)
    monkeypatch.setenv("B_KEY", "b" * 20)
    tenants = {"a": {"key_env": "A_KEY"}, "b": {"key_env": "B_KEY", "admin": True}}
    rules = policy(chat_only(await stack.engine()), tenants=tenants)
    front = await stack.router(rules)
    mine, theirs = front.openai_for("a" * 20), front.openai_for("b" * 20)

    async def is_gone(client, response):
        try:
            await client.responses.retrieve(response.id)
        except openai.NotFoundError:
            return True

    kept = await mine.responses.create(model=MODEL, input="hi")
    assert (await is_gone(mine, kept), await is_gone(theirs, kept)) == (None, True)
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        await theirs.responses.create(model=MODEL, input="?", previous_response_id=kept.id)
    assert await is_gone(mine, await mine.responses.create(model=MODEL, input="hi", store=False))
    for keep in ("off", "0.2s"):
        await front.apply(rules | {"responses": {"keep": keep}}, key="b" * 20)
        brief = await mine.responses.create(model=MODEL, input="hi")
        await until(lambda brief=brief: is_gone(mine, brief))


async def test_background_responses_share_a_ledger_row(stack):
    front = await stack.router(policy(await stack.engine()))
    for _ in range(3):
        later = await front.openai.responses.create(model=MODEL, input="hi", background=True)
        await ended(front.openai, later)

    async def rows():
        _, entries = await front.router._ledger.read(3600, time.time())
        return [account for account in entries if account.kind == "work"]

    await front.router._recorder.flush()
    assert len(await until(rows)) == 1


async def test_an_answer_that_cannot_be_translated_fails_its_call_or_line(stack):
    engine = await stack.engine()
    front = await stack.router(policy(chat_only(engine)))
    odd = chunk("hi", "stop")
    odd["choices"][0]["logprobs"] = {"content": [{}]}
    engine.script = sends(event(odd), b"data: [DONE]\n\n")
    asked = {"model": MODEL, "input": "hi"}
    streamed = await front.post(asked | {"stream": True}, "/v1/responses")
    assert b"cannot be read" in streamed.content_bytes
    assert (await front.post(asked, "/batch/v1/responses")).status == 502
    later = await front.openai.responses.create(**asked, background=True)
    assert "cannot be read" in (await ended(front.openai, later)).error.message


async def test_a_job_of_responses_runs_on_a_chat_only_pool(stack):
    front = await stack.router(policy(chat_only(await stack.engine())))

    def job(*bodies):
        lines = [
            {"custom_id": str(n), "url": "/v1/responses", "body": {"model": MODEL} | body}
            for n, body in enumerate(bodies)
        ]
        return "\n".join(map(json.dumps, lines)).encode()

    _, results = await front.run_job(job({"input": "one"}, {"input": "two"}))
    bodies = [openai.types.responses.Response(**r["response"]["body"]) for r in results]
    assert [body.output_text for body in bodies] == ["one", "two"]
    with pytest.raises(CrossdockError, match=r"line 2.*file_search"):
        await front.run_job(job({"input": "a"}, {"input": "b", "tools": [{"type": "file_search"}]}))
