"""Where an answer may be resumed from, and the bookkeeping of an attempt that continues one."""

from collections.abc import Sequence

import msgspec

from crossdock_backends.routes import DETOKENIZE_PATH
from crossdock_backends.usage import Tokens
from crossdock_router.calls.partial import Partial
from crossdock_router.calls.upstream import CannotResume, Upstream

_MAX_IDS_TAKEN_BACK = 64


class _Detokenized(msgspec.Struct):
    prompt: str


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The longest start of the text that does not end in the beginning of a stop string.

    An engine looks for stop strings only in what it generates, so it would miss one at the seam.
    """
    end = len(text)
    while cut := max((_begun(text, end, stop) for stop in stops), default=0):
        end -= cut
    return text[:end]


def _begun(text: str, end: int, stop: str) -> int:
    """How much of the stop string the text has just before `end`, short of all of it."""
    at = text.find(stop[:1], max(0, end - len(stop) + 1), end)
    while at >= 0 and not stop.startswith(text[at:end]):
        at = text.find(stop[:1], at + 1, end)
    return end - at if at >= 0 and stop else 0


async def safe_seam(upstream: Upstream, ids: list[int], stops: Sequence[str]) -> tuple[int, str]:
    """How many of the ids to resume from, and their text.

    They may not end inside a character either: vLLM then takes the whole prompt for new text.
    """
    model = upstream.endpoint.names.get(upstream.request.model, upstream.request.model)
    for count in range(len(ids), max(0, len(ids) - _MAX_IDS_TAKEN_BACK), -1):
        answer = await upstream.ask(DETOKENIZE_PATH, {"model": model, "tokens": ids[:count]})
        text = msgspec.json.decode(answer, type=_Detokenized).prompt
        if not text.endswith("\N{REPLACEMENT CHARACTER}") and before_stop(text, stops) == text:
            return count, text
    if len(ids) > _MAX_IDS_TAKEN_BACK:
        raise CannotResume("The answer keeps ending in the start of a stop string.")
    return 0, ""


def new_partial(upstream: Upstream) -> Partial:
    return Partial(upstream.endpoint.weights.get(upstream.request.model))


def note_writer(upstream: Upstream, partial: Partial) -> None:
    """Records that this attempt has added to the answer."""
    endpoint = upstream.endpoint
    partial.resumes += bool(partial.pools)
    partial.url, partial.epoch = endpoint.url, endpoint.epoch
    if partial.resumes:  # the same model, but its fingerprint is now this pool's
        partial.weights = endpoint.weights.get(upstream.request.model)
    if endpoint.pool not in partial.pools:
        partial.pools.append(endpoint.pool)


def unbroken(reported: Tokens, kept: int) -> Tokens:
    """The whole answer's counts, from those of an attempt that had `kept` tokens in its prompt."""
    prompt = reported.prompt - kept
    return Tokens(
        prompt, reported.completion + kept, min(reported.cached, prompt), reported.reasoning
    )
