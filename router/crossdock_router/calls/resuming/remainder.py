"""The part of a parsed answer that a stream's caller has not had yet."""

import msgspec

from crossdock_router.calls.partial import REASONING_FIELDS, Json, Partial, merge
from crossdock_router.calls.request import Request
from crossdock_router.calls.resuming.eligibility import stops_of
from crossdock_router.calls.upstream import CannotResume

_TEXT_FIELDS = (*REASONING_FIELDS, "content", "refusal")


def settled_chunk(request: Request, partial: Partial, before: Json, message: Json) -> Json | None:
    """Text that two parses of an unfinished answer share. It is noted as sent."""
    held = max(map(len, stops_of(request) or ()), default=0)
    delta, had = {}, partial.said
    # The start of a tool call reads as text until the call is whole.
    for name in REASONING_FIELDS if request.fields.has_tools else _TEXT_FIELDS:
        text, sent = message.get(name) or "", had.get(name) or ""
        shared = _shared_start(before.get(name) or "", text)
        is_over = name in REASONING_FIELDS and before.get("content") and shared == text
        settled = text if is_over else shared[: max(0, len(shared) - held)].rstrip()
        if not text.startswith(sent):
            return None
        if len(settled) > len(sent):
            delta[name] = settled[len(sent) :]
        if text and not is_over:
            break  # the fields come in this order, and this one may still grow
    if not delta:
        return None
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
    merge(partial.choice, choice)
    return partial.chunk([choice])


def closing_chunks(request: Request, partial: Partial, answer: Json, ids: list[int]) -> list[Json]:
    """The rest of the stream. Raises unless the answer begins with all that the caller has had."""
    parsed, had = answer["choices"][0], partial.said
    message = parsed["message"]
    delta: Json = {name: _rest(message.get(name), had.get(name)) for name in _TEXT_FIELDS}
    delta["tool_calls"] = _rest_of_calls(
        message.get("tool_calls") or [], had.get("tool_calls") or []
    )
    choice = {"index": 0, "delta": {name: value for name, value in delta.items() if value}}
    choice |= {"logprobs": None, "finish_reason": None}
    if parsed.get("logprobs") or parsed.get("token_ids"):
        count = len(partial.sent_ids)
        if ids[:count] != partial.sent_ids:  # some were taken back, and others came in their place
            raise _mismatch()
        if parsed.get("logprobs"):
            choice["logprobs"] = {"content": parsed["logprobs"]["content"][count:]}
        if parsed.get("token_ids"):
            choice["token_ids"] = parsed["token_ids"][count:]
    ending = {name: parsed.get(name) for name in ("finish_reason", "stop_reason")}
    last = {"index": 0, "delta": {}, "logprobs": None} | ending
    chunks = [
        partial.chunk([choice]),
        partial.chunk([last], crossdock={"resumes": partial.resumes}),
    ]
    return [*chunks, partial.chunk([], usage=answer["usage"])] if request.wants_usage else chunks


def _shared_start(earlier: str, later: str) -> str:
    while not later.startswith(earlier):  # they differ near the end, if at all
        earlier = earlier[: -1 - len(earlier) // 64]
    return earlier


def _rest(whole: str | None, had: str | None) -> str:
    whole, had = whole or "", had or ""
    # A parser may stream the line break before a marker, and strip it from a whole answer.
    if not (whole.startswith(had) or had.rstrip("\n") == whole):
        raise _mismatch()
    return whole[len(had) :]


def _rest_of_calls(calls: list[Json], had: list[Json]) -> list[Json]:
    if len(had) > len(calls):
        raise _mismatch()
    pieces = []
    for index, (call, begun) in enumerate(zip(calls, had, strict=False)):
        whole, sent = call["function"], begun.get("function") or {}
        if whole["name"] != sent.get("name"):
            raise _mismatch()
        if not _is_same_json(whole["arguments"], sent.get("arguments") or ""):
            rest = _rest(whole["arguments"], sent.get("arguments"))
            pieces.append({"index": index, "function": {"arguments": rest}})
    return pieces + [call | {"index": n} for n, call in enumerate(calls) if n >= len(had)]


def _is_same_json(first: str, second: str) -> bool:
    """A parser may stream arguments as the model wrote them, and format them in a whole answer."""
    try:
        return bool(msgspec.json.decode(first) == msgspec.json.decode(second))
    except (ValueError, RecursionError):
        return False


def _mismatch() -> CannotResume:
    return CannotResume("The answer was cut, and its rest does not join up with what was sent.")
