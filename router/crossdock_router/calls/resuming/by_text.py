"""Streams an answer that passes through no parser, and continues it on the engine's own route.

An engine that reports token ids continues from those, which is exact. Any other continues from the
text, which it splits into tokens anew.
"""

import msgspec

from crossdock_backends.dialects import MERGED_TOKENS
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge
from crossdock_backends.token_api import compact_ids, count_ids, joined_ids
from crossdock_backends.usage import Tokens
from crossdock_router.calls.partial import Json, Partial, digest
from crossdock_router.calls.resuming.eligibility import has_media, stops_of
from crossdock_router.calls.resuming.seams import before_stop, new_partial, safe_seam, unbroken
from crossdock_router.calls.resuming.splice import Seam, Splice
from crossdock_router.calls.tokenizing import ids_in, prompt_fields, text_fields
from crossdock_router.calls.upstream import CannotResume, Upstream


class _Turn(msgspec.Struct):
    role: str = ""


async def run_as_text(upstream: Upstream) -> bytes:
    request, history = upstream.request, upstream.history
    if history.partial is None:
        partial, seam = new_partial(upstream), Seam({}, "", 0, _gives_ids(upstream))
    else:
        partial = history.partial
        seam = await _seam_of_ids(upstream, partial) or await _seam_of_text(upstream, partial)
    history.partial, upstream.attempt.kept = partial, seam.tokens
    fields: Json = {"stream": True, "stream_options": {"include_usage": True}} | seam.fields
    if seam.has_ids:
        fields["return_token_ids"] = True
        if not request.stream:
            fields["stream_interval"] = MERGED_TOKENS
    splice = Splice(upstream, partial, seam)
    judge = splice.judge = StreamJudge(False, on_chunk=splice.add)
    limit = request.max_tokens
    try:
        if limit is not None and seam.tokens >= limit > 0:
            splice.end_at_limit()  # only the finish reason was lost
        else:
            body = upstream.body(fields | _lowered_limits(upstream, seam.tokens))
            if whole := await upstream.stream(PATHS[request.route], body, judge, None):
                upstream.attempt.tokens = upstream.attempt.tokens or Tokens(request.prompt_tokens)
                return upstream.renamed(whole)
    finally:
        if splice.has_written:
            counted = Tokens(partial.prompt_tokens or request.prompt_tokens, partial.tokens)
            upstream.attempt.tokens = unbroken(judge.usage, seam.tokens) if judge.usage else counted
            if not (judge.usage or partial.prompt_tokens):
                upstream.note_estimate(includes_prompt=True)
    assert upstream.attempt.tokens is not None
    return splice.finish(upstream.attempt.tokens)


def _gives_ids(upstream: Upstream) -> bool:
    return upstream.endpoint.dialect.resumes_by_ids and not has_media(upstream.request)


def _lowered_limits(upstream: Upstream, kept: int) -> Json:
    body, limit = upstream.request.fields, upstream.request.max_tokens
    fields: Json = {}
    for name in ("max_completion_tokens", "max_tokens") if kept and limit is not None else ():
        if getattr(body, name) is not None:
            fields[name] = (limit or 0) - kept
    if kept and isinstance(body.min_tokens, int):
        fields["min_tokens"] = max(0, body.min_tokens - kept)
    return fields


async def _seam_of_ids(upstream: Upstream, partial: Partial) -> Seam | None:
    """None if the ids would not mean the same here."""
    request = upstream.request
    if not (partial.has_ids and _gives_ids(upstream)):
        return None
    if bytes(request.fields.prompt).startswith(b"["):
        prompt_ids = compact_ids(msgspec.json.format(request.fields.prompt, indent=-1)[1:-1])
    else:
        prompt_ids = await _tokenize(upstream, prompt_fields(request.body, upstream.edits()))
    if digest(prompt_ids) != partial.prompt_digest:
        return None
    count, raw = await safe_seam(upstream, partial.output_ids, stops_of(request) or ())
    # A tokenizer may drop the space before a first word.
    had = partial.said["content" if request.route == "chat" else "text"]
    text = next((t for t in (raw, f" {raw}") if t.startswith(had) or had.startswith(t)), None)
    if text is None:
        return None
    ids = joined_ids(prompt_ids, partial.output_ids[:count])
    given = {"kv_transfer_params": {"prompt_token_ids": ids}}
    return Seam(
        given if request.route == "chat" else {"prompt": ids}, text, count, True, bytes(ids)
    )


async def _seam_of_text(upstream: Upstream, partial: Partial) -> Seam:
    request, dialect = upstream.request, upstream.endpoint.dialect
    if request.fields.return_token_ids or bytes(request.fields.prompt).startswith(b"["):
        raise CannotResume("The endpoint cannot continue from the answer's token ids.")
    had = partial.said["content" if request.route == "chat" else "text"]
    text = before_stop(had, stops_of(request) or ())
    if request.route == "completions":
        fields: Json = {"prompt": msgspec.json.decode(request.fields.prompt) + text}
    elif msgspec.json.decode(request.fields.messages, type=list[_Turn])[-1].role == "assistant":
        raise CannotResume("Engines disagree on whether a last turn of the assistant's is over.")
    else:
        while dialect.trims_answers and text != text.rstrip():
            text = before_stop(text.rstrip(), stops_of(request) or ())
        turns = msgspec.json.decode(request.fields.messages, type=list[msgspec.Raw])
        fields = {"messages": [*turns, {"role": "assistant", "content": text}]}
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if not text:
        return Seam({}, "", 0, False)
    if "tokenize" in upstream.endpoint.features:
        # A chunk may hold several tokens, so only the engine's own count keeps `max_tokens`.
        ids = await _tokenize(upstream, text_fields(upstream.endpoint, request.model, text))
        return Seam(fields, text, count_ids(ids), False)
    if request.max_tokens is not None:
        raise CannotResume("The endpoint cannot count the answer's tokens.")
    return Seam(fields, text, partial.tokens, False)


async def _tokenize(upstream: Upstream, body: Json) -> bytes:
    return ids_in(await upstream.ask(PATHS["tokenize"], body))
