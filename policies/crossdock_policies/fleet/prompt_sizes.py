"""Learns from engines' counts how far to trust the router's estimates of a prompt."""

from crossdock_policies import tuning
from crossdock_policies.fleet.speed import Ratio
from crossdock_policies.work import Work


class _Scale:
    __slots__ = ("_error", "_ratio", "cautious")

    def __init__(self) -> None:
        self._ratio, self._error = Ratio(), Ratio()
        self.cautious = tuning.UNKNOWN_PROMPT_SCALE

    def add(self, estimate: int, counted: float) -> None:
        """Long prompts weigh most. In short ones the chat template dwarfs the text."""
        self._ratio.add(counted, estimate)
        ratio = self._ratio.above / self._ratio.below
        self._error.add(abs(counted - ratio * estimate), estimate)
        self.cautious = ratio + tuning.PROMPT_ERRORS * self._error.above / self._error.below


class PromptSizes:
    """By job and by tenant, since each has its own language and nobody may skew another's."""

    def __init__(self) -> None:
        self._scales: dict[tuple[str, str, str | None], _Scale] = {}

    def needed(self, work: Work) -> float:
        """The context that the work probably needs."""
        prompt: float = work.prompt_tokens if work.longest_prompt is None else work.longest_prompt
        if "token_ids" not in work.needs:
            scale = self._scales.get((work.model, work.tenant, work.job))
            if scale is None and work.job:
                scale = self._scales.get((work.model, work.tenant, None))
            prompt *= scale.cautious if scale else tuning.UNKNOWN_PROMPT_SCALE
        if work.max_tokens is None:
            return prompt + work.kept_tokens + tuning.USUAL_OUTPUT_TOKENS
        return prompt + work.max_tokens

    def learn(self, work: Work, counted: float) -> None:
        if work.prompt_tokens < tuning.SHORTEST_PROMPT_LEARNED or "token_ids" in work.needs:
            return
        if len(self._scales) >= tuning.MOST_KINDS:
            self._scales.clear()
        for job in (work.job, None) if work.job else (None,):
            key = work.model, work.tenant, job
            scale = self._scales.get(key) or self._scales.setdefault(key, _Scale())
            scale.add(work.prompt_tokens, counted)

    def learn_too_long(self, work: Work, context: int) -> None:
        """The prompt had more tokens than its answer left room for."""
        if work.longest_prompt is None and self.needed(work) <= context:
            self.learn(work, context + 1 - (work.max_tokens or 0))
