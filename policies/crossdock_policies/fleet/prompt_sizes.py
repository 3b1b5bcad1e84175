"""Learns from engines' counts how far to trust the router's estimates of a prompt."""

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.speed import Ratio

_MIN_PROMPT_TOKENS = 100  # a shorter prompt says more about the chat template than about its text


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
        self.cautious = ratio + tuning.P95_DEVIATIONS * self._error.above / self._error.below


class PromptSizes:
    """True tokens per estimated one, by tenant and job, so that none can skew another's."""

    def __init__(self) -> None:
        self._scales: dict[tuple[str, str, str | None], _Scale] = {}

    def needed(self, claim: Claim) -> float:
        """The context that the work probably needs."""
        prompt: float = (
            claim.prompt_tokens if claim.longest_prompt is None else claim.longest_prompt
        )
        if "token_ids" not in claim.needs:
            scale = self._scales.get((claim.model, claim.tenant, claim.job))
            if scale is None and claim.job:
                scale = self._scales.get((claim.model, claim.tenant, None))
            prompt *= scale.cautious if scale else tuning.UNKNOWN_PROMPT_SCALE
        if claim.max_tokens is None:
            return prompt + claim.kept_tokens + tuning.USUAL_OUTPUT_TOKENS
        return prompt + claim.max_tokens

    def learn(self, claim: Claim, counted: float) -> None:
        if claim.prompt_tokens < _MIN_PROMPT_TOKENS or "token_ids" in claim.needs:
            return
        if len(self._scales) >= capacity.MAX_TABLE_ENTRIES:
            self._scales.clear()
        for job in (claim.job, None) if claim.job else (None,):
            key = claim.model, claim.tenant, job
            scale = self._scales.get(key) or self._scales.setdefault(key, _Scale())
            scale.add(claim.prompt_tokens, counted)

    def learn_too_long(self, claim: Claim, context: int) -> None:
        """Learns from an engine's refusal that the prompt was longer than estimated."""
        if claim.longest_prompt is None and self.needed(claim) <= context:
            self.learn(claim, context + 1 - (claim.max_tokens or 0))
