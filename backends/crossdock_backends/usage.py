"""Token counts, however an engine arranges them."""

from math import isnan
from typing import Any, NamedTuple

import msgspec

MAX_BELIEVED_TOKENS = 100_000_000


class Tokens(NamedTuple):
    """The token counts of one request."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    """Cached tokens are included in `prompt`, as reasoning tokens are in `completion`."""
    reasoning: int = 0

    def at_least(self, other: "Tokens") -> "Tokens":
        """The larger of each count. A stream may repeat its running totals, or send each once."""
        return Tokens(*map(max, self, other))

    def as_usage(self, given: dict[str, Any] | None = None) -> dict[str, Any]:
        """OpenAI's `usage` object with these counts, and the other fields of `given`."""
        usage: dict[str, Any] = (given or {}) | {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
        }
        for details, name, count in (
            ("prompt_tokens_details", "cached_tokens", self.cached),
            ("completion_tokens_details", "reasoning_tokens", self.reasoning),
        ):
            if count or usage.get(details):
                usage[details] = (usage.get(details) or {}) | {name: count}
        return usage


class _Details(msgspec.Struct, gc=False):
    cached_tokens: float | None = None
    reasoning_tokens: float | None = None


_NO_DETAILS = _Details()


class Usage(msgspec.Struct, gc=False):
    """An engine's `usage` object, with every vendor's names for the counts."""

    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    total_tokens: float | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    reasoning_tokens: float | None = None  # SGLang
    prompt_cache_hit_tokens: float | None = None  # DeepSeek

    def standard_tokens(self) -> Tokens | None:
        """Returns the counts if they have OpenAI's chat names and add up, as most do."""
        prompt, completion, total, read, written, *others = msgspec.structs.astuple(self)
        if any(others) or not (prompt and completion) or total != prompt + completion:
            return None
        cached = (read and read.cached_tokens) or 0
        reasoning = (written and written.reasoning_tokens) or 0
        if 0 <= cached <= prompt < total <= MAX_BELIEVED_TOKENS and 0 <= reasoning <= completion:
            return Tokens(int(prompt), int(completion), int(cached), int(reasoning))
        return None

    def is_standard(self, tokens: Tokens) -> bool:
        """Whether a client that knows only OpenAI's chat fields would read `tokens` from it."""
        return tokens == (
            self.prompt_tokens or 0,
            self.completion_tokens or 0,
            (self.prompt_tokens_details or _NO_DETAILS).cached_tokens or 0,
            (self.completion_tokens_details or _NO_DETAILS).reasoning_tokens or 0,
        )

    def tokens(self) -> Tokens | None:
        """Returns None if a count is negative or too large to be true."""
        prompt = self.prompt_tokens or self.input_tokens or 0
        completion = self.completion_tokens or self.output_tokens or 0
        # Some APIs leave reasoning out of the completion, and embeddings may have only a total.
        if (unnamed := (self.total_tokens or 0) - prompt - completion) > 0:
            prompt, completion = (prompt, completion + unnamed) if prompt else (unnamed, completion)
        read = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        written = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        cached = read.cached_tokens or self.prompt_cache_hit_tokens or 0
        reasoning = written.reasoning_tokens or self.reasoning_tokens or 0
        counts = prompt, completion, cached, reasoning
        if min(counts) < 0 or max(counts) > MAX_BELIEVED_TOKENS or isnan(sum(counts)):
            return None
        return Tokens._make(map(int, counts))


def of_choices(each: list[Tokens], per_prompt: int) -> Tokens:
    """The sum of counts that come choice by choice, where `per_prompt` choices share a prompt."""
    prompt, completion, cached, reasoning = map(sum, zip(*each, strict=True))
    sharing = min(per_prompt, len(each))
    return Tokens(prompt // sharing, completion, cached // sharing, reasoning)
