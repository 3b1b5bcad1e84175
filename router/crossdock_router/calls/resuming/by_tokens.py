"""Runs a chat request through the token API, so that the engine parses the whole answer once."""

import asyncio
import contextlib
import time
from typing import Any

import msgspec

from crossdock_backends.answers import judge_answer
from crossdock_backends.dialects import MERGED_TOKENS
from crossdock_backends.failures import EngineFailure
from crossdock_backends.routes import DERENDER_PATH, GENERATE_PATH, RENDER_PATH
from crossdock_backends.streams import StreamJudge
from crossdock_backends.token_api import Rendered
from crossdock_backends.usage import Tokens
from crossdock_router.calls.bodies import edited_fields
from crossdock_router.calls.partial import Json, Partial, digest, event
from crossdock_router.calls.resuming import remainder
from crossdock_router.calls.resuming.eligibility import stops_of
from crossdock_router.calls.resuming.seams import new_partial, note_writer, safe_seam, unbroken
from crossdock_router.calls.upstream import CannotResume, Upstream

_PREVIEW_SECONDS = 0.2
_PREVIEW_IDLE_TIMES = 4
"""Parsing takes longer as the answer grows, and gets at most a fifth of the engine's API server."""


class _Choice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: dict[str, list[Json] | None] | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


async def run_as_tokens(upstream: Upstream) -> bytes:
    request, history = upstream.request, upstream.history
    upstream.is_modified = True
    chat = edited_fields(request.body, upstream.edits() | {"stream": None, "stream_options": None})
    rendered = Rendered(await upstream.ask(RENDER_PATH, chat))
    if parameter := rendered.stateful_parameter:
        raise CannotResume(f"The engine samples this request with {parameter}.")
    partial = history.partial = await _partial_to_continue(upstream, rendered)
    generation = _Generation(upstream, rendered, chat, partial)
    answer = await generation.run()
    if upstream.sink is None:
        return upstream.renamed(answer)
    try:
        chunks = remainder.closing_chunks(
            request, partial, msgspec.json.decode(answer), generation.ids()
        )
    except CannotResume:
        history.partial = None  # another attempt would be parsed the same way
        raise
    upstream.sink.send(b"".join(map(event, chunks)))
    return b""


async def _partial_to_continue(upstream: Upstream, rendered: Rendered) -> Partial:
    partial = upstream.history.partial
    if partial is not None and (
        partial.prompt_digest != digest(rendered.prompt_ids)
        or partial.tokens >= rendered.max_tokens
    ):
        if upstream.history.has_sent:
            raise CannotResume("The endpoint has another tokenizer, chat template or context.")
        partial = None
    if partial is None:
        partial = new_partial(upstream)
        partial.note_prompt(rendered.prompt_ids)
    elif stops := stops_of(upstream.request):
        partial.keep_ids((await safe_seam(upstream, partial.output_ids, stops))[0])
    return partial


class _Generation:
    """Generates the rest of an answer's ids, and has all of them parsed."""

    def __init__(
        self, upstream: Upstream, rendered: Rendered, chat: Json, partial: Partial
    ) -> None:
        self._upstream, self._rendered = upstream, rendered
        self._chat, self._partial = chat, partial
        self._kept = upstream.attempt.kept = partial.tokens
        self._has_written = False
        # The last ids stay out of the partial answer, which must never hold an end token.
        self._last: _Choice | None = None

    async def run(self) -> bytes:
        upstream, partial, rendered = self._upstream, self._partial, self._rendered
        body = msgspec.json.encode(rendered.generate_body(partial.output_ids, MERGED_TOKENS))
        judge = StreamJudge(False, on_chunk=self._add)
        previews = asyncio.create_task(self._send_previews()) if upstream.sink else None
        try:
            await upstream.stream(GENERATE_PATH, body, judge, None)
        finally:
            if previews:
                previews.cancel()
            if self._has_written:
                upstream.attempt.tokens = Tokens(rendered.prompt_tokens, partial.tokens)
        assert self._last is not None
        self._check_weights()
        usage = unbroken(judge.usage, self._kept).as_usage() if judge.usage else {}
        answer, tokens = judge_answer(await self._derender(self._chat, self._last, usage), "chat")
        upstream.attempt.tokens = tokens
        return answer

    def ids(self, last: _Choice | None = None) -> list[int]:
        last = last or self._last
        return [*self._partial.output_ids, *((last and last.token_ids) or ())]

    def _add(self, event: bytes) -> None:
        try:
            choices = _decode_chunk(event.partition(b"data:")[2]).choices
        except (ValueError, RecursionError) as error:
            raise CannotResume(f"The token API's chunk is malformed: {error}") from None
        for choice in choices or ():
            if not self._has_written:
                self._has_written = True
                note_writer(self._upstream, self._partial)
            if choice.finish_reason:
                self._last = choice
            elif choice.token_ids:
                self._partial.output_ids += choice.token_ids
                self._partial.tokens += len(choice.token_ids)
                self._partial.scores += _scores(choice)

    def _check_weights(self) -> None:
        """The engine's weights may have been replaced between two attempts, or two probes."""
        weights, versions = self._partial.weights, set(self._upstream.versions)
        if weights and weights.revision is None and not versions <= {weights.version}:
            self._upstream.endpoint.capabilities.doubt_weights()
            if self._kept:
                self._upstream.history.partial = None
                raise CannotResume("The engine's weights changed while the answer was cut.")

    async def _derender(self, chat: Json, last: _Choice, usage: Json) -> bytes:
        ids = self.ids(last)
        choice = {"index": 0, "token_ids": ids, "finish_reason": last.finish_reason}
        choice["stop_reason"] = last.stop_reason
        if scores := [*self._partial.scores, *_scores(last)]:
            # A stream's caller has had the first ones, and these only hold their places.
            had = ids[: len(ids) - len(scores)]
            blanks = [{"token_id": id_, "logprob": 0.0, "top_logprobs": []} for id_ in had]
            choice["logprobs"] = {"content": blanks + scores}
        body = self._rendered.derender_body(chat, choice, usage or None)
        return await self._upstream.ask(DERENDER_PATH, body)

    async def _send_previews(self) -> None:
        """Keeps a stream flowing: what two parses of the growing answer agree on can be sent."""
        request, partial, sink = self._upstream.request, self._partial, self._upstream.sink
        assert sink is not None
        before: Json = {}
        parsed_tokens, pause = 0, 0.0
        with contextlib.suppress(EngineFailure, ValueError, LookupError):
            while True:
                await asyncio.sleep(pause)
                started, pause = time.monotonic(), _PREVIEW_SECONDS
                if partial.tokens < parsed_tokens + MERGED_TOKENS:
                    continue
                parsed_tokens = partial.tokens
                answer = await self._derender(self._chat, _Choice(finish_reason="length"), {})
                message = msgspec.json.decode(answer)["choices"][0]["message"]
                if chunk := remainder.settled_chunk(request, partial, before, message):
                    sink.send(event(chunk))
                else:
                    sink.keep_alive()
                before = message
                pause = max(pause, (time.monotonic() - started) * _PREVIEW_IDLE_TIMES)


def _scores(choice: _Choice) -> list[Json]:
    return (choice.logprobs or {}).get("content") or []
