"""Records an answer's chunks, and edits them so that many attempts read as one."""

import json
from functools import cached_property

import msgspec

from crossdock_backends.answers import split_prompt_ids
from crossdock_backends.failures import EngineFailure
from crossdock_backends.streams import QuickChunks
from crossdock_backends.usage import Tokens
from crossdock_router.calls.resuming.partial import TEXT_FIELDS, Json, Partial
from crossdock_router.calls.resuming.stops import StopFilter
from crossdock_router.calls.resuming.terms import Terms, text_will_do

_SAME_IN_EVERY_CHUNK = ("id", "created", "model")
_ROLE_AND_TEXT = frozenset({"role", *TEXT_FIELDS})
_TAIL_CHARS = 32
_BRACKETS_TO_COMMAS = bytes.maketrans(b"[", b",")


class BadSeam(EngineFailure):
    """The engine did not go on as it was asked to. Nothing of its answer was used."""


class Transcript:
    """With no `terms` the answer is only put together, and cannot be resumed."""

    def __init__(
        self, route: str, terms: Terms | None, assembled: bool, prompt_tokens: int
    ) -> None:
        """`prompt_tokens` is an estimate, for when no engine says."""
        self._estimate = prompt_tokens
        self.route, self.terms, self.assembled = route, terms, assembled
        self.ended = False
        """A stop string across a seam has ended the answer, though the engine goes on."""
        self.quick = QuickChunks(may_merge=not (terms and terms.has_tools))
        self.quick_field: str | None = None
        """The field of the last chunk, if chunks of its shape may go to `quick`."""
        self.tokens_before = 0
        self.has_written = False
        """Whether the current attempt has."""
        self._partial = Partial()
        self._stops: dict[str, StopFilter] = {}
        self._usage: Json | None = None
        self._response: Json | None = None

    @property
    def partial(self) -> Partial:
        if self.quick.ids:
            self._add_quick_chunks()
        return self._partial

    def _add_quick_chunks(self) -> None:
        partial, field, quick = self._partial, self.quick_field, self.quick
        assert field is not None
        text = quick.text.decode(errors="replace")
        partial.add_text(field, json.loads(f'"{text}"') if "\\" in text else text)
        ids, chunks = bytes(quick.ids), quick.ids.count(b"[")
        if len(ids) == chunks:
            ids = b""
        else:
            partial.ends_merged = ids.rfind(b",") > ids.rfind(b"[")
        self._count(field, ids.translate(_BRACKETS_TO_COMMAS, b" "), chunks)
        del quick.text[:], quick.ids[:]

    def go_on_from(self, partial: Partial) -> None:
        del self.quick.text[:], self.quick.ids[:]
        self._partial, self.tokens_before, self._stops = partial, partial.tokens, {}

    def start_again(self) -> None:
        if self._partial.head or self._partial.cannot_resume:
            self.go_on_from(Partial())

    def can_go_on(self) -> bool:
        """On some engine."""
        if self.terms is None or self._partial.cannot_resume or self._partial.is_finished:
            return False
        return bool(self._partial.ids) or not self._partial.tokens or self.can_go_on_by_text()

    def can_go_on_by_text(self) -> bool:
        """Reasoning has markers that only ids keep."""
        return not self._partial.has_reasoning and self._text_will_do

    def needs(self) -> frozenset[str]:
        """The features of an endpoint that can go on."""
        same_ids = () if self.can_go_on_by_text() else (f"resume:{self._partial.ids_from}",)
        return frozenset(("resume", *same_ids))

    @cached_property
    def _text_will_do(self) -> bool:
        return self.terms is not None and text_will_do(self.terms, self.route)

    @property
    def is_at_its_limit(self) -> bool:
        limit = self.terms.limit if self.terms else None
        return limit is not None and self.partial.tokens >= limit

    def begin(self, pool: str, url: str, engine: str, wants_ids: bool, resumes: bool) -> None:
        """An attempt starts. If the answer has tokens, it goes on from them."""
        partial = self.partial
        partial.cannot_resume |= not resumes
        self.tokens_before = partial.tokens
        self.quick_field = self._usage = None
        self._pool, self._url, self._engine, self._wants_ids = pool, url, engine, wants_ids
        self._resumed = partial.tokens > 0
        self.has_written = False
        self._offset: int | None = None
        self._prompt_ids = b""
        self._unseen: list[tuple[bytes, Json]] = []
        """Tokens that have given no text yet: part of a character, or of a tool call's start."""
        terms = self.terms
        self._filters_stops = bool(terms and terms.stops and (wants_ids or self._resumed))

    def add(self, event: bytes, data: bytes) -> bytes:
        """Returns the events that the caller should get for it, with no last blank line."""
        try:
            return self._add(event, data)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            self._partial.cannot_resume, self.quick_field = True, None
            if self.assembled or self._resumed:
                raise EngineFailure(f"The engine's chunk has an odd shape: {error!r}") from None
            return event  # the caller may make more of it than we can

    def _add(self, event: bytes, data: bytes) -> bytes:
        partial, edited = self.partial, self._resumed or self._filters_stops
        edited |= self._wants_ids and b'token_ids"' in data
        self.quick_field = None
        if self._wants_ids and not self.has_written:
            data, ids = split_prompt_ids(data)
            if ids is not None:
                self._see_prompt(bytes(ids).replace(b" ", b""))
        chunk = msgspec.json.decode(data)
        if self.route == "responses":
            self._response = chunk.get("response") or self._response
            return b""
        head = partial.head
        for key in chunk:
            if not head.get(key) and key not in ("choices", "usage"):
                head[key] = chunk[key]
        if self._resumed:
            chunk |= {key: partial.head[key] for key in _SAME_IN_EVERY_CHUNK if key in chunk}
        if isinstance(usage := chunk.get("usage"), dict):
            self._usage = chunk["usage"] = self._unbroken_usage(usage)
        chunks = [chunk]
        for choice in chunk.get("choices") or ():
            if self.terms is None or choice.get("index"):
                partial.cannot_resume = True
                partial.add(choice)
                partial.tokens += 1
                self.has_written = True
            else:
                chunks = self._add_choice(chunk, choice)
        if self.assembled:
            return b""
        if not edited and chunks == [chunk]:
            return event
        return b"data: " + b"\n\ndata: ".join(map(msgspec.json.encode, chunks)) if chunks else b""

    def end_at_limit(self, with_usage: bool) -> bytes:
        empty: Json = {"delta": {}} if self.route == "chat" else {"text": ""}
        chunk = {"choices": [{"index": 0, **empty, "finish_reason": "length"}]}
        self.has_written = True
        events = self.add(b"", msgspec.json.encode(self.partial.head | chunk))
        return b"\n\n".join([events, self.usage_event()]) if events and with_usage else events

    def usage_event(self) -> bytes:
        usage = {"choices": [], "usage": _usage_of(*self.counted()[:2])}
        return b"data: " + msgspec.json.encode(self.partial.head | usage)

    def answer(self, tokens: Tokens) -> bytes:
        """`tokens` stand in for a usage that the engine put elsewhere, or did not give."""
        if self.route == "responses":
            return msgspec.json.encode(self._response)
        several = len(self.partial.choices) > 1
        usage = self._usage
        if not usage or (several and usage.get("completion_tokens") != tokens.completion):
            usage = _usage_of(tokens.prompt, tokens.completion)
        return msgspec.json.encode(self.partial.as_answer(self.route, usage))

    def unbroken(self, reported: Tokens | None) -> Tokens:
        """The whole answer's counts, from those of the attempt that ended it."""
        if reported is None or self.ended:
            return self.counted()
        if not self._resumed:
            return reported
        partial = self.partial
        prompt = partial.prompt_tokens or max(1, reported.prompt - self.tokens_before)
        completion = reported.prompt + reported.completion - prompt
        reasoning = max(reported.reasoning, partial.reasoning_tokens)
        return Tokens(prompt, completion, min(reported.cached, prompt), reasoning)

    def counted(self) -> Tokens:
        partial = self.partial
        prompt = partial.prompt_tokens or self._estimate
        return Tokens(prompt, partial.tokens, 0, partial.reasoning_tokens)

    def _unbroken_usage(self, usage: Json) -> Json:
        if not self._resumed:
            return usage
        counts = (usage.get(f"{kind}_tokens") or 0 for kind in ("prompt", "completion"))
        tokens = self.unbroken(Tokens(*counts))
        if (read := usage.get("prompt_tokens_details")) and read.get("cached_tokens"):
            read["cached_tokens"] = min(read["cached_tokens"], tokens.prompt)
        if (written := usage.get("completion_tokens_details")) and "reasoning_tokens" in written:
            written["reasoning_tokens"] = tokens.reasoning
        return usage | _usage_of(tokens.prompt, tokens.completion)

    def _see_prompt(self, ids: bytes) -> None:
        partial = self._partial
        if self._resumed and partial.ids and ids != partial.ids:
            partial.ids = b""
            raise BadSeam("The engine ignored the token ids that it was to go on from.")
        self._prompt_ids = ids

    def _add_choice(self, chunk: Json, choice: Json) -> list[Json]:
        """Edits the choice. Returns the chunks to pass on."""
        if self.route == "chat" and not choice.get("delta"):
            choice["delta"] = {}
        partial, delta = self._partial, choice.get("delta", choice)
        ids = b""
        if self._wants_ids and choice.get("token_ids") is not None:
            ids = (
                b",%b" % msgspec.json.encode(choice["token_ids"])[1:-1]
                if choice["token_ids"]
                else b""
            )
            choice["token_ids"] = None
        opens = delta.pop("role", None) if self._resumed else delta.get("role")
        fields = list(filter(delta.get, TEXT_FIELDS))
        last = bool(choice.get("finish_reason"))
        more = delta is not choice and any(map(delta.get, delta.keys() - _ROLE_AND_TEXT))
        if not (fields or more or last):
            if opens and not self._resumed:
                partial.add(choice)
                return [chunk]
            if ids or choice.get("logprobs"):
                self._unseen.append((ids, chunk))
            return [chunk] if chunk.get("usage") and not choice.get("logprobs") else []
        texts = list(map(delta.get, fields))
        if not self.has_written:
            self._start_writing("".join(map(str, texts)))
        is_text = not more and {str}.issuperset(map(type, texts))
        partial.cannot_resume |= not is_text
        unseen, self._unseen, chunks = self._unseen, [], []
        if unseen:
            chunks = [earlier for _, earlier in unseen if earlier["choices"][0].get("logprobs")]
            ids = b"".join([earlier for earlier, _ in unseen]) + ids
        self._count(fields[-1] if fields else "", ids, len(unseen) + bool(fields or more))
        partial.ends_merged = ids.count(b",") > len(unseen) + 1
        if partial.ends_merged and self.terms and self.terms.has_tools:
            partial.ids = b""
        for each in (*chunks, chunk) if self._resumed else ():
            self._shift_offsets(each["choices"][0].get("logprobs"))
        for earlier in chunks:
            partial.add(earlier["choices"][0])
        if partial.repeated and fields and is_text:
            delta[fields[-1]] = self._without_repeat(delta[fields[-1]])
        if self._filters_stops and is_text:
            self._add_up_to_stop(choice, delta, fields)
        else:
            partial.add(choice)
            if self._stops:
                self._release_held(delta)
            plain = not (more or last or opens or chunks or partial.repeated or chunk.get("usage"))
            if plain and is_text and len(fields) == 1 and not choice.get("logprobs"):
                self.quick_field = fields[0]
        return [*chunks, chunk]

    def _start_writing(self, text: str) -> None:
        partial = self._partial
        if self._resumed and partial.ids:
            if not self._prompt_ids:
                partial.ids = b""
                raise BadSeam("The engine did not say which token ids it went on from.")
            if partial.ends_merged and self._repeats_the_prompt(text):
                self._drop_last_token()
                raise BadSeam("The token ids ended inside a character.")
        elif self._resumed and self._wants_ids and not self._prompt_ids and self._starts_over(text):
            partial.cannot_resume = True  # it is not the engine that the policy takes it for
            raise BadSeam("The engine began the answer again.")
        self.has_written = True
        partial.ids, partial.ids_from = self._prompt_ids, self._engine
        if self._prompt_ids:
            count = self._prompt_ids.count(b",") + 1
            partial.prompt_tokens = partial.prompt_tokens or count - partial.tokens
            partial.tokens = self.tokens_before = count - partial.prompt_tokens
        partial.resumes, partial.url = partial.resumes + self._resumed, self._url
        if self._pool not in partial.pools:
            partial.pools.append(self._pool)

    def _repeats_the_prompt(self, text: str) -> bool:
        """vLLM does, in its first text, when a prompt's ids end inside a character."""
        written = next(filter(None, map(self._partial.text, reversed(TEXT_FIELDS))), "")
        tail = written[-_TAIL_CHARS:]
        return not text.isascii() and tail in text and len(text) > len(tail) + 4

    def _starts_over(self, text: str) -> bool:
        written = self._partial.text("content" if self.route == "chat" else "text")
        return bool(text.strip()) and (written.startswith(text) or text.startswith(written))

    def _drop_last_token(self) -> None:
        partial = self._partial
        partial.ids = partial.ids.rpartition(b",")[0]
        partial.tokens -= 1
        for values in (partial.choices[0].get("logprobs") or {}).values():
            if isinstance(values, list):
                del values[-1:]

    def _count(self, field: str, ids: bytes, chunks: int) -> None:
        """`ids` has a comma before each. With none, a chunk is taken to be a token."""
        partial, count = self._partial, ids.count(b",") or chunks
        partial.tokens += count
        partial.reasoning_tokens += count if field.startswith("reasoning") else 0
        if partial.ids:
            partial.ids = partial.ids + ids if ids or not chunks else b""

    def _shift_offsets(self, logprobs: Json | None) -> None:
        if logprobs and (offsets := logprobs.get("text_offset")):
            before = self._partial.choices[0].get("logprobs") or {}
            if self._offset is None:
                ends = zip(before.get("text_offset", ()), before.get("tokens", ()), strict=False)
                self._offset = max((at + len(token) for at, token in ends), default=0) - offsets[0]
            logprobs["text_offset"] = [at + self._offset for at in offsets]

    def _without_repeat(self, text: str) -> str:
        partial = self._partial
        same = next(
            (n for n, (a, b) in enumerate(zip(text, partial.repeated, strict=False)) if a != b),
            None,
        )
        if same is None and len(text) <= len(partial.repeated):
            partial.repeated = partial.repeated[len(text) :]
            return ""
        same, partial.repeated = len(partial.repeated) if same is None else same, ""
        return text[same:]

    def _add_up_to_stop(self, choice: Json, delta: Json, fields: list[str]) -> None:
        assert self.terms is not None
        partial, found = self._partial, None
        before = {field: partial.text(field) for field in fields}
        partial.add(choice)
        whole = partial.choices[0]
        for field in fields:
            stops = self._stops.setdefault(field, StopFilter(self.terms.stops))
            if found := stops.find(before[field], delta[field]):
                written = before[field] + delta[field]
                whole.get("delta", whole)[field] = written[: len(before[field]) + found[0]]
                self.ended = not choice.get("finish_reason")
                for each in (choice, whole):
                    each |= {"finish_reason": "stop", "stop_reason": found[1]}
            last = bool(choice.get("finish_reason"))
            delta[field] = stops.release(delta[field], found[0] if found else None, last)
        self._release_held(delta, but=() if choice.get("finish_reason") else fields)

    def _release_held(self, delta: Json, but: list[str] | tuple[()] = ()) -> None:
        for field, stops in self._stops.items():
            if stops.held and field not in but:
                delta[field], stops.held = stops.held + (delta.get(field) or ""), ""


def _usage_of(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
