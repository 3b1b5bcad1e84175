"""What a replay runs: calls as they arrived, and jobs with deadlines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import msgspec

from crossdock_policies.sim.recorded import LineOf
from crossdock_policies.sim.traces import TraceCall


@dataclass(frozen=True, slots=True)
class TraceJob:
    """A job to replay, with its times in seconds from the start."""

    submitted: float
    deadline: float
    lines: Sequence[TraceCall]
    tenant: str = ""
    pool_pin: str | None = None


@dataclass(frozen=True, slots=True)
class TraceRun:
    """An agent in the batch lane. Each further call follows a pause after the last answer."""

    at: float
    turns: Sequence[TraceCall]
    pauses: Sequence[float]
    due: float = math.inf
    """The deadline of the run's last answer. Its calls never time out in the queue."""


@dataclass(frozen=True, slots=True)
class Workload:
    """The calls, jobs and agent runs of one replay."""

    calls: Sequence[TraceCall] = ()
    jobs: Sequence[TraceJob] = field(default=())
    seconds: float = 0.0
    """The time that the traces cover."""
    runs: Sequence[TraceRun] = ()


def build_workload(
    calls: Sequence[TraceCall],
    lines: Sequence[TraceCall],
    *,
    job_every: float,
    deadline: float,
    load: float = 1.0,
    keep_up: bool = False,
) -> Workload:
    """Cut `lines` into one job for each `job_every` seconds, submitted when that period starts.

    `load` plays the traces that many times faster. With `keep_up`, no job is due after its traces
    end, so a fleet cannot look big enough by using the quiet time that follows them. A line that
    names its job, as an exported one does, keeps that job and its deadline.
    """
    if load != 1:
        calls = [msgspec.structs.replace(call, at=call.at / load) for call in calls]
        lines = [msgspec.structs.replace(line, at=line.at / load) for line in lines]
    seconds = max((trace[-1].at for trace in (calls, lines) if trace), default=0.0)
    named: dict[LineOf, list[TraceCall]] = {}
    for line in (*calls, *lines):
        if line.job:
            named.setdefault(line.job, []).append(line)
    jobs = [
        TraceJob(own[0].at, own[0].at + job.deadline_seconds / load, own, "", own[0].pool_pin)
        for job, own in named.items()
    ]
    calls, lines = ([each for each in trace if not each.job] for trace in (calls, lines))
    for period, members in groupby(lines, key=lambda line: line.at // job_every):
        submitted = period * job_every
        due = submitted + deadline
        if keep_up:
            due = min(due, max(seconds, submitted + job_every))
        jobs.append(TraceJob(submitted, due, list(members)))
    return Workload(calls, jobs, seconds)
