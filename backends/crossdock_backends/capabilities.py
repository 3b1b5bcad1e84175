"""Finds out what an engine supports by sending it small requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from crossdock_backends import probe
from crossdock_backends.answers import weight_versions
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DEFAULT_VERSION, Dialect
from crossdock_backends.failures import Disconnected, EngineError, EngineFailure, Unreachable
from crossdock_backends.routes import DERENDER_PATH, GENERATE_PATH, PATHS, RENDER_PATH
from crossdock_backends.token_api import Json, Rendered
from crossdock_backends.usage import Usage

_SECONDS = 30.0  # a probe may be queued behind a long prefill
_UNSUPPORTED = (400, 403, 404, 405, 422, 501)
_QUESTION = {"role": "user", "content": "Name a port."}
_TOOL = {
    "name": "wait",
    "description": "Waits.",
    "parameters": {"type": "object", "properties": {}},
}
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")


class Capabilities(msgspec.Struct, frozen=True, kw_only=True):
    """The features that probes found. The defaults apply until an engine is probed."""

    route: str | None = None
    """The route that answered the probes."""
    version: str = DEFAULT_VERSION
    fingerprint: str = ""
    priority: bool = True
    stream_options: bool = True
    answers_any_name: bool = True
    """Whether it accepts unknown model names. Only its model list then shows what it runs."""
    calls_tools: bool = True
    parses_reasoning: bool = False
    continues_text: bool = False
    """Whether it honours `continue_final_message`."""
    token_api: bool = False
    no_token_api: str = ""
    """Why the token API is unavailable, if the engine's dialect could have it."""
    stateful_default: str | None = None
    """A sampling parameter that the server sets, and with which no answer can be resumed."""


@dataclass
class Prober:
    """Sends the probes that show what one endpoint can do with one model.

    It raises any failure that is no evidence about support.
    """

    origin: Origin
    dialect: Dialect
    model: str
    reread_models: Callable[[], Awaitable[None]]

    async def capabilities(
        self, features: frozenset[str], priority: int | None, checks_names: bool
    ) -> Capabilities:
        for route in ("chat", "completions", "embeddings", "rerank"):
            if route in features and (answer := await _if_supported(self._ask(route))):
                break
        else:
            return Capabilities()
        found: Json = {"route": route}
        if checks_names:
            found["answers_any_name"] = await self._takes(route, {"model": "crossdock-no-model"})
        if priority is not None:
            found["priority"] = await self._takes(route, {"priority": priority})
        if route in ("chat", "completions"):
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            found["stream_options"] = await self._takes(route, streamed)
            found |= await self.identity(route) if "resume" in features else {}
        if route == "chat" and "tools" in features and self.dialect.tool_flags:
            tools = {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": "auto"}
            # A passing fault must not cost the endpoint its tools, so it has to refuse them twice.
            found["calls_tools"] = await self._takes(route, tools) or await self._takes(
                route, tools
            )
        if route == "chat" and "resume" in features:
            found |= await self._ways_to_resume(answer)
        return Capabilities(**found)

    async def identity(self, route: str) -> Json:
        """The `version` and `fingerprint` of the weights that answer now."""
        await self.reread_models()
        asked = {"return_weight_versions": True} if self.dialect.resumes_by_ids else {}
        answer = await _if_supported(self._ask(route, **asked)) or await self._ask(route)
        versions = weight_versions(msgspec.json.encode(answer["choices"][0]))
        return {
            "version": versions[-1] if versions else DEFAULT_VERSION,
            "fingerprint": str(answer.get("system_fingerprint") or ""),
        }

    async def _ask(self, route: str, **fields: object) -> Json:
        answer = await probe.send_test(self.origin, self.model, route, fields, _SECONDS)
        return msgspec.json.decode(answer, type=Json)

    async def _post(self, path: str, body: object) -> bytes:
        return await probe.post(self.origin, path, body, _SECONDS)

    async def _takes(self, route: str, fields: Json) -> bool:
        """Whether the engine accepts these fields, given that it just answered without them."""
        body = {"model": self.model, **probe.SMALLEST_REQUESTS[route], **fields}
        try:
            await self._post(PATHS[route], body)
        except EngineError as error:
            if error.status == 429:
                raise
            await self._ask(route)  # This raises if the engine now fails every request.
            return False
        return True

    async def _ways_to_resume(self, plain: Json) -> Json:
        usage = plain.get("usage") or {}
        # vLLM counts reasoning tokens, even none, exactly when it has a reasoning parser.
        counts_reasoning = self.dialect.resumes_by_ids and usage.get("completion_tokens_details")
        found: Json = {"parses_reasoning": bool(counts_reasoning)}
        begun = [
            *probe.SMALLEST_REQUESTS["chat"]["messages"],
            {"role": "assistant", "content": "I"},
        ]
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        if continued := await _if_supported(self._ask("chat", messages=begun, **flags)):
            # An engine that ignores the flags closes the turn and opens another: more tokens.
            found["continues_text"] = _prompt_tokens(continued) - _prompt_tokens(plain) in (1, 2)
        return found | await self._token_api() if self.dialect.resumes_by_ids else found

    async def _token_api(self) -> Json:
        """Whether the token API matches the chat route. Older vLLM keeps the stop string."""
        asked: Json = {"messages": [_QUESTION], "max_tokens": 6, "temperature": 0}
        body = {"model": self.model, **asked}
        try:
            if parameter := Rendered(await self._post(RENDER_PATH, body)).stateful_parameter:
                return {"stateful_default": parameter}
            message = (await self._ask("chat", **asked))["choices"][0]["message"]
            text = next(filter(None, map(message.get, _TEXT_FIELDS)), "").strip()
            asked["stop"] = body["stop"] = [text[-2:] or "."]
            rendered = Rendered(await self._post(RENDER_PATH, body))
            done = msgspec.json.decode(
                await self._post(GENERATE_PATH, rendered.generate_body((), None))
            )
            parse = rendered.derender_body(body, done["choices"][0], done["usage"])
            through_api = msgspec.json.decode(await self._post(DERENDER_PATH, parse))
            is_same = _essentials(through_api) == _essentials(await self._ask("chat", **asked))
        except EngineError as error:
            if error.status not in _UNSUPPORTED:
                raise
            return {"no_token_api": "start vLLM with --enable-scale-out"}
        except (Disconnected, Unreachable):
            raise
        except (EngineFailure, ValueError, LookupError, TypeError, AttributeError):
            is_same = False
        if not is_same:
            return {"no_token_api": "its token API answers otherwise than its chat route"}
        return {"token_api": True}


async def _if_supported(request: Awaitable[Json]) -> Json | None:
    try:
        return await request
    except EngineError as error:
        if error.status not in _UNSUPPORTED:
            raise
        return None


def _prompt_tokens(answer: Json) -> int:
    tokens = msgspec.convert(answer.get("usage") or {}, Usage, strict=False).tokens()
    return tokens.prompt if tokens else 0


def _essentials(answer: Json) -> object:
    choice = answer["choices"][0]
    texts = [choice["message"].get(name) or "" for name in _TEXT_FIELDS]
    return texts, choice["finish_reason"], answer["usage"]["completion_tokens"]
