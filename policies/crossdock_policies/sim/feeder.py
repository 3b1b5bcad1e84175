"""Plays the router's dispatcher: submits jobs, leases their lines and reports their progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from crossdock_policies.claim import Action, Claim
from crossdock_policies.classify import Classifier
from crossdock_policies.deadlines.demand import JobDemand, JobPart
from crossdock_policies.facts import Facts
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.sim.results import JobOutcome
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob

SIMULATED_MODEL = "simulated"
RESUMES = frozenset({"resume"})
"""A simulated engine that resumes at all is taken to have the token API."""
_LEASE_LINES = 64


@dataclass(slots=True)
class _Fed:
    trace: TraceJob
    outcome: JobOutcome
    demand: JobDemand
    """The job as it was submitted."""
    leased: int = 0


class Feeder:
    """The simulator's stand-in for the router's job dispatcher."""

    def __init__(
        self,
        jobs: Iterable[TraceJob],
        scheduler: Scheduler,
        classifier: Classifier,
        carry_out: Callable[[Iterable[Action]], None],
    ) -> None:
        self._scheduler, self._carry_out = scheduler, carry_out
        self._coming: deque[_Fed] = deque()
        for number, job in enumerate(sorted(jobs, key=lambda job: job.submitted)):
            lines = len(job.lines)
            prompt = sum(line.prompt_tokens for line in job.lines) / lines
            rules = classifier.classify(Facts(model=SIMULATED_MODEL, tenant=job.tenant, job=True))
            # The scheduler is not told the answers' lengths, since a router does not know them.
            part = JobPart(SIMULATED_MODEL, rules.needs, lines, lines, prompt, None, rules.pools)
            terms = job.tenant, job.deadline, rules.eval, job.pool_pin
            demand = JobDemand(f"job-{number}", *terms, paused=False, parts=(part,))
            outcome = JobOutcome(job.submitted, job.deadline, lines, lines)
            self._coming.append(_Fed(job, outcome, demand))
        self.outcomes = [fed.outcome for fed in self._coming]
        self.active: dict[str, _Fed] = {}
        self.missed = 0

    @property
    def next_submit(self) -> float | None:
        return self._coming[0].trace.submitted if self._coming else None

    def tick(self, now: float, report_progress: bool) -> None:
        while self._coming and self._coming[0].trace.submitted <= now:
            fed = self._coming.popleft()
            self.active[fed.demand.id] = fed
            self._report(fed, now)
        for name, fed in list(self.active.items()) if report_progress else ():
            if now > fed.trace.deadline:  # it expires, as it would in the router
                self.missed += 1
                self._end(name, now)
            else:
                self._report(fed, now)

    def lease(self, now: float) -> Iterator[tuple[Claim, TraceCall]]:
        """Yields ranges of lines from the job that the scheduler wants most, while it wants any."""
        while self.active and (wanted := self._scheduler.wanted_lines(now)):
            fed = self.active[wanted[0][0]]
            lines = fed.trace.lines[fed.leased : fed.leased + _LEASE_LINES]
            fed.leased += len(lines)
            self._report(fed, now)
            kind = replace(fed.demand.kind_of(fed.demand.parts[0]), resumes_with=RESUMES)
            for line in lines:
                yield replace(kind, prompt_tokens=line.prompt_tokens, prefix=line.prefix), line

    def line_done(self, name: str, now: float) -> None:
        fed = self.active.get(name)
        if fed is not None and now <= fed.trace.deadline:
            fed.outcome.lines_left -= 1
            if not fed.outcome.lines_left:
                fed.outcome.finished = now
                self._end(name, now)

    def _report(self, fed: _Fed, now: float) -> None:
        left, unleased = fed.outcome.lines_left, fed.outcome.lines - fed.leased
        part = replace(fed.demand.parts[0], lines_left=left, lines_unleased=unleased)
        self._carry_out(self._scheduler.job_changed(replace(fed.demand, parts=(part,)), now))

    def _end(self, name: str, now: float) -> None:
        del self.active[name]
        self._carry_out(self._scheduler.job_removed(name, now))
