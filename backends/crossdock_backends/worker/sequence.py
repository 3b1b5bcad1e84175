"""One answer in the making: its tokens, its place in the KV cache and its rules for ending."""

from dataclasses import dataclass, field

from crossdock_backends.worker.pages import page_key
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Floats
from crossdock_backends.worker.sampling import Sampler, Score, score
from crossdock_backends.worker.text_stream import TextStream


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to an answer."""

    token: int | None
    text: str
    score: Score | None
    finish_reason: str | None


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    text: TextStream
    end_tokens: frozenset[int] = frozenset()
    priority: int = 0
    logprobs: int | None = None  # How many alternatives to report; None for no scores at all.
    score_prompt: bool = False

    prompt_scores: list[Score] = field(default_factory=list, init=False)  # From the second token.
    arrival: int = field(default=0, init=False)
    computed: int = field(default=0, init=False)  # Tokens whose keys and values are in `pages`.
    cached_tokens: int = field(default=0, init=False)  # Prompt tokens that were never run.
    pages: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)
        self._keys: list[bytes] = []

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def scoring(self) -> bool:
        return self.score_prompt and len(self.prompt_scores) < len(self.prompt) - 1

    @property
    def reusable_pages(self) -> int:
        """Cached pages have no logits, so they end before the first token that needs them."""
        first_needed = len(self.prompt_scores) if self.scoring else len(self.tokens) - 1
        return first_needed // PAGE_TOKENS

    def key(self, page: int) -> bytes:
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_TOKENS
            previous = self._keys[-1] if self._keys else b""
            self._keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS]))
        return self._keys[page]

    def next_chunk(self, size: int) -> Chunk:
        end = self.computed + size
        if self.scoring:
            outputs = max(0, end - len(self.prompt_scores))
        else:
            outputs = int(end == len(self.tokens))
        return Chunk(self.tokens[self.computed : end], self.computed, self.pages, outputs)

    def absorb(self, logits: Floats) -> Delta | None:
        """Takes the logits of the chunk just computed. None while tokens remain to be read."""
        for row in logits:
            if self.scoring:
                following = self.prompt[len(self.prompt_scores) + 1]
                self.prompt_scores.append(score(row, following, self.logprobs or 0))
        if self.uncomputed:
            return None
        if self.max_tokens == 0:
            return Delta(None, "", None, "length")
        return self._extend(logits[-1])

    def _extend(self, logits: Floats) -> Delta:
        token = self.sampler.pick(logits)
        self.tokens.append(token)
        scored = None if self.logprobs is None else score(logits, token, self.logprobs)
        if token in self.end_tokens:
            return Delta(token, self.text.flush(), scored, "stop")
        text = self.text.push(token)
        if self.text.stopped:
            return Delta(token, text, scored, "stop")
        if self.generated == self.max_tokens:
            return Delta(token, text + self.text.flush(), scored, "length")
        return Delta(token, text, scored, None)
