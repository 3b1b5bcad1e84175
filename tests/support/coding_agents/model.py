"""A chat engine that plays a script of tool calls, and refuses what a strict engine would.

The script's state is in the conversation, in the ids of its calls and in its summaries. So the
script goes on rightly after a retry, on another engine, and after the agent has compacted.
"""

import asyncio
import json
import re
import uuid

from aiohttp import web

from crossdock_backends.worker.api import bodies
from crossdock_backends.worker.errors import RequestError
from support.engine import Engine, is_test
from support.tool_caller import check_turns, send_answer

CONTEXT = 40_000
SUBTASK, SUBAGENTS_ANSWER, LAST_WORDS = "Name the harbour.", "It is Cork.", "All is edited."
_STEP = re.compile(r"step_(\d+)_")
_ASKS_FOR_SUMMARY = re.compile(r"(create|write).{0,40} summary", re.IGNORECASE)


def _tokens(body):
    return len(json.dumps([body["messages"], body.get("tools")])) // 4


def _refusal(message):
    return web.json_response({"error": {"message": message, "code": 400}}, status=400)


class ScriptedCoder(Engine):
    """A step is a tool's name, and its arguments or a function of the conversation's text."""

    def __init__(self, steps, events, dies_at=None):
        super().__init__()
        self.steps, self.events, self.dies_at = steps, events, dies_at

    async def list_models(self, request):
        models = [{"id": model, "max_model_len": CONTEXT} for model in self.models]
        return web.json_response({"object": "list", "data": models})

    async def tokenizer(self, request):
        body = await request.json()
        if is_test(request) or "messages" not in body:
            return await super().tokenizer(request)
        return web.json_response({"tokens": [0] * _tokens(body)})

    async def answer(self, request, body):
        if is_test(request):
            return await super().answer(request, body)
        # As SGLang does, it counts `max_tokens` against the context.
        if _tokens(body) + body.get("max_tokens", 1) > CONTEXT:
            return _refusal(f"This model's maximum context length is {CONTEXT} tokens.")
        try:
            assert request.path == "/v1/chat/completions", request.path
            bodies.parse({k: v for k, v in body.items() if k != "stream_interval"}, bodies.ChatBody)
            check_turns(body["messages"])
            step, message = self._next_message(body)
        except (AssertionError, RequestError) as error:
            self.events.append(f"refused: {error}")
            return _refusal(str(error))
        usage = {"prompt_tokens": _tokens(body), "completion_tokens": 9}
        usage["total_tokens"] = sum(usage.values())
        is_fatal = step is not None and step == self.dies_at and "killed" not in self.events
        return await send_answer(request, body, message, usage, self._die if is_fatal else None)

    async def _die(self, request):
        self.events.append("killed")
        self._stopping = asyncio.create_task(self.stop())
        request.transport.abort()
        await asyncio.Event().wait()

    def _next_message(self, body):
        messages = body["messages"]
        text = json.dumps(messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                thought = f"I think before {call['id']}."
                assert message.get("reasoning_content") == thought, "its reasoning is lost"
        done = max(map(int, _STEP.findall(text)), default=0)
        if not done and SUBTASK in text:
            self.events.append("subagent")
            return None, {"content": SUBAGENTS_ANSWER}
        if done and _ASKS_FOR_SUMMARY.search(messages[-1]["content"][-8000:]):
            self.events.append("compacted")
            # The agent may have cut the last steps to make the conversation fit.
            done = max(step for step in self.events if isinstance(step, int))
            return None, {"content": f"<summary>The work has reached step_{done}_.</summary>"}
        if done == len(self.steps):
            return None, {"content": LAST_WORDS}
        name, arguments = self.steps[done]
        offered = [tool["function"]["name"] for tool in body.get("tools", ())]
        assert name in offered, f"{name} is not one of {offered}"
        self.events.append(done + 1)
        arguments = arguments(text) if callable(arguments) else arguments
        call = {"id": f"step_{done + 1}_{uuid.uuid4().hex[:8]}", "type": "function"}
        call["function"] = {"name": name, "arguments": json.dumps(arguments)}
        thought = f"I think before {call['id']}."
        return done + 1, {"content": None, "reasoning": thought, "tool_calls": [call]}
