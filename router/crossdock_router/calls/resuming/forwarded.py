"""A stream's first attempt. Its bytes are forwarded and kept, and parsed only if it is cut."""

import asyncio
import re
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from crossdock_backends.failures import EngineFailure
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge, output_strings
from crossdock_backends.token_api import compact_ids, count_ids
from crossdock_backends.usage import Tokens
from crossdock_router.calls.partial import Partial
from crossdock_router.calls.prompt_size import BYTES_PER_TOKEN, decode_strings
from crossdock_router.calls.resuming.eligibility import is_resumable, ways_for
from crossdock_router.calls.resuming.seams import new_partial, note_writer
from crossdock_router.calls.upstream import Upstream
from crossdock_router.fleet.slots import Preempted
from crossdock_router.store import clock

_BLOCK_CHUNKS = 64
_IDS = re.compile(rb'"token_ids": ?\[([0-9][0-9, ]*)\]')


class _KeptChunks(msgspec.Struct, gc=False):
    """Chunks repeat each other, so compressed they take a tenth of the memory or less."""

    _blocks: list[bytes] = []
    _recent: list[bytes] = []

    def add(self, event: bytes) -> None:
        recent = self._recent
        recent.append(event)
        if len(recent) == _BLOCK_CHUNKS:
            self._blocks.append(zlib.compress(b"".join(recent), 1, wbits=10))
            recent.clear()

    def blocks(self) -> Iterator[bytes]:
        yield from map(zlib.decompress, self._blocks)
        yield b"".join(self._recent)

    def count_ids(self) -> int:
        return sum(count_ids(ids) for block in self.blocks() for ids in _IDS.findall(block))


async def forward_stream(upstream: Upstream) -> bytes:
    request, endpoint, sink = upstream.request, upstream.endpoint, upstream.sink
    assert sink is not None
    optional: dict[str, Any] = {}
    if not (wants_usage := request.wants_usage) and endpoint.reports_stream_usage:
        optional["stream_options"] = (request.fields.stream_options or {}) | {"include_usage": True}
    partial, kept = None, _KeptChunks()
    if "resume" in endpoint.features and is_resumable(request):
        partial = new_partial(upstream)
        upstream.reservation.stream_resumes_with = lambda: ways_for(request)
        if endpoint.dialect.resumes_by_ids and not request.fields.return_token_ids:
            optional["return_token_ids"] = True
    judge = StreamJudge(
        wants_usage,
        per_prompt=request.fields.per_prompt,
        model=upstream.callers_model,
        hides_ids="return_token_ids" in optional,
        on_chunk=kept.add,
    )
    try:
        await upstream.stream(PATHS[request.route], upstream.body(optional), judge, sink.send)
    except (EngineFailure, Preempted):
        if partial and upstream.history.has_sent:
            upstream.history.partial = await _read_back(upstream, partial, kept, judge)
        raise
    finally:
        if judge.has_output:
            upstream.attempt.tokens = judge.usage or _estimate(upstream, judge, kept)
    # Counts by token ids are exact. An estimate must not pass for the engine's word.
    tokens = upstream.attempt.tokens if judge.prompt_ids and request.sequences == 1 else judge.usage
    if tokens and (closing := judge.closing_usage(tokens)):
        sink.send(closing)
    return b""


def _estimate(upstream: Upstream, judge: StreamJudge, kept: _KeptChunks) -> Tokens:
    """Hanging up early must not make tokens free, so what went unreported is counted here."""
    request, output, text = upstream.request, kept.count_ids(), ""
    prompt_ids = judge.prompt_ids if request.sequences == 1 else None
    prompt = request.prompt_tokens if prompt_ids is None else count_ids(bytes(prompt_ids))
    if not output:
        output = judge.chunks
        text = "".join(decode_strings(output_strings(b"".join(kept.blocks()))))
    if request.fields.include_reasoning is False:  # the engine sends nothing while it reasons
        output = max(output, upstream.slot.estimated_output(clock.now()))
    if text or prompt_ids is None:
        upstream.note_estimate(prompt_ids is None, text, output)
    # A chunk is one token, unless the engine is busy or was started to merge them.
    by_size = len(text.encode()) // BYTES_PER_TOKEN
    return Tokens(prompt, by_size if by_size > 2 * output else output)


async def _read_back(
    upstream: Upstream, partial: Partial, kept: _KeptChunks, judge: StreamJudge
) -> Partial | None:
    """What the caller has had, or None if that is too odd to be continued."""
    try:
        for block in kept.blocks():
            for line in block.split(b"\n\n")[:-1]:
                partial.add(msgspec.json.decode(line.partition(b"data:")[2]))
            await asyncio.sleep(0)  # a long answer takes milliseconds, and chat must not wait
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    if judge.prompt_ids is not None:
        partial.note_prompt(compact_ids(judge.prompt_ids))
    partial.sent_ids = list(partial.output_ids)
    note_writer(upstream, partial)
    if model := upstream.callers_model:
        partial.head["model"] = model
    return partial
