"""Anthropic's Messages API. Each request is served as a chat call."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from crossdock_backends.events import EventReader
from crossdock_backends.token_api import count_ids
from crossdock_router.calls.bodies import edit_body, read_body
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import Hints, read_hints
from crossdock_router.calls.prompt_size import text_and_media_tokens
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.tokenizing import ids_in, prompt_fields
from crossdock_router.edges.anthropic.answer import Answer
from crossdock_router.edges.anthropic.errors import as_anthropic, prompt_too_long
from crossdock_router.edges.anthropic.request import chat_body
from crossdock_router.edges.anthropic.shapes import Request, read_request
from crossdock_router.edges.anthropic.tools import omitted_tools
from crossdock_router.edges.anthropic.turns import required
from crossdock_router.edges.http.events import (
    TranslatedStream,
    named_events,
    omitted_tools_header,
    resumes_of,
)
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute
from crossdock_router.errors import (
    CONTEXT_EXCEEDED,
    RouterError,
    model_not_found,
    reading_an_answer,
)

_PATH = "/v1/messages"
_COUNT_SECONDS = 5.0
"""How long a count may wait in a full lane, before an estimate serves the caller better."""


class _MessageEvents(TranslatedStream):
    def __init__(self, http: HttpExchange, answer: Answer) -> None:
        super().__init__(http)
        self._answer, self._reader = answer, EventReader()

    def end(self, reply: Reply) -> None:
        if error := reply.error or self._failure:
            events = [as_anthropic(error, reply.request.id)]
        else:
            events = self._answer.events(final=reply.completion.tokens)
            events[-1] |= resumes_of(reply.completion)
        self._http.stream(named_events(events), last=True)

    def _send(self, events: bytes) -> None:
        try:
            self._answer.feed(self._reader.read_stream(events))
        finally:
            # Thinking that is not shown must not look like a dead connection.
            self._http.stream(named_events(self._answer.events() or [{"type": "ping"}]))


@dataclass(eq=False)
class MessageRoutes:
    """The handlers of `/v1/messages`."""

    _gateway: Gateway

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", _PATH, self._create)
        yield ApiRoute("POST", f"{_PATH}/count_tokens", self._count_tokens)

    async def _create(self, request: ApiRequest) -> None:
        http, caller = request.http, request.caller
        body = await request.body(decoded=True)
        self._gateway.check_limits(caller, request.id, "chat", body, http.headers, _PATH)
        asked = read_request(body)
        required(asked.max_tokens, "max_tokens")
        body, hints = chat_body(asked), _hints(http, asked)
        http.response_headers += omitted_tools_header(omitted_tools(asked))
        context = self._gateway.abilities(caller.tenant, asked.model).context
        message_id, stops = f"msg_{secrets.token_hex(12)}", asked.stop_sequences or []
        answer = Answer(message_id, asked.model, stops, asked.thinking_display, context)
        del asked  # a second copy of the prompt, for as long as the call waits
        stream = _MessageEvents(http, answer)
        serve = partial(self._gateway.serve, caller, request.id, "chat")
        reply = await serve(body, http.headers, stream, hints, _PATH)
        if _is_too_long(reply):
            tokens = await self._count(request, body, hints)
            if context is None or tokens < context:
                # The API demands `max_tokens`, and agents give a large one. Some engines refuse
                # a limit beyond their context, but without a limit they stop where that ends.
                unlimited = edit_body(body, {"max_tokens": None})
                reply = await serve(unlimited, http.headers, stream, hints, _PATH)
            if _is_too_long(reply):
                reply.error = prompt_too_long(tokens, context, str(reply.error))
        if not stream.is_whole(reply):
            stream.end(reply)
            return
        with reading_an_answer():
            answer.feed(EventReader().read_whole(reply.answer))
        http.respond_json(answer.message(reply.completion.tokens))

    async def _count_tokens(self, request: ApiRequest) -> None:
        asked = read_request(await request.body(decoded=True))
        body, models = chat_body(asked), self._gateway.models(request.caller.tenant)
        # With no model known, the fleet is down, and an estimate needs no engine.
        if models and asked.model not in models:
            raise model_not_found(asked.model)
        tokens = await self._count(request, body, _hints(request.http, asked))
        request.http.respond_json({"input_tokens": tokens})

    async def _count(self, request: ApiRequest, body: bytes, hints: Hints) -> int:
        """Counts a prompt with the engine's chat template, else its tokenizer, else by its size."""
        fields = read_body(body)
        prompt, more_tokens = fields.prompt_json("chat"), 0
        features = self._gateway.abilities(request.caller.tenant, fields.model or "").features
        if "tokenize" in features and not self._gateway.is_at_limit(request.caller.tenant):
            if "tokenize_chat" in features:
                asked = prompt_fields(body)
            else:
                text, more_tokens = text_and_media_tokens(prompt)
                asked = {"prompt": text + bytes(fields.tools).decode()}
            body = msgspec.json.encode({"model": fields.model, **asked})
            hints = msgspec.structs.replace(hints, run=None)  # a count needs no KV cache
            caller, headers = request.caller, request.http.headers
            with contextlib.suppress(RouterError, TimeoutError):
                async with asyncio.timeout(_COUNT_SECONDS):
                    reply = await self._gateway.serve(
                        caller, request.id, "tokenize", body, headers, None, hints
                    )
                if reply.error is None:
                    return more_tokens + count_ids(ids_in(reply.answer))
        return fields.prompt_tokens("chat", prompt)


def _hints(http: HttpExchange, asked: Request) -> Hints:
    return msgspec.structs.replace(read_hints(http.headers), skips_thinking=not asked.thinks)


def _is_too_long(reply: Reply) -> bool:
    is_refused = reply.error is not None and reply.error.code == CONTEXT_EXCEEDED
    return is_refused and reply.completion.first_token_seconds is None
