"""Who holds each endpoint's cache: the runs that it has admitted, and other batch work.

An agent's call repeats nearly all of the one before. If more runs take turns than the cache holds,
every call is read from its start, so some runs wait until others have ended. Job lines that share a
long prefix are a run too, which ends with its last line.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2s
from typing import NamedTuple

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, expected_output
from crossdock_policies.fleet.pools import EndpointState
from crossdock_policies.fleet.speed import Ratio


class SharedRun(NamedTuple):
    """What replicas tell each other of an admitted run."""

    tenant: str
    key: str
    pool: str
    url: str
    tokens: int
    quiet_seconds: float


@dataclass(slots=True, eq=False)
class Run:
    tenant: str
    key: str
    of_lines: bool
    quiet_since: float
    tokens: float = 0.0
    tokens_per_estimate: float = 1.0
    calls: int = 0
    """Running or waiting."""
    home: EndpointState | None = None
    """The endpoint that has admitted it."""
    last_url: str | None = None
    pause: Ratio = field(default_factory=Ratio)
    admitted_at: float | None = None
    """Until the endpoint has read its context."""
    gave_way: bool = False
    """It has lost its place, so it waits ahead of new runs."""
    overdue: bool = False
    """It has waited so long that it takes the place of the runs that were admitted first."""


@dataclass(slots=True)
class _Cache:
    runs: dict[Run, None] = field(default_factory=dict)
    """Agents' runs, in the order of their admission."""
    run_tokens: float = 0.0
    line_tokens: float = 0.0
    returning: dict[Run, float] = field(default_factory=dict)
    """Runs whose next call is expected, and until when a slot is kept for it."""


