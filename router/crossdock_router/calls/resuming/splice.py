"""Joins the chunks of one attempt to the plain text that earlier attempts wrote."""

from typing import NamedTuple

import msgspec

from crossdock_backends.streams import CHUNK_IDENTITY, StreamJudge
from crossdock_backends.token_api import compact_ids
from crossdock_backends.usage import Tokens
from crossdock_router.calls.partial import REASONING_FIELDS, Json, Partial, event
from crossdock_router.calls.resuming.seams import note_writer
from crossdock_router.calls.upstream import CannotResume, Upstream


class Seam(NamedTuple):
    """The point that an attempt continues from."""

    fields: Json
    """The edits that give it to the engine."""
    text: str
    tokens: int
    has_ids: bool
    given_ids: bytes = b""
    """The JSON list that the engine must report as its prompt."""


class Splice:
    """Adds each chunk to the partial answer, and sends a stream's caller what is new."""

    judge: StreamJudge

    def __init__(self, upstream: Upstream, partial: Partial, seam: Seam) -> None:
        request = upstream.request
        self._upstream, self._partial, self._seam = upstream, partial, seam
        self._field = "content" if request.route == "chat" else "text"
        self._shows_tokens = bool(request.fields.wants_logprobs or request.fields.return_token_ids)
        self._is_resumed = bool(partial.choice)
        self._usage: Json | None = None
        self._offset: int | None = None
        self.has_written = False
        had = partial.said.get(self._field) or ""
        # An engine holds back what may begin a stop string, so the ids may be ahead of the text.
        self._owed, self._repeated = seam.text[len(had) :], had[len(seam.text) :]
        takes_back = seam.tokens < partial.tokens if seam.has_ids else bool(self._repeated)
        if takes_back and self._shows_tokens and (upstream.sink or not seam.has_ids):
            raise CannotResume("Tokens that were reported cannot be taken back.")

    def add(self, data: bytes) -> None:
        try:
            chunk = msgspec.json.decode(data.partition(b"data:")[2])
            self._usage = chunk.pop("usage", None) or self._usage
            for choice in chunk.get("choices") or ():
                self._add_choice(chunk, choice)
            if not chunk.get("choices"):
                self._partial.add(chunk)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise self._give_up(f"The engine's chunk has an odd shape: {error!r}") from None

    def end_at_limit(self) -> None:
        empty: Json = {"delta": {}} if self._field == "content" else {"text": ""}
        self._start_writing()
        self.add(event(self._partial.chunk([{"index": 0, **empty, "finish_reason": "length"}])))

    def finish(self, tokens: Tokens) -> bytes:
        """Ends the stream, or returns what a plain call would have given."""
        partial, request, sink = self._partial, self._upstream.request, self._upstream.sink
        usage = tokens.as_usage(self._usage)
        if sink is not None:
            if request.wants_usage:
                sink.send(event(partial.chunk([], usage=usage)))
            return b""
        choice: Json = {"index": 0, "logprobs": None} | partial.choice
        answer = dict(partial.head)
        if request.route == "chat":
            message = {"role": "assistant", "content": ""} | (choice.pop("delta", None) or {})
            choice["message"], answer["object"] = message, "chat.completion"
        if request.fields.return_token_ids and self.judge.prompt_ids is not None:
            given = msgspec.json.decode(b"[%b]" % bytes(self.judge.prompt_ids))
            holder = answer if request.route == "chat" else choice
            holder["prompt_token_ids"] = given[: tokens.prompt]
            choice["token_ids"] = partial.output_ids
        if model := self._upstream.callers_model:
            answer["model"] = model
        return msgspec.json.encode(answer | {"choices": [choice], "usage": usage})

    def _add_choice(self, chunk: Json, choice: Json) -> None:
        partial, sink = self._partial, self._upstream.sink
        said = choice if self._field == "text" else choice.setdefault("delta", {})
        if any(map(said.get, (*REASONING_FIELDS, "tool_calls"))):
            self._upstream.endpoint.saw_reasoning()
            raise self._give_up("The engine has a parser, which cannot start inside an answer.")
        text, is_last = said.get(self._field) or "", choice.get("finish_reason")
        if not (text or is_last or choice.get("token_ids") or choice.get("logprobs")):
            return
        if not isinstance(text, str):
            raise TypeError("its content is not text")
        if not self.has_written:
            self._check_continues(text)
            self._start_writing()
        if self._is_resumed:
            said.pop("role", None)
            said[self._field] = self._new_text(text, bool(is_last))
            self._shift_offsets(choice.get("logprobs") or {})
            chunk |= {name: partial.head[name] for name in CHUNK_IDENTITY if name in partial.head}
        partial.add(chunk)
        if sink is not None:
            if self._shows_tokens:
                partial.sent_ids += choice.get("token_ids") or ()
            if not self._upstream.request.fields.return_token_ids:
                choice.pop("token_ids", None)
            chunk.pop("prompt_token_ids", None)
            sink.send(
                event(chunk | {"crossdock": {"resumes": partial.resumes}} if is_last else chunk)
            )

    def _check_continues(self, text: str) -> None:
        """An engine that lacks the ids of its dialect is not what the policy takes it for."""
        had = self._seam.text
        is_unknown = self._upstream.endpoint.dialect.resumes_by_ids and not self._seam.has_ids
        if is_unknown and had and text.strip() and (had.startswith(text) or text.startswith(had)):
            raise self._give_up("The engine began the answer again.")

    def _start_writing(self) -> None:
        partial, seam, prompt_ids = self._partial, self._seam, self.judge.prompt_ids
        reported = b"" if prompt_ids is None else compact_ids(prompt_ids)
        if seam.given_ids and self.judge.progress and reported != seam.given_ids[1:-1]:
            partial.prompt_digest = ""  # the next attempt goes by the text
            raise CannotResume("The engine ignored the token ids that it was to continue from.")
        if reported and not self._is_resumed:
            partial.note_prompt(reported)
        if seam.has_ids:
            partial.keep_ids(seam.tokens)
            for values in (partial.choice.get("logprobs") or {}).values():
                del (values or [])[seam.tokens :]
        else:
            partial.output_ids, partial.tokens = [], seam.tokens
        if self._is_resumed and self._upstream.sink is None:
            partial.said[self._field], self._owed, self._repeated = seam.text, "", ""
        self.has_written = True
        note_writer(self._upstream, partial)

    def _new_text(self, text: str, is_last: bool) -> str:
        """The engine writes again what lies behind the seam, and it must write the same."""
        text, self._owed = self._owed + text, ""
        again = self._repeated[: len(text)]
        self._repeated = self._repeated[len(again) :]
        if not text.startswith(again) or (is_last and self._repeated):
            raise self._give_up("The rest of the answer does not join up with what was sent.")
        return text[len(again) :]

    def _give_up(self, message: str) -> CannotResume:
        self._upstream.history.partial = None
        return CannotResume(message)

    def _shift_offsets(self, logprobs: Json) -> None:
        if offsets := logprobs.get("text_offset"):
            if self._offset is None:
                before = self._partial.choice.get("logprobs") or {}
                ends = zip(before.get("text_offset", ()), before.get("tokens", ()), strict=False)
                self._offset = max((at + len(token) for at, token in ends), default=0) - offsets[0]
            logprobs["text_offset"] = [at + self._offset for at in offsets]
