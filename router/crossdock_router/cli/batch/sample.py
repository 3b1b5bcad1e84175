"""Shows a sample's answers, and the estimate for the whole job."""

from itertools import islice
from typing import Any

from crossdock import Client, Job
from crossdock._tables.answers import as_text, said_in
from crossdock_policies.policy.durations import format_duration
from crossdock_router.cli.output import dollars, note, print_json, print_table, say

_SHOWN, _SHOWN_CHARS = 5, 200


def show_sample(client: Client, job: Job, as_json: bool, quiet: bool) -> None:
    """With `quiet`, standard output has the results, so the estimate is a note."""
    found = client.estimate_job(job.id)._asdict()
    of_lines, sampled = found.pop("lines"), found.pop("sampled")
    reasons = {"usd": job.why_no_price, "seconds": "no endpoint was up at the submit"}
    if as_json and not quiet:
        ranges = {name: each and each._asdict() for name, each in found.items()}
        about = {
            "id": job.id,
            "sampled": sampled,
            "lines": of_lines,
            "failed": job.failed,
            "truncated_lines": job.truncated_lines,
            "why_no_price": job.why_no_price or None,
        }
        print_json(about | ranges)
        return
    if not quiet:
        shown = islice(client.results(job.id), 0, None, max(1, job.total // _SHOWN))
        print_table(["custom_id", "answer"], list(map(_shown, shown))[:_SHOWN])
    lines = [f"\nAll {of_lines:,} lines, going by these {sampled:,}:"]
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
    if "data" in (body := result["response"]["body"]):
        return result["custom_id"], "(an embedding)"
    said = said_in(body, "matches_schema" in result["crossdock"])
    text = as_text(said["answer"] or said.get("refusal")) or ""
    return result["custom_id"], " ".join(text.split())[:_SHOWN_CHARS]
