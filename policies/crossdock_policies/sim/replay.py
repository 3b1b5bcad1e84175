"""Drives the scheduler and the engine models through a workload, event by event."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import count, islice

import msgspec

from crossdock_backends.dialects import DIALECTS, MERGED_TOKENS
from crossdock_policies.claim import Abort, Action, Claim, Progress, Start
from crossdock_policies.classify import Classifier
from crossdock_policies.deadlines.chat_forecast import HOUR
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.policy.schema import Lane, Policy, Pool
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.sim.autoscaler import Autoscaled, Autoscaler
from crossdock_policies.sim.engine import BatchingEngine, Sequence, engine_for
from crossdock_policies.sim.feeder import RESUMES, SIMULATED_MODEL, Feeder
from crossdock_policies.sim.results import (
    GOAL_SHARE,
    CallOutcome,
    Record,
    Sample,
    SimulatedEndpoint,
)
from crossdock_policies.sim.traces import BLOCK_TOKENS, TraceCall
from crossdock_policies.sim.workload import Workload
from crossdock_policies.tuning import FEED_SECONDS, LINES_PER_FEED

_SAMPLES = 240
_SCRAPE_SECONDS = 3
_FORECAST_SECONDS = 60


class _Trip(msgspec.Struct):
    """The simulator's handle on a piece of work."""

    call: TraceCall
    outcome: CallOutcome | None
    endpoint: SimulatedEndpoint | None = None
    sequence: Sequence | None = None
    started_at: float = 0.0
    first_token_at: float | None = None
    rest: TraceCall | None = None
    """The remaining work, once there is a partial answer to resume from."""
    turn: tuple[int, int] | None = None
    """The number of the call's agent run, and the call's place in that run."""


def imagined_endpoints(
    policy: Policy, counts: Mapping[str, int] | None = None
) -> list[EndpointStatus]:
    """Healthy endpoints with their dialect's features: as many as `counts` or the policy says."""
    return [
        _imagined(name, pool, number)
        for name, pool in policy.pools.items()
        for number in range((counts or {}).get(name, len(pool.endpoints)))
    ]


def _imagined(name: str, pool: Pool, number: int) -> EndpointStatus:
    features = pool.features_with(pool.engine)
    return EndpointStatus(name, f"sim://{name}/{number}", True, None, features)


