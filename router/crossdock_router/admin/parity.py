"""Measures how far two pools agree on the same greedy generation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from crossdock.v1.inference_pb2 import TokenLogprob

_RAW_BYTES = re.compile(r"bytes:((?:\\x[0-9a-f]{2})+)")


@dataclass(frozen=True)
class PromptParity:
    """The comparison for one prompt. It ends at the first token that differs."""

    tokens: int
    agreed: int
    drifts: list[float]
    divergence: tuple[str, str] | None = None
    # How much the surer pool preferred its own token. None if neither listed the other's.
    gap: float | None = None

    def near_tie(self, tolerance: float) -> bool:
        return self.gap is not None and self.gap <= 2 * tolerance


def _whole_characters(tokens: Sequence[TokenLogprob]) -> list[TokenLogprob]:
    """One entry for the tokens that share a character, with the last one's log-probability.

    Engines list such tokens as raw bytes, as empty text, or already joined like this.
    """
    whole, pending = [], b""
    for entry in tokens:
        raw = _RAW_BYTES.fullmatch(entry.token)
        pending += bytes.fromhex(raw[1].replace("\\x", "")) if raw else entry.token.encode()
        text = pending.decode(errors="replace")
        if text and not (raw and text.endswith("\ufffd")):
            whole.append(TokenLogprob(token=text, logprob=entry.logprob, top=entry.top))
            pending = b""
    return whole


def compare(first: Sequence[TokenLogprob], second: Sequence[TokenLogprob]) -> PromptParity:
    first, second = _whole_characters(first), _whole_characters(second)
    tokens = max(len(first), len(second))
    drifts: list[float] = []
    for position, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours.token != theirs.token:
            gaps = [
                chosen.logprob - other.logprob
                for chosen, rival in ((ours, theirs), (theirs, ours))
                for other in chosen.top
                if other.token == rival.token
            ]
            gap = max(gaps) if len(gaps) >= 2 else None
            return PromptParity(tokens, position, drifts, (ours.token, theirs.token), gap)
        drifts.append(abs(ours.logprob - theirs.logprob))
    agreed = min(len(first), len(second))
    # Some engines spell out the end-of-text token and some do not.
    if tokens - agreed <= 1:
        return PromptParity(agreed, agreed, drifts)
    ends = [side[agreed].token if len(side) > agreed else "(end)" for side in (first, second)]
    return PromptParity(tokens, agreed, drifts, (ends[0], ends[1]))


@dataclass(frozen=True)
class Parity:
    """The verdict over all prompts."""

    prompts: int
    identical: int
    near_ties: int
    token_agreement: float
    mean_drift: float
    max_drift: float
    failures: list[str]


def judge(comparisons: Sequence[PromptParity], tolerance: float, min_agreement: float) -> Parity:
    """A prompt that parts ways at a near tie counts only up to that point."""
    ties = [c for c in comparisons if c.near_tie(tolerance)]
    counted = sum(c.agreed if c.near_tie(tolerance) else c.tokens for c in comparisons)
    agreement = sum(c.agreed for c in comparisons) / counted if counted else 0.0
    drifts = [drift for c in comparisons for drift in c.drifts]
    worst = max(drifts, default=0.0)
    failures = []
    if agreement < min_agreement:
        failures.append(f"token agreement is {agreement:.1%}, below {min_agreement:.1%}")
    if worst > tolerance:
        failures.append(f"log-probabilities drift by up to {worst:.4g}, above {tolerance:g}")
    return Parity(
        len(comparisons),
        sum(c.divergence is None for c in comparisons),
        len(ties),
        agreement,
        sum(drifts) / len(drifts) if drifts else 0.0,
        worst,
        failures,
    )
