"""Reads a router's demand and spending from its hourly reports and its jobs."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import dropwhile

import click

from crossdock import Client
from crossdock.v1.admin_pb2 import GetReportRequest, ReportRow
from crossdock.v1.jobs_pb2 import Job
from crossdock_policies.sim.advice.demand import History, JobWork, Work
from crossdock_router.accounting.labels import PARITY_LABEL
from crossdock_router.cli.calls import lines_to_serve
from crossdock_router.store.keys import HOUR

_LABEL = f"label:{PARITY_LABEL[0]}"
_GROUPS = ("pool", "model", "lane", "job", _LABEL)


@dataclass(frozen=True, slots=True)
class Past:
    """The rows of each hour's report, from `first_hour` on, and the jobs that are still kept."""

    first_hour: int
    hours: list[list[ReportRow]]
    jobs: dict[str, Job]

    def served(self, pools: Collection[str]) -> Iterator[tuple[int, ReportRow]]:
        """Yields the work that these pools did, with its hour. The router's checks are left out."""
        for hour, rows in enumerate(self.hours):
            for row in rows:
                is_check = row.group[_LABEL] == PARITY_LABEL[1] and not row.group["job"]
                if row.kind == "work" and row.group["pool"] in pools and not is_check:
                    yield hour, row


def read_past(client: Client, since: float) -> Past:
    """Reads whole days where it can, so that every hour of the day counts equally."""
    wanted, now = math.ceil(since / HOUR), int(time.time() // HOUR)
    # The present hour is incomplete, so only a period of under a day includes it.
    numbers = range(now - wanted, now + (wanted < 24))
    requests = (GetReportRequest(hour=hour, by=_GROUPS) for hour in numbers)
    reports = (list(client.call(client.admin.GetReport, each).rows) for each in requests)
    hours = list(dropwhile(lambda rows: not rows, reports))
    if len(hours) < 24 <= wanted:
        raise click.ClickException(
            f"The router has {len(hours)} whole hours of history. Advice needs a day, and a week "
            f"is better. For a rough answer now, give --since {min(23, len(hours) + 1)}h."
        )
    hours = hours[len(hours) % 24 :] if wanted >= 24 else hours
    first = numbers.stop - len(hours)
    named, jobs = {row.group["job"] for rows in hours for row in rows} - {""}, {}
    for job in client.list_jobs() if named else ():
        if job.id in named:
            jobs[job.id] = job
        if len(jobs) == len(named):
            break
    return Past(first, hours, jobs)


def work_of(row: ReportRow) -> Work:
    return Work(row.requests, row.prompt_tokens, row.completion_tokens)


def demand_of(past: Past, chip_of: Mapping[str, str], deadline: float) -> History:
    """The work that the pools in `chip_of` did. `deadline` is for a job that has been deleted."""
    chat, callers = [Work()] * len(past.hours), defaultdict[int, Work](Work)
    done, first_seen = defaultdict[str, Work](Work), dict[str, int]()
    for hour, row in past.served(chip_of):
        if name := row.group["job"]:
            done[name] = done[name].plus(work_of(row))
            first_seen.setdefault(name, hour)
        elif row.group["lane"] == "interactive":
            chat[hour] = chat[hour].plus(work_of(row))
        else:
            callers[hour] = callers[hour].plus(work_of(row))
    # A caller in the batch lane waits for minutes at most, so its work stays in its hour.
    jobs = [JobWork(hour, hour + 1, work) for hour, work in callers.items()]
    for name, work in done.items():
        if (job := past.jobs.get(name)) is None:
            jobs.append(JobWork(first_seen[name], first_seen[name] + deadline / HOUR, work))
            continue
        submitted = job.created_at / HOUR - past.first_hour
        due = max(submitted + 1 / HOUR, job.deadline_at / HOUR - past.first_hour)
        whole = Work().plus(work, max(1.0, lines_to_serve(job) / max(1, job.completed)))
        jobs.append(JobWork(submitted, due, whole, chip_of.get(job.pool)))
    return History(chat, jobs)