class Replay:
    """One run of a workload on a simulated fleet, in virtual time."""

    def __init__(
        self,
        policy: Policy,
        workload: Workload,
        endpoints: Iterable[EndpointStatus],
        *,
        placement: Callable[[Policy, Fleet], Placement] = Placement,
        engine: Callable[[Pool], BatchingEngine] = engine_for,
        autoscaled: Mapping[str, Autoscaled] | None = None,
        tick_seconds: float = 0.1,
    ) -> None:
        """The pools in `autoscaled` begin with their `endpoints`, and then follow `/scale`."""
        if workload.jobs or workload.runs or any(call.facts is None for call in workload.calls):
            # These traces name no model, so every pool is taken to serve theirs.
            policy = policy.with_pools({name: {"models": None} for name in policy.pools})
        self._policy, self._workload = policy, workload
        self._tick_seconds = tick_seconds
        self._classifier = Classifier(policy)
        self._scheduler = Scheduler(policy, 0.0, placement)
        self._trips: dict[Claim, _Trip] = {}
        self._endpoints: dict[tuple[str, str], SimulatedEndpoint] = {}
        self._feeder = Feeder(workload.jobs, self._scheduler, self._classifier, self._carry_out)
        self._record, self._engine = Record([], jobs=self._feeder.outcomes), engine
        for status in endpoints:
            self._scheduler.endpoint_changed(self._create(status).status, 0.0)
        self._autoscalers = [
            self._autoscaler(name, settings) for name, settings in (autoscaled or {}).items()
        ]
        self._calendar: list[tuple[float, int, SimulatedEndpoint]] = []
        self._order, self._blocks = count(), count(-1, -1)
        self._now = self._sampled_at = self._leased_at = 0.0
        self._lines_since_lease = self._slow_calls = self._slow_answers = 0
        self._chat_history: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._forecast_at = 0.0
        self._turns = [(run.at, (number, 0)) for number, run in enumerate(workload.runs)]
        heapq.heapify(self._turns)

    def run(self, *, stop_on_failure: bool = False) -> Record:
        """With `stop_on_failure`, the replay ends as soon as a goal is sure to be missed."""
        calls = iter(self._workload.calls)
        call = next(calls, None)
        allowed_slow = len(self._workload.calls) * (1 - GOAL_SHARE)
        ticks = 0
        while True:
            engine_at = self._calendar[0][0] if self._calendar else math.inf
            call_at = call.at if call else math.inf
            tick_at = ticks * self._tick_seconds
            turn_at = self._turns[0][0] if self._turns else math.inf
            self._now = min(engine_at, call_at, tick_at, turn_at)
            if engine_at == self._now:
                self._advance(heapq.heappop(self._calendar)[2])
            elif call and call_at == self._now:
                self._arrive(call)
                call = next(calls, None)
            elif turn_at == self._now:
                self._take_turn(heapq.heappop(self._turns)[1])
            else:
                self._tick(whole_second=ticks % max(1, round(1 / self._tick_seconds)) == 0)
                ticks += 1
                if max(self._slow_calls, self._slow_answers) > allowed_slow:
                    self._fail("interactive")
                elif self._feeder.missed:
                    self._fail("batch")
                if stop_on_failure and self._record.failed_lane:
                    break
                if self._is_idle():
                    submit_at = self._feeder.next_submit
                    if call is None and submit_at is None and not self._turns:
                        break
                    wake_at = min(call_at, turn_at, math.inf if submit_at is None else submit_at)
                    if self._autoscalers and self._chat_history:
                        wake_at = min(wake_at, self._forecast_at)
                    # Nothing happens until then.
                    ticks = max(ticks, int(wake_at / self._tick_seconds))
        self._record.seconds = max(self._record.seconds, min(self._now, self._workload.seconds))
        return self._record

    def _is_idle(self) -> bool:
        # The lines of a job that has expired stay among the trips, but never run.
        is_busy = self._feeder.active or any(t.outcome or t.sequence for t in self._trips.values())
        return not is_busy and all(autoscaler.at_rest for autoscaler in self._autoscalers)

    def _autoscaler(self, name: str, settings: Autoscaled) -> Autoscaler:
        like = _imagined(name, self._policy.pools[name], 0)
        up = [endpoint for endpoint in self._record.endpoints if endpoint.pool == name]
        return Autoscaler(settings, like, up, self._scheduler, self._create, self._destroy)

    def _create(self, status: EndpointStatus) -> SimulatedEndpoint:
        endpoint = SimulatedEndpoint(status, self._engine(self._policy.pools[status.pool]))
        self._endpoints[status.pool, status.url] = endpoint
        self._record.endpoints.append(endpoint)
        return endpoint

    def _destroy(self, status: EndpointStatus) -> None:
        """A reclaimed endpoint goes, and its work is cut as a dropped connection would cut it."""
        self._carry_out(self._scheduler.endpoint_removed(status.pool, status.url, self._now))
        for claim in self._scheduler.work_on(status.pool, status.url):
            assert claim.slot is not None
            self._abort(claim, self._trips[claim], claim.slot.resumable or claim.stream)
            self._carry_out(self._scheduler.failed(claim, self._now, status.url))
            self._carry_out(self._scheduler.arrived(claim, self._now))
        del self._endpoints[status.pool, status.url]

    def _arrive(self, call: TraceCall) -> None:
        facts = call.facts or Facts(
            model=SIMULATED_MODEL,
            path="/v1/chat/completions",
            stream=True,
            prompt_tokens=call.prompt_tokens,
        )
        claim = self._classifier.classify(facts).claim_for(facts, call.needs, call.pool_pin)
        self._submit(claim, call)

    def _take_turn(self, turn: tuple[int, int]) -> None:
        (number, place), seconds = turn, self._workload.seconds
        claim = Claim(lane="batch", model=SIMULATED_MODEL, run=f"run-{number}", max_wait=seconds)
        self._submit(claim, self._workload.runs[number].turns[place], turn)

    def _submit(self, claim: Claim, call: TraceCall, turn: tuple[int, int] | None = None) -> None:
        claim.prompt_tokens, claim.prefix = call.prompt_tokens, call.prefix
        claim.resumes_with = RESUMES if claim.lane == "batch" else frozenset()
        outcome = CallOutcome(self._now, claim.lane)
        self._record.calls.append(outcome)
        self._trips[claim] = _Trip(call, outcome, turn=turn)
        self._carry_out(self._scheduler.arrived(claim, self._now))

    def _pause_run(self, number: int, place: int) -> None:
        run = self._workload.runs[number]
        if self._now > run.due:
            self._fail("batch")
        if place < len(run.pauses):
            heapq.heappush(self._turns, (self._now + run.pauses[place], (number, place + 1)))

    def _fail(self, lane: Lane) -> None:
        self._record.failed_lane = self._record.failed_lane or lane

    def _tick(self, whole_second: bool) -> None:
        self._feeder.tick(self._now, report_progress=whole_second)
        if self._autoscalers and self._now >= self._forecast_at:
            self._forecast_at = self._now + _FORECAST_SECONDS
            self._scheduler.forecast_chat(self._chat_history, self._now)
        for autoscaler in self._autoscalers:
            self._carry_out(autoscaler.reclaim(self._now))
            self._carry_out(autoscaler.tick(self._now))
        if whole_second and round(self._now) % _SCRAPE_SECONDS == 0:
            for (pool, url), endpoint in self._endpoints.items():
                self._scheduler.kv_usage_reported(pool, url, endpoint.engine.kv_usage)
        self._carry_out(self._scheduler.tick(self._now))
        self._lease()
        if self._now - self._sampled_at >= max(self._workload.seconds, self._now / 4) / _SAMPLES:
            self._sampled_at = self._now
            slots: dict[str, tuple[int, int]] = {}
            for load in self._scheduler.snapshot(self._now).endpoints:
                interactive, batch = slots.get(load.pool, (0, 0))
                slots[load.pool] = (interactive + load.interactive, batch + load.batch)
            left = sum(fed.outcome.lines_left for fed in self._feeder.active.values())
            self._record.samples.append(Sample(self._now, slots, left))

    def _lease(self) -> None:
        self._lines_since_lease, self._leased_at = 0, self._now
        for claim, line in self._feeder.lease(self._now):
            self._trips[claim] = _Trip(line, None)
            self._carry_out(self._scheduler.arrived(claim, self._now))

    def _advance(self, endpoint: SimulatedEndpoint) -> None:
        if endpoint.scheduled != self._now:  # the engine has changed its plans since
            return
        endpoint.scheduled = math.inf
        started, ended = endpoint.engine.advance(self._now)
        self._schedule(endpoint)
        for sequence in started:
            if sequence.claim in self._trips:
                self._first_token(sequence.claim)
        for sequence in ended:
            # It may have been preempted in this same instant.
            if sequence.claim in self._trips and self._trips[sequence.claim].sequence is sequence:
                self._finish(sequence.claim, endpoint)
        # A tick may be far longer than the router's time between feeds.
        is_due = self._now - self._leased_at >= FEED_SECONDS
        if self._lines_since_lease >= (1 if is_due else LINES_PER_FEED):
            self._lease()

    def _first_token(self, claim: Claim) -> None:
        trip = self._trips[claim]
        outcome, trip.first_token_at = trip.outcome, self._now
        if claim.stream or (claim.slot and claim.slot.resumable):
            self._scheduler.first_token(claim, self._now)
        if outcome is not None and outcome.first_token_seconds is None:
            outcome.first_token_seconds = self._now - outcome.at
            goal = self._policy.lanes.interactive.ttft_p95 or math.inf
            self._slow_calls += claim.lane == "interactive" and outcome.first_token_seconds > goal

    def _finish(self, claim: Claim, endpoint: SimulatedEndpoint) -> None:
        trip = self._trips.pop(claim)
        call, now = trip.call, self._now
        self._record.seconds = now
        self._end_attempt(trip, endpoint, (trip.rest or call).output_tokens, 1.0)
        self._carry_out(
            self._scheduler.finished(claim, now, call.prompt_tokens, call.output_tokens)
        )
        if (outcome := trip.outcome) is not None:
            endpoint.calls += 1
            if claim.lane == "interactive":
                self._chat_history[int(now // HOUR)][claim.model] += (now - trip.started_at) / HOUR
            outcome.seconds = now - outcome.at
            if call.output_tokens > 1:
                decoding = outcome.seconds - (outcome.first_token_seconds or 0.0)
                outcome.token_seconds = decoding / (call.output_tokens - 1)
                goal = self._policy.lanes.interactive.tpot_p95 or math.inf
                self._slow_answers += claim.lane == "interactive" and outcome.token_seconds > goal
            if trip.turn:
                self._pause_run(*trip.turn)
        elif claim.job is not None:
            endpoint.lines += 1
            self._lines_since_lease += 1
            self._feeder.line_done(claim.job, now)

    def _carry_out(self, actions: Iterable[Action]) -> None:
        for action in actions:
            claim = action.claim
            trip = self._trips[claim]
            if isinstance(action, Start):
                place = action.endpoint
                endpoint = trip.endpoint = self._endpoints[place.pool, place.url]
                if "resume" not in endpoint.status.features:
                    trip.rest = None
                    self._scheduler.progressed(claim, Progress(), self._now)
                trip.sequence = Sequence(trip.rest or trip.call, claim.lane == "interactive", claim)
                trip.started_at, trip.first_token_at = self._now, None
                if trip.outcome is not None:
                    trip.outcome.pool, trip.outcome.via = endpoint.pool, action.via
                endpoint.engine.submit(trip.sequence, self._now)
                self._schedule(endpoint)
            elif isinstance(action, Abort):
                self._abort(claim, trip, action.resumable)
            elif trip.outcome is not None:
                trip.outcome.pool, trip.outcome.refusal = None, action.reason
                del self._trips[claim]
                self._fail(claim.lane)

    def _abort(self, claim: Claim, trip: _Trip, resumable: bool) -> None:
        endpoint, sequence, trip.sequence = trip.endpoint, trip.sequence, None
        if endpoint is None or sequence is None:
            return
        self._record.preemptions += 1
        left = sequence.call
        written = (
            left.output_tokens if sequence.gone else endpoint.engine.abort(sequence, self._now)
        )
        self._schedule(endpoint)
        kept = max(0, min(written, left.output_tokens - 1)) if resumable else 0
        dialect = DIALECTS[self._policy.pools[endpoint.pool].engine]
        if kept and not claim.stream and dialect.resumes_by_ids:
            kept -= (kept - 1) % MERGED_TOKENS
        self._end_attempt(trip, endpoint, kept, kept / max(1, written))
        if kept > 0:
            prompt = left.prompt_tokens + kept
            known = left.prefix[: left.prompt_tokens // BLOCK_TOKENS]
            blocks = (*known, *islice(self._blocks, prompt // BLOCK_TOKENS - len(known)))
            trip.rest = TraceCall(left.at, prompt, left.output_tokens - kept, blocks)
            endpoint.engine.remember(trip.rest)
            progress = Progress(claim.kept_tokens + kept, endpoint.status.url)
            self._scheduler.progressed(claim, progress, self._now)

    def _end_attempt(
        self, trip: _Trip, endpoint: SimulatedEndpoint, tokens: int, share_kept: float
    ) -> None:
        now, prefill_seconds = self._now, (trip.first_token_at or self._now) - trip.started_at
        kept_seconds = (now - trip.started_at - prefill_seconds) * share_kept
        if trip.rest:
            endpoint.prompt_tokens += trip.rest.prompt_tokens
        elif share_kept:
            endpoint.prompt_tokens += trip.call.prompt_tokens
            kept_seconds += prefill_seconds
        endpoint.output_tokens += tokens
        endpoint.busy_until = now
        endpoint.kept_slot_seconds += kept_seconds
        endpoint.lost_slot_seconds += now - trip.started_at - kept_seconds
        endpoint.minutes_up.update(range(int(trip.started_at // 60), int(now // 60) + 1))

    def _schedule(self, endpoint: SimulatedEndpoint) -> None:
        if endpoint.engine.next_event != endpoint.scheduled:
            endpoint.scheduled = endpoint.engine.next_event
            if endpoint.scheduled < math.inf:
                heapq.heappush(self._calendar, (endpoint.scheduled, next(self._order), endpoint))
