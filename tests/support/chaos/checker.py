"""Compares what callers were told with what they sent. It knows only the public API."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

KINDS = ("lost", "doubled", "changed", "stuck", "wrong")


class Violation(NamedTuple):
    kind: str
    job: str
    detail: str


@dataclass
class Expected:
    """One job as its caller knows it."""

    name: str
    prompts: dict[str, str]  # by custom id, in input order
    statuses: set[str] = field(default_factory=lambda: {"completed"})
    has_key: bool = False
    job_id: str | None = None  # set once a submit is acknowledged
    final_status: str | None = None
    read: dict[str, str] = field(default_factory=dict)


def _answer(result):
    """The text, or the error's code."""
    if result["error"]:
        return result["error"]["code"]
    choice = result["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


class Checker:
    def __init__(self):
        self.jobs: list[Expected] = []
        self.violations: set[Violation] = set()
        self.rereads = 0

    def counts(self):
        found = Counter(violation.kind for violation in self.violations)
        return {kind: found[kind] for kind in KINDS}

    def resumed(self):
        """The lines whose result says that they went on from a partial answer."""
        results = (json.loads(line) for job in self.jobs for line in job.read.values())
        return sum(bool(result.get("crossdock", {}).get("resumes")) for result in results)

    def saw_status(self, expected, job):
        if not job.ended:
            return
        if expected.final_status not in (None, job.status):
            self._report("changed", expected, f"{expected.final_status} became {job.status}")
        if job.status not in expected.statuses:
            self._report("wrong", expected, f"it ended as {job.status} {list(job.errors)}")
        expected.final_status = job.status

    def saw_results(self, expected, lines):
        """Takes any reading, whole or partial. Returns its results."""
        results = [json.loads(line) for line in lines]
        ids = [result["custom_id"] for result in results]
        for custom_id, count in Counter(ids).items():
            if count > 1:
                self._report("doubled", expected, f"{custom_id} has {count} results")
        present = dict.fromkeys(ids)
        if list(present) != [i for i in expected.prompts if i in present]:
            self._report("wrong", expected, "the results are not the input's lines in order")
        for custom_id, line in zip(ids, lines, strict=True):
            self.rereads += custom_id in expected.read
            if (first := expected.read.setdefault(custom_id, line)) != line:
                self._report("changed", expected, f"{first} became {line}")
        return results

    def saw_end(self, expected, job, lines):
        """Takes a job that has ended, and all of its results."""
        self.saw_status(expected, job)
        results = self.saw_results(expected, lines)
        if job.status == "cancelled" and not (job.total or results or expected.read):
            return  # cancelled before its file was checked
        for custom_id in expected.prompts.keys() - {result["custom_id"] for result in results}:
            self._report("lost", expected, f"{custom_id} has no result")
        for result in results:
            prompt = expected.prompts.get(result["custom_id"], "")
            right = "context_length_exceeded" if prompt.startswith("reject") else prompt
            if prompt.startswith("poison"):
                right = "engine_failed"
            if _answer(result) not in (right, f"batch_{job.status}"):
                self._report("wrong", expected, f"{prompt!r} got {json.dumps(result)}")
        failed = sum(result["error"] is not None for result in results)
        if (job.total, job.completed, job.failed) != (len(results), len(results) - failed, failed):
            self._report("wrong", expected, "its counts differ from its results")

    def saw_listing(self, jobs):
        """Takes the list of all jobs, once they have had time to end."""
        for expected in self.jobs:
            copies = [job for job in jobs if job.labels.get("name") == expected.name]
            if expected.job_id and expected.job_id not in [job.id for job in copies]:
                self._report("lost", expected, "the job is not listed")
            if expected.has_key and len(copies) > 1:
                self._report("doubled", expected, f"one key made {len(copies)} jobs")
            for job in copies:
                if not job.ended:
                    done = job.completed + job.failed
                    self._report("stuck", expected, f"{job.id}: {job.status} at {done}/{job.total}")

    def _report(self, kind, expected, detail):
        self.violations.add(Violation(kind, expected.name, detail))