class Runs:
    def __init__(self) -> None:
        self._by_tenant: dict[str, OrderedDict[str, Run]] = defaultdict(OrderedDict)
        self._of_work: dict[Claim, Run] = {}
        self._caches: dict[EndpointState, _Cache] = defaultdict(_Cache)
        self._held: dict[Claim, float] = {}
        self._pause = Ratio()
        self._cold_read = Ratio()
        """The time to a first token for a run that was just admitted, and so has nothing cached."""

    def of(self, claim: Claim) -> Run | None:
        return self._of_work.get(claim) if claim.run else None

    def arrived(self, claim: Claim, now: float) -> None:
        assert claim.run is not None
        run = self._of_work[claim] = self._find(claim.tenant, claim.run, claim.job is not None, now)
        if not run.calls and run.last_url and not run.of_lines:
            for pauses in (run.pause, self._pause):
                pauses.add(min(now - run.quiet_since, tuning.LONGEST_QUIET_SECONDS))
        run.calls += 1
        claim.last_url = claim.last_url or run.last_url
        if claim.lane == "interactive":
            self.leave(run)
            return
        size = (
            claim.shared_tokens if run.of_lines else claim.prompt_tokens * run.tokens_per_estimate
        )
        self._resize(run, max(size, run.tokens) if run.calls > 1 else size)
        if (home := run.home) and not run.of_lines:
            cache = self._caches[home]
            while cache.run_tokens > self._room_for_runs(home) and len(cache.runs) > 1:
                self._give_way(next(reversed(cache.runs)))

    def fits(self, claim: Claim, endpoint: EndpointState) -> bool:
        """Each of runs and lines can have the whole cache, and neither can shut the other out."""
        run, cache = self.of(claim), self._caches[endpoint]
        if claim.job and cache.returning:
            most = max(1, int(endpoint.limit * tuning.KEPT_FOR_RUNS))
            if endpoint.running + min(len(cache.returning), most) >= endpoint.limit:
                return False
        if endpoint.cache_tokens is None:
            return True
        if run and not run.of_lines:
            room = self._room_for_runs(endpoint) * tuning.ADMIT_RUNS_BELOW - cache.run_tokens
            return run.home is endpoint or run.overdue or not cache.runs or run.tokens <= room
        size = _own_tokens(claim, endpoint) + (run.tokens if run and run.home is None else 0)
        least = endpoint.cache_tokens * tuning.CACHE_FOR_LINES
        room = max(endpoint.cache_tokens - cache.run_tokens, least) * endpoint.replica_share
        room -= endpoint.call_tokens * tuning.CACHE_FOR_CALLS
        return cache.line_tokens < 1 or cache.line_tokens + size <= room

    def is_crowded(self, endpoint: EndpointState, now: float) -> bool:
        """Lines count as long as they were expected to get, or as they have probably become."""
        cache = self._caches[endpoint]
        apart = (slot for slot in endpoint.preemptible if not slot.claim.run)
        lines = sum(slot.probably_cached(now) for slot in apart)
        own = max(cache.line_tokens, lines) + endpoint.call_tokens
        size = endpoint.cache_tokens or math.inf
        return own > (size * tuning.CROWDED_ABOVE - cache.run_tokens) * endpoint.replica_share

    def started(self, claim: Claim, endpoint: EndpointState, now: float) -> None:
        run = self.of(claim)
        if claim.lane == "batch" and (run is None or run.of_lines):
            self._held[claim] = _own_tokens(claim, endpoint)
            self._caches[endpoint].line_tokens += self._held[claim]
        if run is None:
            return
        run.last_url = endpoint.url
        if claim.lane == "batch" and run.home is not endpoint:
            cache = self._caches[endpoint]
            room = self._room_for_runs(endpoint) * tuning.ADMIT_RUNS_BELOW - run.tokens
            while run.overdue and cache.runs and cache.run_tokens > room:
                self.leave(_first_to_go(cache, run))
            self._admit(run, endpoint)
            run.admitted_at = now
        self._caches[endpoint].returning.pop(run, None)

    def first_token(self, claim: Claim, now: float) -> None:
        if run := self.of(claim):
            self._was_read(run, now)

    def stopped(self, claim: Claim, endpoint: EndpointState) -> None:
        if (tokens := self._held.pop(claim, None)) is not None:
            self._caches[endpoint].line_tokens -= tokens

    def finished(self, claim: Claim, prompt_tokens: int, output_tokens: int, now: float) -> None:
        run = self._of_work.pop(claim)
        run.calls, run.quiet_since = run.calls - 1, now
        if run.of_lines:
            if not run.calls:
                self._forget(run)
        elif prompt_tokens:
            self._was_read(run, now)
            run.tokens_per_estimate = prompt_tokens / max(1, claim.prompt_tokens)
            self._resize(run, prompt_tokens + output_tokens)
            if run.home and not run.calls and (run.pause.value or 0) < tuning.KEEP_SLOT_SECONDS:
                self._caches[run.home].returning[run] = now + tuning.KEEP_SLOT_SECONDS

    def leave(self, run: Run) -> None:
        if home := run.home:
            self._count(run, -run.tokens)
            self._caches[home].runs.pop(run, None)
            self._caches[home].returning.pop(run, None)
            run.home = None

    def tick(self, now: float) -> None:
        wanted = any(
            run.home is None and claim.lane == "batch" and not run.of_lines
            for claim, run in self._of_work.items()
        )
        for endpoint, cache in list(self._caches.items()):
            if cache.returning:
                cache.returning = {run: end for run, end in cache.returning.items() if end > now}
            is_reading = any(run.calls and run.admitted_at is not None for run in cache.runs)
            could_read = wanted and endpoint.cache_tokens and not is_reading
            for run in [run for run in cache.runs if not run.calls]:
                if now - run.quiet_since > self._patience_with(run, bool(could_read)):
                    self._give_way(run)
            if not cache.runs and cache.line_tokens < 1:
                del self._caches[endpoint]

    def shared(self, now: float) -> list[SharedRun]:
        return [
            SharedRun(run.tenant, run.key, e.pool, e.url, int(run.tokens), quiet)
            for e, cache in self._caches.items()
            for run in cache.runs
            for quiet in [0.0 if run.calls else now - run.quiet_since]
        ]

    def adopt(self, shared: SharedRun, endpoint: EndpointState, now: float) -> None:
        """Takes another replica's word for a run that it has seen more lately."""
        seen = now - shared.quiet_seconds
        run = self._find(shared.tenant, shared.key, False, seen)
        if not run.calls and (
            run.last_url is None or seen > run.quiet_since + tuning.REPORT_SECONDS
        ):
            run.quiet_since, run.last_url = seen, endpoint.url
            self._resize(run, shared.tokens)
            if run.home is not endpoint:
                self._admit(run, endpoint)

    def _find(self, tenant: str, key: str, of_lines: bool, now: float) -> Run:
        known = self._by_tenant[tenant]
        if key in known:
            known.move_to_end(key)
            return known[key]
        if len(known) >= tuning.MOST_RUNS_PER_TENANT and (
            oldest := next((run for run in known.values() if not run.calls), None)
        ):
            self._forget(oldest)
        run = known[key] = Run(tenant, key, of_lines, now)
        return run

    def _was_read(self, run: Run, now: float) -> None:
        if run.admitted_at is not None and not run.of_lines:
            self._cold_read.add(now - run.admitted_at)
        run.admitted_at = None

    def _give_way(self, run: Run) -> None:
        self.leave(run)
        run.gave_way = True

    def _forget(self, run: Run) -> None:
        self.leave(run)
        del self._by_tenant[run.tenant][run.key]

    def _admit(self, run: Run, endpoint: EndpointState) -> None:
        self.leave(run)
        run.home, run.overdue, run.gave_way = endpoint, False, False
        self._count(run, run.tokens)
        if not run.of_lines:
            self._caches[endpoint].runs[run] = None

    def _resize(self, run: Run, tokens: float) -> None:
        self._count(run, tokens - run.tokens)
        run.tokens = tokens

    def _count(self, run: Run, tokens: float) -> None:
        if run.home and run.of_lines:
            self._caches[run.home].line_tokens += tokens
        elif run.home:
            self._caches[run.home].run_tokens += tokens

    def _room_for_runs(self, endpoint: EndpointState) -> float:
        size = endpoint.cache_tokens or float("inf")
        return size - min(self._caches[endpoint].line_tokens, size * tuning.CACHE_FOR_LINES)

    def _patience_with(self, run: Run, could_read_another: bool) -> float:
        """No run says that it has ended, so one that is quiet for longer than usual has."""
        usual = max(run.pause.value or 0.0, self._pause.value or 0.0)
        patience = max(usual * tuning.QUIET_PAUSES, tuning.KEEP_SLOT_SECONDS)
        if could_read_another and self._cold_read.value:
            patience = min(patience, self._cold_read.value * tuning.QUIET_READS)
        return min(patience, tuning.LONGEST_QUIET_SECONDS)


def agreed_endpoint(key: str, endpoints: Iterable[EndpointState]) -> EndpointState | None:
    """The one that every replica would pick for a run, with no word between them."""
    return max(endpoints, key=lambda e: blake2s(f"{key} {e.url}".encode()).digest(), default=None)


def _first_to_go(cache: _Cache, newcomer: Run) -> Run:
    """Of the tenant that holds most, so that a short deadline takes no other tenant's part."""
    held: dict[str, float] = defaultdict(float)
    for run in (*cache.runs, newcomer):
        held[run.tenant] += run.tokens
    return max(cache.runs, key=lambda run: held[run.tenant])


def _own_tokens(claim: Claim, endpoint: EndpointState) -> float:
    """Reasoning lines write many times the usual answer."""
    seen = endpoint.group.pool.speed(claim.model).line_output.value if claim.job else None
    seen = min(seen or 0.0, claim.max_tokens or math.inf)
    output = max(claim.kept_tokens, seen, expected_output(claim.max_tokens)) * claim.sequences
    return claim.prompt_tokens - claim.shared_tokens + output
