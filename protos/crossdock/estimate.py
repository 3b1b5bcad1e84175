"""What a whole job would use, going by a random sample of its lines."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from crossdock.v1.jobs_pb2 import Job

_MISS = 0.025
"""How often the truth may lie beyond each end of a range."""
_UNLIMITED_GROWTH = 20.0
"""With no `max_tokens`, a line is taken to use at most this many times the sample's largest."""
_LOAD_FACTOR = 2.0
"""Under the whole job's load, a line may hold its slot this many times longer or shorter."""


class Range(NamedTuple):
    """An estimate with its 95% range."""

    low: float
    estimate: float
    high: float


class Estimate(NamedTuple):
    """What all of a file's `lines` would use, going by the `sampled` ones that ran.

    `usd` is None if a pool has no price, and `seconds` if no endpoint was up at the submit.
    """

    lines: int
    sampled: int
    prompt_tokens: Range
    completion_tokens: Range
    usd: Range | None
    seconds: Range | None


def total_of(sample: Sequence[float], lines: int, growth: float = 1, skew: float = 1) -> Range:
    """The total over all lines, of which none exceeds `growth` times the sample's largest.

    A sample's own spread says nothing of lines that are unlike all of its own. The range therefore
    lets as many lines as a sample could have missed use nothing, or the most that a line can.
    `skew` is how many times larger the file's average prompt is than the sample's.
    """
    count, known, rest = len(sample), sum(sample), lines - len(sample)
    if not rest:
        return Range(known, known, known)
    mean, most = known / count, max(sample) * growth
    missed = math.ceil(rest * (1 - _MISS ** (1 / count)))
    factor = 1.0
    if count > 1 and mean:
        error = statistics.stdev(sample) / mean * math.sqrt(1 / count + 1 / rest)
        # The last term widens a small sample's range, as Student's t does.
        factor = math.exp(statistics.NormalDist().inv_cdf(1 - _MISS) * error * (1 + 3 / count))
    low = (rest - missed) * mean / factor
    high = (rest - missed) * min(most, mean * factor) + missed * most
    return Range(known + low * min(1, skew), mean * lines, known + high * max(1, skew))


def estimate_of(job: Job, result_lines: Iterable[str]) -> Estimate:
    results = (json.loads(line) for line in result_lines)
    # A line of a cancelled or expired sample that never ran is not a free line.
    used = [_used(result) for result in results if result["response"]]
    if not used:
        raise ValueError(f"No line of {job.id} ran, so there is nothing to estimate from.")
    prompts, completions, dollars, seconds = zip(*used, strict=True)
    lines, whole = job.sampled_from, json.loads(job.batch_json)["crossdock"].get("whole_file", {})
    skew = 1.0
    if whole.get("estimated_prompt_tokens") and job.estimated_prompt_tokens:
        # Neither count includes reused lines, which cost nothing.
        skew = whole["estimated_prompt_tokens"] / lines / (job.estimated_prompt_tokens / job.total)
    growth = _UNLIMITED_GROWTH
    if whole.get("max_tokens") is not None:
        growth = max(1, whole["max_tokens"] / max(1, *completions))

    def under_load(total: Range) -> Range:
        if len(used) == lines:
            return total
        return Range(total.low / _LOAD_FACTOR, total.estimate, total.high * _LOAD_FACTOR)

    usd = total_of(dollars, lines, growth, skew)
    slot_seconds = under_load(total_of(seconds, lines, growth, skew))
    return Estimate(
        lines,
        len(used),
        total_of(prompts, lines, skew=skew),
        total_of(completions, lines, growth),
        (under_load(usd) if whole.get("priced_by_time") else usd) if job.HasField("usd") else None,
        Range(*(max(*seconds, each / job.slots) for each in slot_seconds)) if job.slots else None,
    )


def _used(result: dict[str, Any]) -> tuple[float, float, float, float]:
    usage, ours = result["response"]["body"].get("usage") or {}, result["crossdock"]
    if ours.get("reused"):
        return 0, 0, 0, 0
    return (
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        ours.get("usd") or 0,
        ours.get("slot_seconds") or 0,
    )
