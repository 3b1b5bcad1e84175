"""One answer in the making: its tokens, its place in the KV cache and its rules for ending."""

from dataclasses import dataclass, field

from crossdock_backends.worker.grammar import Matcher
from crossdock_backends.worker.pages import page_key
from crossdock_backends.worker.runner import IDLE_ROW, PAGE_TOKENS, Chunk, Rows
from crossdock_backends.worker.sampling import Sampler, Score
from crossdock_backends.worker.text_stream import TextStream


@dataclass(frozen=True, slots=True)
class Delta:
    """The tokens and text that one step added to an answer."""

    token: int | None
    text: str
    score: Score | None
    finish_reason: str | None


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far, with its KV cache pages and its stop conditions."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    text: TextStream
    end_tokens: frozenset[int] = frozenset()
    priority: int = 0
    logprobs: int | None = None  # How many alternatives to report; None for no scores at all.
    score_prompt: bool = False
    grammar: Matcher | None = None
    cache_salt: str = ""

    # These start at the prompt's second token.
    prompt_scores: list[Score] = field(default_factory=list, init=False)
    arrival: int = field(default=0, init=False)
    computed: int = field(default=0, init=False)  # Tokens whose keys and values are in `pages`.
    cached_tokens: int = field(default=0, init=False)  # Prompt tokens that were never run.
    pages: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)
        if self.score_prompt:
            self.logprobs = self.logprobs or 0
        self._keys: list[bytes] = []
        self._salt = page_key(self.cache_salt.encode(), []) if self.cache_salt else b""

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
        """How many pages may come from the prefix cache, which holds no logits."""
        first_needed = len(self.prompt_scores) if self.scoring else len(self.tokens) - 1
        return first_needed // PAGE_TOKENS

    def key(self, page: int) -> bytes:
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_TOKENS
            previous = self._keys[-1] if self._keys else self._salt
            self._keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS]))
        return self._keys[page]

    def next_chunk(self, start: int, size: int) -> Chunk:
        end = start + size
        if self.scoring:  # The scores before `start` may still be on the device.
            outputs = max(0, end - max(start, len(self.prompt_scores)))
        else:
            outputs = int(end == len(self.tokens))
        return Chunk(self.tokens[start:end], start, self.pages, outputs)

    def rows(self, chunk: Chunk, seat: int) -> list[Rows[float]]:
        """For each output: the prompt's next token to score, or the answer's to pick."""
        first = chunk.end - chunk.outputs + 1
        rows = [IDLE_ROW._replace(given=token) for token in self.prompt[first : chunk.end + 1]]
        if len(rows) < chunk.outputs:
            rows.append(self.sampler.row(chunk.end - len(self.prompt), seat))
        return rows

    def absorb(self, picked: list[tuple[int, Score | None]]) -> Delta | None:
        """Takes the rows of the chunk just computed. Returns None until prefill has ended."""
        for _, scored in picked:
            if scored and self.scoring:
                self.prompt_scores.append(scored)
        if self.uncomputed:
            return None
        if self.max_tokens == 0:
            return Delta(None, "", None, "length")
        return self.extend(*picked[-1])

    def extend(self, token: int, scored: Score | None) -> Delta:
        """Adds the answer's next token, which a step sampled or an earlier request generated."""
        self.tokens.append(token)
        if self.grammar and token not in self.end_tokens:
            self.grammar.consume(token)
        if token in self.end_tokens:
            return Delta(token, self.text.flush(), scored, "stop")
        text = self.text.push(token)
        if self.text.stopped:
            return Delta(token, text, scored, "stop")
        if self.generated == self.max_tokens:
            return Delta(token, text + self.text.flush(), scored, "length")
        return Delta(token, text, scored, None)
