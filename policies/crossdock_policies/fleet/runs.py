"""Admits agent runs and job lines to each endpoint's KV cache.

An agent's call repeats nearly all of the one before. If more runs take turns than the cache holds,
every call is prefilled from its start. So a run that does not fit waits, but only while its wait
saves more time than it costs. The router counts these contexts itself, because an engine's gauge
calls an idle context free. Job lines that share a long prefix are a run too, which ends with its
last line.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from hashlib import blake2s
from typing import NamedTuple

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.prefill import PrefillQueue, learn_prefill, seconds_per_prompt_token
from crossdock_policies.fleet.speed import Ratio


class SharedRun(NamedTuple):
    """What replicas tell each other of an admitted run."""

    tenant: str
    key: str
    pool: str
    url: str
    tokens: int
    idle_seconds: float


@dataclass(slots=True, eq=False)
class Run:
    """The calls of one agent, or the lines of a job that share a prefix."""

    tenant: str
    key: str
    of_lines: bool
    idle_since: float
    tokens: float = 0.0
    tokens_per_estimate: float = 1.0
    calls: int = 0
    """Its calls that run or wait."""
    endpoint: EndpointState | None = None
    """The endpoint that has admitted it."""
    last_url: str | None = None
    pause: Ratio = field(default_factory=Ratio)
    cached_tokens: float = 0.0
    """The part of its context that its endpoint has prefilled."""
    was_evicted: bool = False
    """It has lost its place in a cache, so it waits ahead of new runs."""
    overdue: bool = False
    """It has waited so long that it evicts other runs, whatever that costs."""


@dataclass(slots=True)
class _Cache:
    runs: dict[Run, None] = field(default_factory=dict)
    """Agents' runs, in the order of their admission."""
    run_tokens: float = 0.0
    prefix_tokens: float = 0.0
    """The prefixes that job lines share."""
    returning: dict[Run, float] = field(default_factory=dict)
    """Runs whose next call is expected, and until when a slot is kept for it."""
    prefills: PrefillQueue = field(default_factory=PrefillQueue)


