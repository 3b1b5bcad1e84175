"""The fields that ask an engine to stream an answer, and to go on from a partial one."""

import msgspec

from crossdock_backends.dialects import MERGED_TOKENS, Dialect
from crossdock_router.calls.resuming.terms import Terms
from crossdock_router.calls.resuming.transcript import Transcript


def recording_fields(
    terms: Terms | None, dialect: Dialect, transcript: Transcript
) -> dict[str, object]:
    """`terms` are None if the answer cannot be resumed from this engine."""
    fields: dict[str, object] = {}
    if terms and terms.ids_will_do and dialect.resumes_by_ids:
        fields["return_token_ids"] = True
        if terms.stops:  # or its text would lag behind its ids, by what it holds back
            fields["include_stop_str_in_output"] = True
    # A chunk of several tokens may end in the hidden start of a tool call, and only ids count it.
    countable = not transcript.terms or (bool(fields) and not transcript.terms.has_tools)
    if (
        transcript.assembled
        and transcript.route != "responses"
        and dialect.merges_chunks
        and countable
    ):
        fields["stream_interval"] = MERGED_TOKENS
    return fields


def continuation(transcript: Transcript, engine: str, dialect: Dialect) -> dict[str, object] | None:
    """The edits for this engine, or None if it cannot go on. Notes what it will write again."""
    partial, terms, is_chat = transcript.partial, transcript.terms, transcript.route == "chat"
    edits: dict[str, object] = {}
    if terms is None or not transcript.can_go_on():
        return None
    if partial.ids and partial.ids_from == engine:
        ids = msgspec.Raw(b"[%b]" % partial.ids)
        edits = {"kv_transfer_params": {"prompt_token_ids": ids}} if is_chat else {"prompt": ids}
    elif not transcript.can_go_on_by_text():
        return None
    elif is_chat:
        text = partial.text("content")
        sent = text.rstrip() if dialect.trims_answers else text
        partial.repeated, partial.ids = text[len(sent) :], b""
        if sent:
            messages = msgspec.json.decode(terms.prompt, type=list[msgspec.Raw])
            edits["messages"] = [*messages, {"role": "assistant", "content": sent}]
            edits |= {"continue_final_message": True, "add_generation_prompt": False}
    else:
        partial.repeated, partial.ids = "", b""
        edits["prompt"] = msgspec.json.decode(terms.prompt) + partial.text("text")
    if terms.limit is not None:
        edits |= dict.fromkeys(terms.limit_fields, terms.limit - partial.tokens)
    if terms.min_tokens:
        edits["min_tokens"] = max(0, terms.min_tokens - partial.tokens)
    return edits
