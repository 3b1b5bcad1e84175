"""Derives a job's cost and its failure counts from its totals."""

from collections.abc import Mapping
from typing import Any

from crossdock_router.jobs.storage.records import NANO, Job


def named(totals: Mapping[str, int], kind: str) -> dict[str, int]:
    """Returns the totals called KIND:NAME, by name."""
    pairs = ((key.partition(":"), count) for key, count in sorted(totals.items()))
    return {name: count for (start, _, name), count in pairs if start == kind}


def costs_of(job: Job) -> dict[str, Any]:
    totals, usd, expected, why = job.totals, None, None, ""
    recorded = totals.get("completed", 0) + totals.get("failed", 0)
    if unpriced := named(totals, "unpriced"):
        why = f"the policy has no price for pool {', '.join(unpriced)}"
    elif totals.get("priced", 0) < recorded:
        why = "some of its lines ran before costs were kept"
    else:
        usd = totals.get("nano_usd", 0) / NANO
        sample = job.plan.sample if job.plan else None
        if job.end and not sample:
            expected = usd
        elif ran := recorded - totals.get("reused", 0):
            to_run = job.total - (job.plan.reused_lines if job.plan else 0)
            expected = usd * (sample.of_lines - sample.reused_lines if sample else to_run) / ran
    is_split = usd is not None and totals.get("split", 0) >= recorded
    failures = named(totals, "error")
    if job.end and job.total > recorded:
        failures[f"batch_{job.end.status}"] = job.total - recorded
    return {
        "usd": usd,
        "added_usd": totals.get("nano_added", 0) / NANO if is_split else None,
        "estimated_usd": expected,
        "why_no_price": why or None,
        "truncated_lines": totals.get("truncated", 0),
        "failures": failures,
    }
