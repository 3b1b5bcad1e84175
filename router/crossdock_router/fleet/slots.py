"""The only driver of the scheduler: gives it events and the time, and carries out its actions."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from crossdock_backends.dialects import PLAIN_CHAT, TOKEN_API
from crossdock_backends.exchange import Exchange
from crossdock_backends.failures import Stalled
from crossdock_policies.claim import Abort, Action, Claim, Progress, Start
from crossdock_policies.deadlines.chat_forecast import ChatHistory
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan
from crossdock_policies.deadlines.scaling import ScaleStatus, SharedScale, Shortage
from crossdock_policies.fleet.endpoints import Drain, Slot
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import SharedRun
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.budgets import Usage
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.scheduler.snapshot import Snapshot
from crossdock_policies.scheduler.stalls import Stall
from crossdock_policies.tuning import SchedulerTimings
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import Endpoint
from crossdock_router.store import clock

TICK_SECONDS = 0.1

_REFUSALS = {
    "unknown_model": "model_not_found",
    "not_allowed": "permission_denied",
    "timeout": "queue_timeout",
}


def refusal(reason: str, message: str, retry_after: float | None = None) -> RouterError:
    return RouterError(_REFUSALS.get(reason, reason), message, retry_after=retry_after)


class Preempted(Exception):
    """An interactive call took the slot. The work is back in the queue."""


class Moved(Preempted):
    """The endpoint is terminating. The call keeps its slot until it asks for another."""


class Reservation(msgspec.Struct, eq=False):
    """A task's handle on its claim: it sends the claim's events, and waits for its slot.

    Call `arrive`, and then always `leave`.
    """

    _slots: "Slots"
    claim: Claim
    exchange: Exchange | None = None
    """What preemption aborts."""
    answered_in: Slot | None = None
    error: RouterError | None = None
    stream_resumes_with: Callable[[], frozenset[str]] = frozenset
    """Gives the features with which a forwarded stream could go on. Only a stall needs that."""
    _waiter: asyncio.Future[None] | None = None

    @property
    def endpoint(self) -> Endpoint:
        assert self.claim.slot is not None
        state = self.claim.slot.endpoint
        return self._slots._endpoints[state.pool, state.url]

    def arrive(self, now: float) -> None:
        slots = self._slots
        slots._reservations[self.claim] = self
        slots._apply(slots._scheduler.arrived(self.claim, now))

    def leave(self, prompt_tokens: int, output_tokens: int, now: float) -> None:
        slots, claim = self._slots, self.claim
        del slots._reservations[claim]
        # An answer may have been complete as its slot was taken. The next slot says nothing of it.
        ok = self.answered_in is not None and self.answered_in is claim.slot
        if actions := slots._scheduler.finished(claim, now, prompt_tokens, output_tokens, ok):
            slots._apply(actions)

    async def granted(self) -> None:
        """Returns with the claim in a slot, or raises its refusal."""
        while self.claim.slot is None:
            if self.error is not None:
                error, self.error = self.error, None
                raise error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def first_token(self) -> None:
        self._slots._scheduler.first_token(self.claim, clock.now())

    def cannot_resume(self) -> None:
        self._slots._scheduler.cannot_resume(self.claim)

    def progressed(self, progress: Progress) -> None:
        self._slots._apply(self._slots._scheduler.progressed(self.claim, progress, clock.now()))

    def too_long(self) -> bool:
        """Whether a larger context is left to try."""
        return self._slots._scheduler.too_long(self.claim)

    def failed(self, avoid: str | None, only_elsewhere: bool) -> None:
        scheduler = self._slots._scheduler
        self._slots._apply(scheduler.failed(self.claim, clock.now(), avoid, only_elsewhere))

    def refuse(self, error: RouterError) -> None:
        self.error = error
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Slots:
    """The router's side of the scheduler."""

    def __init__(self, policy: Policy, timings: SchedulerTimings) -> None:
        self._scheduler = Scheduler(policy, clock.now(), timings=timings)
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._reservations: dict[Claim, Reservation] = {}

    def set_policy(self, policy: Policy) -> None:
        self._apply(self._scheduler.set_policy(policy, clock.now()))

    def set_shares(self, shares: Mapping[tuple[str, str], int] | None) -> None:
        self._apply(self._scheduler.set_shares(shares, clock.now()))

    def set_replica_count(self, count: int) -> None:
        self._scheduler.replica_count = count

    def adopt_runs(self, runs: Iterable[SharedRun]) -> None:
        self._scheduler.adopt_runs(runs, clock.now())

    def admitted_runs(self) -> list[SharedRun]:
        return self._scheduler.admitted_runs(clock.now())

    def adopt_scales(self, replicas: Sequence[Mapping[str, SharedScale]]) -> None:
        self._scheduler.adopt_scales(replicas, clock.now())

    def shared_scales(self) -> dict[str, SharedScale]:
        return self._scheduler.shared_scales(clock.now())

    def read_scale(self, pool: str) -> ScaleStatus:
        return self._scheduler.read_scale(pool, clock.now())

    def shortage_changed(self, pool: str, shortage: Shortage | None) -> None:
        self._scheduler.shortage_changed(pool, shortage)

    def can_rent(self) -> bool:
        return self._scheduler.can_rent(clock.now())

    def forecast_chat(self, history: ChatHistory) -> None:
        self._scheduler.forecast_chat(history, clock.now())

    def set_tenant_usage(self, usage: Mapping[str, Usage]) -> None:
        self._apply(self._scheduler.set_tenant_usage(usage, clock.now()))

    def limit_error(self, tenant: str) -> RouterError | None:
        exceeded = self._scheduler.limit_exceeded(tenant, clock.now())
        return refusal("token_limit", *exceeded) if exceeded else None

    def endpoint_changed(self, endpoint: Endpoint, draining: Drain | None) -> None:
        self._endpoints[endpoint.pool, endpoint.url] = endpoint
        self._apply(self._scheduler.endpoint_changed(endpoint.status(draining), clock.now()))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._apply(self._scheduler.endpoint_removed(endpoint.pool, endpoint.url, clock.now()))

    def holds_work(self, endpoint: Endpoint) -> bool:
        """Whether a removed endpoint is still in use. Once it is not, it is forgotten."""
        key = endpoint.pool, endpoint.url
        if self._endpoints.get(key) is not endpoint:  # its address has come back as a new one
            return endpoint.origin.in_use
        if not (busy := endpoint.origin.in_use or bool(self._scheduler.work_on(*key))):
            del self._endpoints[key]
        return busy

    def model_at_work_on(self, endpoint: Endpoint) -> str | None:
        return next((c.model for c in self._scheduler.work_on(endpoint.pool, endpoint.url)), None)

    def prefill_seconds(self, endpoint: Endpoint) -> float:
        silent_since = clock.now() - endpoint.stalls.silent_seconds
        return self._scheduler.prefill_seconds(endpoint.pool, endpoint.url, silent_since)

    def move_stalled_work(
        self, endpoint: Endpoint, others_prefill: float, hung_seconds: float
    ) -> bool:
        """Fails the attempts that have waited too long. Returns whether the endpoint is hung."""
        pool, url = endpoint.pool, endpoint.url
        stall = Stall(
            endpoint.stalls.silent_seconds,
            others_prefill,
            endpoint.gauges.get("waiting") != 0,
            lambda claim: claim.resumes_with or self._reservations[claim].stream_resumes_with(),
        )
        verdict = self._scheduler.judge_stall(pool, url, stall, hung_seconds, clock.now())
        for claim in verdict.to_move:
            if exchange := self._reservations[claim].exchange:
                seconds = stall.silent_seconds
                exchange.fail(Stalled(f"The engine has given no output for {seconds:.0f} s."))
        return verdict.is_hung

    def move_streams(self, endpoint: Endpoint) -> None:
        """Moves chat off a terminating endpoint. The scheduler moves batch work by itself."""

        def resumes_with(claim: Claim) -> frozenset[str]:
            # An answer with reasoning or tools may fail to resume, so it has until the end.
            is_plain = PLAIN_CHAT in endpoint.features or "chat" not in claim.needs
            ways = self._reservations[claim].stream_resumes_with() - {TOKEN_API}
            return ways if is_plain else frozenset()

        for claim in self._scheduler.streams_to_move(endpoint.pool, endpoint.url, resumes_with):
            if exchange := self._reservations[claim].exchange:
                exchange.fail(Moved())

    def report_kv_usage(self, endpoint: Endpoint) -> None:
        share = endpoint.gauges.get("kv_usage")
        self._scheduler.kv_usage_reported(endpoint.pool, endpoint.url, share)

    def preemptible_on(self, endpoint: Endpoint) -> int:
        return self._scheduler.preemptible_on(endpoint.pool, endpoint.url)

    def job_changed(self, demand: JobDemand) -> None:
        self._apply(self._scheduler.job_changed(demand, clock.now()))

    def job_removed(self, job_id: str) -> None:
        self._apply(self._scheduler.job_removed(job_id, clock.now()))

    async def tick(self) -> None:
        self._apply(self._scheduler.tick(clock.now()))

    def wanted_lines(self) -> list[tuple[str, int, int]]:
        return self._scheduler.wanted_lines(clock.now())

    def check_job(self, demand: JobDemand, forecast: bool) -> JobPlan:
        return self._scheduler.check_job(demand, clock.now(), forecast)

    def forecasts(self) -> dict[str, Forecast]:
        return self._scheduler.forecasts(clock.now())

    def planned_as(self, job_id: str) -> str:
        return self._scheduler.planned_as(job_id)

    def planned_jobs(self) -> dict[str, int]:
        return self._scheduler.planned_jobs()

    def needed_endpoints(self) -> dict[str, float]:
        return self._scheduler.needed_endpoints(clock.now())

    def demand(self) -> dict[tuple[str, str], tuple[int, int]]:
        return self._scheduler.demand()

    def models(self, tenant: str = "") -> dict[str, list[str]]:
        return self._scheduler.models(tenant)

    def needs_as_chat(self, claim: Claim) -> frozenset[str] | None:
        return self._scheduler.needs_as_chat(claim)

    def has_pool_for(self, claim: Claim) -> bool:
        return bool(self.reach(claim).groups)

    def has_own_pool_for(self, claim: Claim) -> bool:
        reach = self.reach(claim)
        return any(group.pool in reach.own_pools for group in reach.groups)

    def reach(self, claim: Claim) -> Reach:
        return self._scheduler.reach(claim)

    def snapshot(self) -> Snapshot:
        return self._scheduler.snapshot(clock.now())

    def _apply(self, actions: Iterable[Action]) -> None:
        for action in actions:
            reservation = self._reservations[action.claim]
            if isinstance(action, Start):
                reservation._wake()
            elif isinstance(action, Abort):
                if reservation.exchange is not None:
                    reservation.exchange.fail(Preempted())
            else:
                reservation.refuse(refusal(action.reason, action.message, action.retry_after))
