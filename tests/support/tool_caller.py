"""A fake chat engine that works through a task with tools, and refuses any flaw in a request.

It counts the ships of two ports at once, adds the counts, and gives the sum in the form asked for.
"""

import json
import uuid

from aiohttp import web
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import TypeAdapter

from support.engine import EVENTS, Engine, chunk, event, is_test

_OPENAI = TypeAdapter(CompletionCreateParamsStreaming)
_VLLM_FIELDS = ("return_token_ids", "stream_interval")
_USAGE = {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55}


def _walk(value):
    """Pydantic checks the items of an iterable only as they are read."""
    if isinstance(value, dict):
        value = value.values()
    if hasattr(value, "__iter__") and not isinstance(value, str):
        for item in value:
            _walk(item)


def _check(body):
    fields = {name: value for name, value in body.items() if name not in _VLLM_FIELDS}
    _walk(_OPENAI.validate_python(fields | {"stream": True}, extra="forbid"))
    check_turns(body["messages"])


def check_turns(messages):
    """Asserts what the strictest chat templates demand."""
    roles = [message["role"] for message in messages]
    assert roles[:2] == ["system", "user"] and roles.count("system") == 1, roles
    open_calls, before = set(), None
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] in open_calls, "a result answers no call"
            open_calls.remove(message["tool_call_id"])
        else:
            assert not open_calls, "a call has no result"
            assert message["role"] != before, "roles must alternate"
            open_calls = {call["id"] for call in message.get("tool_calls", ())}
        before = message["role"]
    assert before != "assistant" and not open_calls, "the last turn is not over"


def _next_step(body):
    """Its text and its calls."""
    results = [int(m["content"]) for m in body["messages"] if m["role"] == "tool"]
    tools = {tool["function"]["name"]: tool["function"] for tool in body["tools"]}
    assert tools["count_ships"]["parameters"]["required"] == ["port"]
    if not results:
        return None, [("count_ships", {"port": port}) for port in ("Cork", "Bergen")]
    if len(results) == 2:
        text = None if body.get("response_format") else "Now the sum."
        return text, [("add", {"a": results[0], "b": results[1]})]
    if "final_result" in tools:
        return None, [("final_result", {"ships": results[-1]})]
    if form := body.get("response_format"):
        (name,) = form["json_schema"]["schema"]["required"]
        return json.dumps({name: results[-1]}), []
    return f"There are {results[-1]} ships.", []


def _deltas(message):
    yield {"role": "assistant", "content": ""}
    for field in ("reasoning", "content"):
        text = message.get(field) or ""
        for start in range(0, len(text), 4):
            yield {field: text[start : start + 4]}
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"].values()
        yield {"tool_calls": [call | {"index": index, "function": {"name": name}}]}
        for start in range(0, len(arguments), 4):
            function = {"arguments": arguments[start : start + 4]}
            yield {"tool_calls": [{"index": index, "function": function}]}


class ToolCaller(Engine):
    async def answer(self, request, body):
        if is_test(request):
            return await super().answer(request, body)
        try:
            assert request.path == "/v1/chat/completions", request.path
            _check(body)
            text, wanted = _next_step(body)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            return web.json_response({"error": {"message": repr(error)}}, status=400)
        calls = [
            {"id": uuid.uuid4().hex, "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments in wanted
        ]
        return await send_answer(request, body, {"content": text, "tool_calls": calls}, _USAGE)


async def send_answer(request, body, message, usage, near_its_end=None):
    end = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
    if not body.get("stream"):
        choice = end | {"message": {"role": "assistant", **message}}
        whole = {"object": "chat.completion", "choices": [choice], "usage": usage}
        return web.json_response(chunk() | whole)
    response = web.StreamResponse(headers=EVENTS)
    await response.prepare(request)
    choices = [{"index": 0, "delta": d, "finish_reason": None} for d in _deltas(message)]
    for choice in [*choices, end | {"delta": {}}]:
        if near_its_end and choice is choices[-2]:
            await near_its_end(request)
        await response.write(event(chunk() | {"choices": [choice]}))
    await response.write(event(chunk() | {"choices": [], "usage": usage}))
    await response.write_eof(b"data: [DONE]\n\n")
    return response
