"""`/v1/completions`, with the `echo` and `logprobs` that eval harnesses score by."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import (
    Json,
    make_sequences,
    openai_envelope,
    vllm_fields,
)
from crossdock_backends.worker.api.structure import Structure
from crossdock_backends.worker.sampling import Score
from crossdock_backends.worker.sequence import Delta

if TYPE_CHECKING:
    from crossdock_backends.worker.loading import Model

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class CompletionCall:
    """One completion request, and the shape of its answer."""

    def __init__(self, model: "Model", fields: Json) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self.envelope = openai_envelope(model, "cmpl", "text_completion")
        # As on vLLM, this route's own limit comes before the model's.
        defaults = model.sampling_defaults | {"max_tokens": _DEFAULT_MAX_TOKENS}
        self.body = body = bodies.parse(defaults | fields, bodies.CompletionBody)
        self._prompts = prompts.split_texts(body.prompt, "prompt")
        self.sequences = make_sequences(
            model,
            body,
            [prompts.tokenize(model, prompt, "prompt") for prompt in self._prompts],
            Structure(model, body),
            param="prompt",
            max_tokens=body.token_limit,
            logprobs=body.logprobs,
            continues_prompt=True,
            by_ids=not any(isinstance(prompt, str) for prompt in self._prompts),
            score_prompt=body.echo and body.logprobs is not None,
        )
        self.about_prompt: Json = {}
        self._offsets = [0] * len(self.sequences)

    def choice(self, index: int, deltas: list[Delta]) -> Json:
        return self._choice(index, deltas, first=True)

    def choice_chunks(self, index: int, deltas: list[Delta], *, first: bool) -> Iterator[Json]:
        yield self._choice(index, deltas, first=first)

    def _choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
        sequence = self.sequences[index]
        text = "".join(delta.text for delta in deltas)
        scores = [delta.score for delta in deltas if delta.score]
        unscored = []
        if first and self.body.echo:
            text = self._prompt_text(index, less=sequence.text.carried) + text
            unscored = sequence.prompt[:1]  # Nothing comes before it to predict it.
            scores = sequence.prompt_scores + scores
            # A tokenizer may put a start token or a space in front, which the text lacks.
            spelt = sum(map(self._characters, sequence.prompt)) if sequence.score_prompt else 0
            self._offsets[index] = len(self._prompt_text(index)) - spelt
        elif first:
            self._offsets[index] = len(self._prompt_text(index))
        wanted = self.body.logprobs is not None
        extra = vllm_fields(self._model, self.body, sequence, deltas)
        if self.body.return_token_ids and first:
            extra["prompt_token_ids"] = sequence.prompt
        return {
            "index": index,
            "text": text,
            "logprobs": self._logprobs(index, unscored, scores) if wanted else None,
            "finish_reason": deltas[-1].finish_reason,
        } | extra

    def _prompt_text(self, index: int, less: int = 0) -> str:
        prompt = self._prompts[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return self._tokenizer.decode(prompt[: len(prompt) - less], keep_special=True)

    def _logprobs(self, index: int, unscored: list[int], scores: list[Score]) -> Json:
        tokens = unscored + [score.token for score in scores]
        offsets = []
        for token in tokens:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += self._characters(token)
        blanks = [None] * len(unscored)
        return {
            "tokens": [self._tokenizer.token_text(token) for token in tokens],
            "token_logprobs": [*blanks, *(score.logprob for score in scores)],
            "top_logprobs": [*blanks, *(self._alternatives(score) for score in scores)],
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """The number of characters that start in these bytes. A token may hold part of one."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))

    def _alternatives(self, score: Score) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            found.setdefault(self._tokenizer.token_text(token), logprob)
        return found
