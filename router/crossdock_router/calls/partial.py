"""A partial answer, and how chunks add up to one."""

import hashlib
from typing import Any

import msgspec

from crossdock_backends.streams import CHUNK_IDENTITY
from crossdock_backends.token_api import count_ids
from crossdock_policies.weights import Weights

Json = dict[str, Any]

REASONING_FIELDS = ("reasoning", "reasoning_content")
_SAID_ONCE = frozenset({"role", "id", "type", "name", "index", "finish_reason", "stop_reason"})
_NOT_IN_HEAD = ("choices", "usage", "prompt_token_ids")


class Partial(msgspec.Struct, omit_defaults=True):
    """An answer as far as it has come. A line's is stored, so fields may not be renamed."""

    weights: Weights | None = None
    """The model that wrote it."""
    url: str | None = None
    epoch: int = -1
    """The endpoint that wrote last, and which of its starts that was."""
    tokens: int = 0
    """Exact if `output_ids` has as many. Otherwise each chunk has counted as one."""
    output_ids: list[int] = []
    scores: list[Json] = []
    """The token API's log-probabilities, for as many of the last ids."""
    sent_ids: list[int] = []
    """The ids whose log-probabilities a stream's caller has had, if it asked for either."""
    prompt_digest: str = ""
    """A hash of the prompt's token ids. An endpoint that gives others has another tokenizer."""
    prompt_tokens: int | None = None
    head: Json = {}
    """The chunks' `id`, `model` and so on."""
    choice: Json = {}
    """The chunks' choices, added up. For a stream, this is what the caller has had."""
    pools: list[str] = []
    resumes: int = 0

    @property
    def has_ids(self) -> bool:
        return bool(self.prompt_digest) and len(self.output_ids) == self.tokens

    @property
    def said(self) -> Json:
        """A chat answer's message, or a completion's choice."""
        delta: Json = self.choice.get("delta", self.choice)
        return delta

    @property
    def is_plain_text(self) -> bool:
        """Whether it is text, and shows no sign of a parser."""
        delta = self.choice.get("delta") or {}
        others = (value for name, value in delta.items() if name not in ("role", "content"))
        text = delta.get("content") or self.choice.get("text")
        return isinstance(text, str) and bool(text) and not any(others)

    def note_prompt(self, ids: bytes) -> None:
        self.prompt_digest, self.prompt_tokens = digest(ids), count_ids(ids)

    def add(self, chunk: Json) -> None:
        """Raises ValueError, TypeError or AttributeError if the chunk has an odd shape."""
        if len(chunk) > len(self.head):
            for name, value in chunk.items():
                if not self.head.get(name) and name not in _NOT_IN_HEAD:
                    self.head[name] = value
        for choice in chunk.get("choices") or ():
            if ids := choice.get("token_ids"):
                self.output_ids += ids
                self.tokens += len(ids)
            else:
                self.tokens += has_output(choice)
            merge(self.choice, choice | {"token_ids": None} if ids else choice)

    def keep_ids(self, count: int) -> None:
        """Takes back all but the first ids."""
        del self.scores[max(0, len(self.scores) - (self.tokens - count)) :]
        del self.output_ids[count:]
        self.tokens = count

    def chunk(self, choices: list[Json], **more: object) -> Json:
        """A chunk that belongs to the same stream."""
        same = {name: self.head[name] for name in CHUNK_IDENTITY if name in self.head}
        return same | {"choices": choices} | more


def digest(ids: bytes) -> str:
    return hashlib.sha256(ids).hexdigest()[:32]


def has_output(choice: Json) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta[name] for name in delta if name != "role")


def merge(whole: Json, piece: Json) -> None:
    """Adds a chunk's fields to those of the chunks before it, as a client does."""
    for key, value in piece.items():
        before = whole.get(key)
        if value is None:
            whole[key] = before
        elif key == "tool_calls":
            calls = whole[key] = before or []
            for call in value:
                if not (same := [c for c in calls if c.get("index") == call.get("index")]):
                    calls.append({})
                merge(same[0] if same else calls[-1], call)
        elif isinstance(value, dict):
            whole[key] = before or {}
            merge(whole[key], value)
        elif key in _SAID_ONCE:
            whole[key] = before or value
        elif before and isinstance(value, str | list):
            whole[key] += value
        else:
            whole[key] = list(value) if isinstance(value, list) else value


def event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
