"""What a whole job would use, going by a random sample of its lines."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from crossdock import Client, Job
from crossdock._tables.answers import answer_of
from crossdock_policies.policy.durations import format_duration
from crossdock_router.cli.output import dollars, note, print_json, print_table, say

# Standard errors for a 99% interval. Real coverage is lower: answer lengths have a long tail.
_DEVIATIONS = 2.58
_SHOWN, _SHOWN_CHARS = 5, 200


class Range(NamedTuple):
    """An estimate with its confidence interval."""

    low: float
    estimate: float
    high: float


def total_of(sample: Sequence[float], lines: int) -> Range:
    """The estimated total over all lines.

    The interval is symmetric in ratio, so it reaches further up, where a sample misses most.
    """
    count, mean = len(sample), statistics.fmean(sample)
    if count < 2 or not mean:
        return Range(*[mean * lines] * 3)
    error = statistics.stdev(sample) / mean * math.sqrt((1 - count / lines) / count)
    factor = math.exp(_DEVIATIONS * (1 + 3 / (count - 1)) * error)
    return Range(max(sum(sample), mean * lines / factor), mean * lines, mean * lines * factor)


def estimates(job: Job, results: Sequence[dict[str, Any]]) -> dict[str, Range | None]:
    usages = [(result["response"] or {}).get("body", {}).get("usage") or {} for result in results]

    def tokens(*names: str) -> Range:
        return total_of(
            [sum(usage.get(n) or 0 for n in names) for usage in usages], job.sampled_from
        )

    def of_ours(name: str) -> list[float]:
        return [result["crossdock"].get(name) or 0 for result in results]

    held = of_ours("slot_seconds")
    seconds = (max(*held, 0, each / max(1, job.slots)) for each in total_of(held, job.sampled_from))
    return {
        "prompt_tokens": tokens("prompt_tokens", "input_tokens"),
        "completion_tokens": tokens("completion_tokens", "output_tokens"),
        "usd": total_of(of_ours("usd"), job.sampled_from) if job.HasField("usd") else None,
        "seconds": Range(*seconds) if job.slots else None,
    }


def show_sample(client: Client, job: Job, as_json: bool, quiet: bool) -> None:
    """With `quiet`, standard output has the results, so the estimate is a note."""
    results = list(client.results(job.id))
    found = estimates(job, results)
    reasons = {"usd": job.why_no_price, "seconds": "no endpoint was up at the submit"}
    if as_json and not quiet:
        ranges = {name: each and each._asdict() for name, each in found.items()}
        about = {
            "id": job.id,
            "sampled": job.total,
            "lines": job.sampled_from,
            "failed": job.failed,
        }
        print_json(
            about
            | {"truncated_lines": job.truncated_lines, "why_no_price": job.why_no_price or None}
            | ranges
        )
        return
    if not quiet:
        print_table(
            ["custom_id", "answer"],
            map(_shown, results[:: max(1, len(results) // _SHOWN)][:_SHOWN]),
        )
    lines = [f"\nAll {job.sampled_from:,} lines, going by these {job.total:,}:"]
    for name, label, show in (
        ("prompt_tokens", "tokens in", "{:,.0f}".format),
        ("completion_tokens", "tokens out", "{:,.0f}".format),
        ("usd", "cost", dollars),
        ("seconds", "time", lambda seconds: format_duration(max(1, round(seconds)))),
    ):
        each = found[name]
        text = (
            f"{show(each.estimate)} ({show(each.low)} to {show(each.high)})"
            if each
            else f"unknown: {reasons[name]}"
        )
        lines.append(f"  {label:<11} {text}")
    if job.slots:
        lines.append(
            f"The time is for all {job.slots:,} slots that are up, each as fast as in the sample."
        )
    (note if quiet else say)("\n".join(lines))


def _shown(result: dict[str, Any]) -> tuple[str, str]:
    if result["error"]:
        return result["custom_id"], f"failed: {result['error']['message']}"[:_SHOWN_CHARS]
    text = answer_of(result["response"]["body"])[0]
    return result["custom_id"], "(an embedding)" if text is None else " ".join(text.split())[
        :_SHOWN_CHARS
    ]
