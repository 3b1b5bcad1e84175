"""The Messages, Responses and gRPC edges give the same answer, however the engine writes it."""

import json
from dataclasses import dataclass

import anthropic
import openai
import pytest

from crossdock import CrossdockError
from crossdock_backends.usage import Tokens
from support.engine import MODEL, answers, chunk, event, sends
from support.stack import collect, policy, pool


@dataclass
class Reply:
    """What a caller got. A call is its id, name and decoded arguments."""

    text: str
    refusal: str
    calls: list
    tokens: Tokens


async def messages(front, stream):
    asked = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
    async with anthropic.AsyncAnthropic(
        base_url=front.url, api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        if stream:
            async with client.messages.stream(**asked) as events:
                message = await events.get_final_message()
        else:
            message = await client.messages.create(**asked)
    usage, cached = message.usage, message.usage.cache_read_input_tokens
    return Reply(
        "".join(block.text for block in message.content if block.type == "text"),
        "",
        [(b.id, b.name, b.input) for b in message.content if b.type == "tool_use"],
        Tokens(usage.input_tokens + cached, usage.output_tokens, cached),
    )


def tokens_of(response):
    usage = response.usage
    details = usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens
    return Tokens(usage.input_tokens, usage.output_tokens, *details)


async def responses(front, stream):
    response = await front.openai.responses.create(model=MODEL, input="hi", stream=stream)
    if stream:
        events = await collect(response)
        response = events[-1].response
        begun = [event.item for event in events if event.type == "response.output_item.added"]
        assert [getattr(item, "name", None) for item in begun] == [
            getattr(item, "name", None) for item in response.output
        ]
    parts = [part for item in response.output if item.type == "message" for part in item.content]
    calls = [item for item in response.output if item.type == "function_call"]
    return Reply(
        response.output_text,
        "".join(part.refusal for part in parts if part.type == "refusal"),
        [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
        tokens_of(response),
    )


async def grpc(front, stream):
    if stream:
        replies = await collect(front.client.stream_generate("hi", model=MODEL))
    else:
        replies = [await front.client.generate("hi", model=MODEL)]
    pieces, calls = [piece for reply in replies for piece in reply.tool_calls], []
    for index in range(len({piece.index for piece in pieces})):
        own = [(p.id, p.name, p.arguments) for p in pieces if p.index == index]
        call_id, name, arguments = map("".join, zip(*own, strict=True))
        calls.append((call_id, name, json.loads(arguments)))
    usage = replies[-1].usage
    details = usage.cached_tokens, usage.reasoning_tokens
    return Reply(
        "".join(reply.text for reply in replies),
        "".join(reply.refusal for reply in replies),
        calls,
        Tokens(usage.prompt_tokens, usage.completion_tokens, *details),
    )


every_edge = pytest.mark.parametrize("edge", [messages, responses, grpc])
streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
async def front(stack, engine):
    return await stack.router(policy(pool(engine, features=["-responses"])))


def says(stream, *deltas, beside=None, in_choice=None):
    """A script for the engine. A whole answer has one delta, which is its message."""
    ending = {"index": 0, "finish_reason": "stop"} | (in_choice or {})
    if not stream:
        (message,) = deltas
        return answers(200, chunk() | {"choices": [ending | {"message": message}]} | (beside or {}))
    chunks = [chunk() | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append(chunk() | {"choices": [ending | {"delta": {}}]} | (beside or {}))
    return sends(*map(event, chunks), b"data: [DONE]\n\n")


def piece(index, call_id, name, arguments):
    function = {"name": name, "arguments": arguments}
    fields = {"index": index, "id": call_id, "function": function}
    return {key: value for key, value in fields.items() if value is not None}


X, Y = '{"x": 1}', '{"y": 2}'
TWO_CALLS = [("a", "f", {"x": 1}), ("b", "g", {"y": 2})]
WHOLE_CALLS = {
    "no index": [(None, "a", "f", X), (None, "b", "g", Y)],
    "both index 0": [(0, "a", "f", X), (0, "b", "g", Y)],
    "indexes from 1": [(1, "a", "f", X), (2, "b", "g", Y)],
    "arguments as objects": [(0, "a", "f", {"x": 1}), (1, "b", "g", {"y": 2})],
}
CALLS_IN_PIECES = {
    "no index, in pieces": [
        *[(None, "a", "f", ""), (None, None, None, X)],
        *[(None, "b", "g", ""), (None, None, None, Y)],
    ],
    "late names": [(0, "a", "", ""), (0, None, "f", X), (0, "b", "", Y[:3]), (0, "", "g", Y[3:])],
    "late ids": [(0, None, "f", ""), (0, "a", None, ""), (0, None, None, X), (1, "b", "g", Y)],
    "repeated": [(0, "a", "f", X[:3]), (0, "a", "f", X[3:]), (1, "b", "g", ""), (1, "b", "g", Y)],
    "a new id each time": [(0, "a", "f", ""), (0, "c", None, X), (1, "b", "g", Y)],
    "by turns": [
        *[(0, "a", "f", X[:3]), (1, "b", "g", Y[:3])],
        *[(0, None, None, X[3:]), (1, None, None, Y[3:])],
    ],
    "by turns, with no index": [
        *[(None, "a", "f", X[:3]), (None, "b", "g", Y[:3])],
        *[(None, "a", None, X[3:]), (None, "b", None, Y[3:])],
    ],
}


@every_edge
async def test_two_streamed_tool_calls_stay_two_with_their_names(front, engine, edge):
    for case, pieces in (WHOLE_CALLS | CALLS_IN_PIECES).items():
        engine.script = says(True, *({"tool_calls": [piece(*each)]} for each in pieces))
        assert (await edge(front, True)).calls == TWO_CALLS, case


@every_edge
@streamed_and_whole
async def test_two_tool_calls_in_one_message_stay_two(front, engine, edge, stream):
    for case, pieces in WHOLE_CALLS.items():
        engine.script = says(stream, {"tool_calls": [piece(*each) for each in pieces]})
        assert (await edge(front, stream)).calls == TWO_CALLS, case


@every_edge
@streamed_and_whole
async def test_a_refusal_and_content_in_parts_reach_the_caller(front, engine, edge, stream):
    parts = [{"type": "text", "text": "Well"}, {"type": "text", "text": ", "}]
    engine.script = says(stream, {"content": parts, "refusal": "no."})
    reply = await edge(front, stream)
    expected = ("Well, no.", "") if edge is messages else ("Well, ", "no.")
    assert (reply.text, reply.refusal) == expected


COUNTS = {"prompt_tokens": 10, "completion_tokens": 7}
USAGE = COUNTS | {
    "prompt_tokens_details": {"cached_tokens": 4},
    "completion_tokens_details": {"reasoning_tokens": 3},
}
PLACES_OF_USAGE = [
    {"beside": {"usage": USAGE}},
    {"beside": {"usage": COUNTS | {"reasoning_tokens": 3, "prompt_cache_hit_tokens": 4}}},
    {"beside": {"usage": USAGE | {"completion_tokens": 4, "total_tokens": 17}}},
    {"in_choice": {"usage": USAGE}},
]
GROQ = {"beside": {"x_groq": {"usage": USAGE}}}  # It does this only in a stream.


@every_edge
@streamed_and_whole
async def test_usage_is_the_ledgers_wherever_the_engine_puts_it(front, engine, edge, stream):
    places = [*PLACES_OF_USAGE, GROQ] if stream else PLACES_OF_USAGE
    # Anthropic's usage has no count of reasoning.
    expected = Tokens(10, 7, 4, 0 if edge is messages else 3)
    for place in places:
        engine.script = says(stream, {"content": "hi"}, **place)
        assert (await edge(front, stream)).tokens == expected, place
    (row,) = [row for row in (await front.admin("GetReport")).rows if row.kind == "work"]
    assert (row.prompt_tokens, row.completion_tokens) == (10 * len(places), 7 * len(places))


async def test_a_job_line_that_goes_as_chat_has_the_jobs_own_counts(front, engine):
    line = {"custom_id": "a", "url": "/v1/responses", "body": {"model": MODEL, "input": "hi"}}
    for place in PLACES_OF_USAGE:

        async def as_asked(request, body, place=place):
            return await says(body.get("stream"), {"content": "hi"}, **place)(request, body)

        engine.script = as_asked
        job, (result,) = await front.run_job(json.dumps(line).encode())
        response = openai.types.responses.Response(**result["response"]["body"])
        assert tokens_of(response) == Tokens(10, 7, 4, 3), place
        assert (job.usage.cached_tokens, job.usage.reasoning_tokens) == (4, 3)


@every_edge
async def test_a_stream_works_on_an_engine_that_refuses_stream_options(front, engine, edge):
    async def refuses(request, body):
        if "stream_options" in body:
            return await answers(422, {"detail": "unknown field stream_options"})(request, body)
        return None

    assert (await edge(front, True)).tokens == Tokens(1, 1)
    engine.script = refuses
    assert (await edge(front, True)).text == "hi"


@every_edge
@streamed_and_whole
async def test_an_answer_that_cannot_be_translated_ends_in_an_error(front, engine, edge, stream):
    odd = {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    engine.script = says(stream, *[{"content": "See:"}] * stream, odd)
    with pytest.raises((anthropic.APIError, openai.APIError, CrossdockError), match="image_url"):
        await edge(front, stream)
