"""Builds a day of chat, jobs and agent runs from a few numbers. The day begins at 08:00."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from crossdock_policies.sim.traces import BLOCK_TOKENS, TraceCall
from crossdock_policies.sim.workload import TraceJob, TraceRun, Workload

DAY_SECONDS = 86_400.0
FIRST_HOUR = 8
OFFICE_DAY = (10, 15, 19, 20, 16, 17, 19, 18, 15, 12, 10, 9, 9, 8, 7, 5, 4, 3, 3, 3, 3, 4, 5, 7)
"""Chat's relative rate in each hour. The peak is twice the mean."""

_JOB_HOURS = (1, 4, 7, 10)
_RUNS_DUE_IF_BY = 14 / 24
_MIN_DAY_SECONDS = 1200.0
_MIN_JOB_SECONDS = 600.0
_PEAK_SECONDS = 240.0
_SIGMA = 0.7
_MAX_OVER_MEAN = 4.0
"""Lengths are log-normal with _SIGMA, and capped at about this many times their mean."""


@dataclass(frozen=True, slots=True)
class DayLoad:
    """The amount of chat, job and agent work in a day. Lengths are means, in tokens."""

    calls_per_second: float
    """Chat's mean rate over the day."""
    prompt_tokens: int = 1200
    output_tokens: int = 300
    job_lines: int = 0
    """The day's job lines, submitted as four jobs at 09:00, 12:00, 15:00 and 18:00."""
    line_prompt_tokens: int = 1000
    line_output_tokens: int = 2000
    due_seconds: float | None = None
    """Each job's deadline, counted from its submission. All jobs are due by 08:00 at the latest."""
    agent_runs: int = 0
    """The day's agent runs, which arrive by `shape`. Runs begun before 22:00 are due by 08:00."""
    turns: int = 10
    run_prompt_tokens: int = 4000
    """The prompt of a run's first call. Each later call adds an answer and a tool's result."""
    turn_output_tokens: int = 150
    tool_tokens: int = 500
    pause_seconds: float = 3.0
    shape: Sequence[float] = OFFICE_DAY
    """Relative rates in equal parts of the day."""
    seed: int = 1

    @property
    def short_day_seconds(self) -> float:
        """The shortest day in which a job still lasts several times as long as one of its lines."""
        window = min(self.due_seconds or math.inf, DAY_SECONDS - _JOB_HOURS[-1] * 3600)
        line = (
            _MIN_JOB_SECONDS * max(1.0, self.line_output_tokens / 2000) if self.job_lines else 0.0
        )
        return min(DAY_SECONDS, max(_MIN_DAY_SECONDS, DAY_SECONDS * line / window))


def build_day(load: DayLoad, seconds: float = DAY_SECONDS) -> Workload:
    """A day's workload. A shorter day has the same rates, and so fewer calls and lines."""
    rng, part = random.Random(load.seed), seconds / DAY_SECONDS
    calls = [
        TraceCall(at, _length(rng, load.prompt_tokens), _length(rng, load.output_tokens))
        for at in _arrivals(rng, load.calls_per_second, load.shape, seconds)
    ]
    blocks = count(1)
    starts = _arrivals(rng, load.agent_runs / DAY_SECONDS, load.shape, seconds)
    runs = [_run(rng, load, at, seconds, blocks) for at in starts]
    jobs = [_job(rng, load, hour * 3600, part) for hour in _JOB_HOURS if load.job_lines]
    return Workload(calls, jobs, seconds, runs)


def build_peak(load: DayLoad) -> Workload:
    """Chat alone at its busiest rate. A short day's peak is over before a queue can grow."""
    rate = load.calls_per_second * max(load.shape) * len(load.shape) / sum(load.shape)
    chat = replace(load, calls_per_second=rate, shape=(1,), job_lines=0, agent_runs=0)
    return build_day(chat, _PEAK_SECONDS)


def _arrivals(
    rng: random.Random, mean_rate: float, shape: Sequence[float], seconds: float
) -> Iterator[float]:
    step, scale = seconds / len(shape), mean_rate * len(shape) / sum(shape)
    for index, weight in enumerate(shape):
        at, rate = index * step, weight * scale
        while rate and (at := at + rng.expovariate(rate)) < (index + 1) * step:
            yield at


def _length(rng: random.Random, mean: float) -> int:
    factor = min(_MAX_OVER_MEAN, rng.lognormvariate(-(_SIGMA**2) / 2, _SIGMA))
    return max(1, round(mean * factor * 1.014))  # which makes up for the cut


def _job(rng: random.Random, load: DayLoad, submitted: float, part: float) -> TraceJob:
    lines = [
        TraceCall(0, _length(rng, load.line_prompt_tokens), _length(rng, load.line_output_tokens))
        for _ in range(math.ceil(load.job_lines * part / len(_JOB_HOURS)))
    ]
    if part < 1:
        # Waiting for one last long line takes minutes of a real day, but hours of a short one.
        lines.sort(key=lambda line: -min(line.output_tokens, load.line_output_tokens))
    due = min(DAY_SECONDS, submitted + (load.due_seconds or math.inf))
    return TraceJob(submitted * part, due * part, lines)


def _run(
    rng: random.Random, load: DayLoad, at: float, seconds: float, blocks: Iterator[int]
) -> TraceRun:
    prompt, turns = _length(rng, load.run_prompt_tokens), []
    prefix: tuple[int, ...] = ()
    for _ in range(load.turns):
        prefix += tuple(islice(blocks, prompt // BLOCK_TOKENS - len(prefix)))
        output = _length(rng, load.turn_output_tokens)
        turns.append(TraceCall(at, prompt, output, prefix))
        prompt += output + _length(rng, load.tool_tokens)
    pauses = [load.pause_seconds * rng.expovariate(1) for _ in turns[1:]]
    return TraceRun(at, turns, pauses, seconds if at < seconds * _RUNS_DUE_IF_BY else math.inf)