class Runs:
    """All known runs, and what each endpoint's KV cache holds of them."""

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        self._weight_of = weight_of
        """The tenants' weights, by which they share each KV cache."""
        self._by_tenant: dict[str, OrderedDict[str, Run]] = defaultdict(OrderedDict)
        self._caches: dict[EndpointState, _Cache] = defaultdict(_Cache)
        self._pause = Ratio()
        self._waiting = 0
        """The calls of runs that waited for admission at the last tick."""
        self._now = 0.0
        """The time of the latest event, since filters are not given the time."""

    def arrived(self, claim: Claim, now: float) -> None:
        assert claim.run is not None
        self._now = now
        run = claim.run_state = self._find(claim.tenant, claim.run, claim.job is not None, now)
        if not run.calls and run.last_url and not run.of_lines:
            for pauses in (run.pause, self._pause):
                pauses.add(min(now - run.idle_since, tuning.MAX_RUN_PAUSE_SECONDS))
        run.calls += 1
        claim.last_url = claim.last_url or run.last_url
        if claim.lane == "interactive":
            self.leave(run)
            return
        size = (
            claim.shared_tokens if run.of_lines else claim.prompt_tokens * run.tokens_per_estimate
        )
        self._resize(run, max(size, run.tokens) if run.calls > 1 else size)
        if (endpoint := run.endpoint) and not run.of_lines:
            cache = self._caches[endpoint]
            while cache.run_tokens > self._tokens_for_runs(endpoint) and len(cache.runs) > 1:
                self._evict(self._first_to_evict(reversed(cache.runs), cache.runs))

    def fits(self, claim: Claim, endpoint: EndpointState) -> bool:
        """Each of runs and lines can have the whole cache, and neither can shut the other out."""
        run, size = claim.run_state, endpoint.cache_tokens
        if run and run.endpoint not in (None, endpoint):
            return False
        if size is None:
            return True
        cache, load = self._caches[endpoint], endpoint.load
        if run and not run.of_lines:
            capacity = self._tokens_for_runs(endpoint)
            if run.endpoint or run.overdue or not cache.runs:
                return True
            return (
                run.tokens <= capacity - cache.run_tokens
                or self._eviction_pays(claim, endpoint, capacity - run.tokens)
                or self._is_due(run, cache, capacity)
            )
        if not load.line_tokens:
            return True  # one line may always run, so that no job starves
        lines = load.line_tokens + cache.prefix_tokens
        needed = endpoint.line_tokens_for(claim) + (run.tokens if run and not run.endpoint else 0)
        # The gauge sees other replicas and answers that outgrew their estimate, but it does not
        # see how far running answers will still grow. So a line must fit by both counts.
        allowed = max(size - cache.run_tokens, size * self._share_of_lines(cache, [claim.tenant]))
        allowed = allowed * endpoint.replica_share - load.call_tokens * tuning.KV_PER_CALL_PROMPT
        return lines + needed <= allowed and (endpoint.kv_tokens or 0) + needed <= size

    def returning_to(self, endpoint: EndpointState) -> int:
        """The runs whose next call is expected there at any moment."""
        return len(cache.returning) if (cache := self._caches.get(endpoint)) else 0

    def started(self, claim: Claim, run: Run, endpoint: EndpointState, now: float) -> None:
        run.last_url, cache = endpoint.url, self._caches[endpoint]
        if claim.lane == "batch" and run.endpoint is not endpoint:
            allowed = self._tokens_for_runs(endpoint) - run.tokens
            while not run.of_lines and cache.runs and cache.run_tokens > allowed:
                self._evict(self._first_to_evict(cache.runs, [*cache.runs, run]))
            self._admit(run, endpoint)
        cache.returning.pop(run, None)
        if (slot := claim.slot) and run.endpoint and not run.of_lines:
            # A context that has shrunk was compacted, so little of it is cached.
            cached = run.cached_tokens if run.cached_tokens <= run.tokens else 0.0
            slot.uncached_tokens, run.cached_tokens = max(1.0, run.tokens - cached), run.tokens
            cache.prefills.add(slot, now)

    def finished(
        self, claim: Claim, run: Run, prompt_tokens: int, output_tokens: int, now: float
    ) -> None:
        run.calls, run.idle_since, claim.run_state = run.calls - 1, now, None
        self._now = now
        if run.of_lines:
            if not run.calls:
                self._forget(run)
        elif prompt_tokens:
            if claim.slot:
                learn_prefill(claim.slot, output_tokens, now)
            run.tokens_per_estimate = prompt_tokens / max(1, claim.prompt_tokens)
            run.cached_tokens = prompt_tokens
            self._resize(run, prompt_tokens + output_tokens)
            if run.endpoint and not run.calls and (run.pause.value or 0) < tuning.KEEP_SLOT_SECONDS:
                self._caches[run.endpoint].returning[run] = now + tuning.KEEP_SLOT_SECONDS

    def leave(self, run: Run) -> None:
        if endpoint := run.endpoint:
            self._count(run, -run.tokens)
            self._caches[endpoint].runs.pop(run, None)
            self._caches[endpoint].returning.pop(run, None)
            run.endpoint = None

    def tick(self, now: float, waiting: int) -> None:
        self._now, self._waiting = now, waiting
        for endpoint, cache in list(self._caches.items()):
            if cache.returning:
                cache.returning = {run: end for run, end in cache.returning.items() if end > now}
            for run in [run for run in cache.runs if not run.calls]:
                if now - run.idle_since > self._idle_timeout(run):
                    self._evict(run)
            if not cache.runs and cache.prefix_tokens < 1:
                del self._caches[endpoint]

    def shared(self, now: float) -> list[SharedRun]:
        return [
            SharedRun(run.tenant, run.key, e.pool, e.url, int(run.tokens), idle)
            for e, cache in self._caches.items()
            for run in cache.runs
            for idle in [0.0 if run.calls else now - run.idle_since]
        ]

    def adopt(self, shared: SharedRun, endpoint: EndpointState, now: float) -> None:
        """Takes another replica's word for a run that it has seen more lately."""
        seen = now - shared.idle_seconds
        run = self._find(shared.tenant, shared.key, False, seen)
        is_news = run.last_url is None or seen > run.idle_since + 2 * tuning.PLAN_SECONDS
        if is_news and not run.calls:
            run.idle_since, run.last_url = seen, endpoint.url
            self._resize(run, shared.tokens)
            if run.endpoint is not endpoint:
                self._admit(run, endpoint)

    def _find(self, tenant: str, key: str, of_lines: bool, now: float) -> Run:
        known = self._by_tenant[tenant]
        if key in known:
            known.move_to_end(key)
            return known[key]
        if len(known) >= capacity.MAX_RUNS_PER_TENANT and (
            oldest := next((run for run in known.values() if not run.calls), None)
        ):
            self._forget(oldest)
        run = known[key] = Run(tenant, key, of_lines, now)
        return run

    def _evict(self, run: Run) -> None:
        self.leave(run)
        run.was_evicted = True

    def _forget(self, run: Run) -> None:
        self.leave(run)
        del self._by_tenant[run.tenant][run.key]

    def _admit(self, run: Run, endpoint: EndpointState) -> None:
        self.leave(run)
        run.endpoint, run.overdue, run.was_evicted = endpoint, False, False
        run.cached_tokens = 0.0
        self._count(run, run.tokens)
        if not run.of_lines:
            self._caches[endpoint].runs[run] = None

    def _resize(self, run: Run, tokens: float) -> None:
        self._count(run, tokens - run.tokens)
        run.tokens = tokens

    def _count(self, run: Run, tokens: float) -> None:
        if run.endpoint and run.of_lines:
            self._caches[run.endpoint].prefix_tokens += tokens
        elif run.endpoint:
            self._caches[run.endpoint].run_tokens += tokens

    def _tokens_for_runs(self, endpoint: EndpointState) -> float:
        size, cache = endpoint.cache_tokens or math.inf, self._caches[endpoint]
        lines = endpoint.load.line_tokens + cache.prefix_tokens
        if lines > size * tuning.MINORITY_SHARE:
            owners = {slot.claim.tenant for slot in endpoint.slots if slot.line_tokens}
            lines = min(lines, size * self._share_of_lines(cache, owners))
        return size - lines

    def _share_of_lines(self, cache: _Cache, owners: Collection[str]) -> float:
        """Returns the share of the cache that these tenants' job lines keep beside agents' runs."""
        with_runs = {run.tenant for run in cache.runs}
        without = self._total_weight(set(owners) - with_runs)
        fair = without / (without + self._total_weight(with_runs)) if with_runs else 0.0
        return max(tuning.MINORITY_SHARE, fair)

    def _is_due(self, run: Run, cache: _Cache, capacity: float) -> bool:
        """Whether a run fits in its tenant's share of a cache that other tenants have filled."""
        total = self._total_weight({run.tenant, *(other.tenant for other in cache.runs)})
        held = sum(other.tokens for other in cache.runs if other.tenant == run.tenant)
        return held + run.tokens <= capacity * self._weight_of(run.tenant) / total

    def _eviction_pays(self, claim: Claim, endpoint: EndpointState, max_kept_tokens: float) -> bool:
        """Whether the contexts that are worth keeping leave enough of the cache for another run.

        Keeping a context saves one prefill, which would delay the runs that wait. It costs one of
        those runs the time until the context is used again.
        """
        cache = self._caches[endpoint]
        if endpoint.load.prefill_tokens or not cache.prefills.is_empty(self._now):
            return False  # the run would only wait inside the engine, ahead of cached calls
        delayed = tuning.DELAYED_BY_PREFILL * max(1, self._waiting) / max(1, endpoint.group.up)
        saved_per_token = delayed * seconds_per_prompt_token(endpoint.group.pool.speed(claim.model))
        kept = sum(r.tokens for r in cache.runs if r.tokens * saved_per_token > self._absence(r))
        return not kept or kept <= max_kept_tokens

    def _absence(self, run: Run) -> float:
        """Returns the expected seconds until a run's next call. A long pause tends to go on."""
        return (self._pause.value or 0.0) + (0.0 if run.calls else self._now - run.idle_since)

    def _first_to_evict(self, runs: Iterable[Run], counted: Iterable[Run]) -> Run:
        """Returns the longest idle run of the tenant whose `counted` runs most exceed its share."""
        held: dict[str, float] = defaultdict(float)
        for run in counted:
            held[run.tenant] += run.tokens / self._weight_of(run.tenant)
        return max(runs, key=lambda r: (held[r.tenant], -math.inf if r.calls else -r.idle_since))

    def _total_weight(self, tenants: Iterable[str]) -> float:
        return sum(map(self._weight_of, tenants))

    def _idle_timeout(self, run: Run) -> float:
        """No run says that it has ended, so one that is idle for longer than usual has."""
        usual = max(run.pause.value or 0.0, self._pause.value or 0.0)
        # Pauses are taken to be exponential, so their standard deviation equals their mean.
        seconds = max(usual * (1 + tuning.P95_DEVIATIONS), tuning.KEEP_SLOT_SECONDS)
        return min(seconds, tuning.MAX_RUN_PAUSE_SECONDS)


def agreed_endpoint(key: str, endpoints: Iterable[EndpointState]) -> EndpointState | None:
    """The endpoint that every replica picks for a run, by rendezvous hashing."""
    return max(endpoints, key=lambda e: blake2s(f"{key} {e.url}".encode()).digest(), default=None)
