"""`/v1/completions`, with the `echo` and `logprobs` that eval harnesses score by."""

from crossdock_backends.worker.api import bodies, prompts
from crossdock_backends.worker.api.generation import Call, Json, openai_envelope
from crossdock_backends.worker.loading import Model
from crossdock_backends.worker.sampling import Score
from crossdock_backends.worker.sequence import Delta

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class CompletionCall(Call):
    """One completion request, and the shape of its answer."""

    body: bodies.CompletionBody

    def __init__(self, model: Model, fields: Json) -> None:
        # As on vLLM, this route's own limit comes before the model's.
        defaults = model.sampling_defaults | {"max_tokens": _DEFAULT_MAX_TOKENS}
        body = bodies.parse(defaults | fields, bodies.CompletionBody)
        super().__init__(model, body, openai_envelope(model, "cmpl", "text_completion"))
        self._prompts = prompts.split_texts(body.prompt, "prompt")
        self.sequences = self.make_sequences(
            [prompts.tokenize(model, prompt, "prompt") for prompt in self._prompts],
            param="prompt",
            max_tokens=body.token_limit,
            logprobs=body.logprobs,
            continues_prompt=True,
            by_ids=not any(isinstance(prompt, str) for prompt in self._prompts),
            score_prompt=body.echo and body.logprobs is not None,
        )
        self._offsets = [0] * len(self.sequences)

    def choice(self, index: int, deltas: list[Delta], *, first: bool) -> Json:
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
        choice: Json = {"text": text, "logprobs": None}
        if self.body.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, unscored, scores)
        if self.body.return_token_ids and first:
            choice["prompt_token_ids"] = sequence.prompt
        return choice

    def _prompt_text(self, index: int, less: int = 0) -> str:
        prompt = self._prompts[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt[: len(prompt) - less], keep_special=True)

    def _logprobs(self, index: int, unscored: list[int], scores: list[Score]) -> Json:
        tokens = unscored + [score.token for score in scores]
        offsets = []
        for token in tokens:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += self._characters(token)
        blanks = [None] * len(unscored)
        return {
            "tokens": [self.model.tokenizer.token_text(token) for token in tokens],
            "token_logprobs": [*blanks, *(score.logprob for score in scores)],
            "top_logprobs": [*blanks, *(self._alternatives(score) for score in scores)],
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """The number of characters that start in these bytes. A token may hold part of one."""
        return sum(byte & 0xC0 != 0x80 for byte in self.model.tokenizer.token_bytes(token))

    def _alternatives(self, score: Score) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            found.setdefault(self.model.tokenizer.token_text(token), logprob)
        return found
