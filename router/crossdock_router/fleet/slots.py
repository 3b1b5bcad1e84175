"""The only driver of the scheduler: gives it events and the time, and carries out its actions."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from crossdock_backends.connection import Exchange
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan
from crossdock_policies.deadlines.scaling import ScaleStatus, SharedScale
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import SharedRun
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.budgets import Usage
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.scheduler.snapshot import Snapshot
from crossdock_policies.work import Abort, Action, Start, Work
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import Endpoint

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


class Reservation(msgspec.Struct, eq=False):
    """Work's place in a queue, and then its slot. Leaving the context gives up either."""

    _slots: "Slots"
    work: Work
    endpoint: Endpoint | None = None
    via: str = ""
    exchange: Exchange | None = None
    error: RouterError | None = None
    tokens: tuple[int, int] = (0, 0)
    _waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> "Reservation":
        slots = self._slots
        actions = slots._scheduler.arrived(self.work, time.time())
        slots._reservations[self.work] = self
        slots._apply(actions)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        slots = self._slots
        del slots._reservations[self.work]
        actions = slots._scheduler.finished(self.work, time.time(), *self.tokens, failure is None)
        if actions:
            slots._apply(actions)

    async def granted(self) -> Endpoint:
        while self.endpoint is None:
            if self.error is not None:
                raise self.error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.endpoint

    def first_token(self) -> None:
        self._slots._scheduler.first_token(self.work, time.time())

    def cannot_resume(self) -> None:
        self._slots._scheduler.cannot_resume(self.work)

    def too_long(self) -> bool:
        """Whether a larger context is left to try."""
        return self._slots._scheduler.too_long(self.work)

    def probably_written(self) -> int:
        return self._slots._scheduler.probably_written(self.work, time.time())

    def queue_again(self) -> None:
        """After a change to the work's needs."""
        self.endpoint = None
        self._slots._apply(self._slots._scheduler.arrived(self.work, time.time()))

    def refuse(self, error: RouterError) -> None:
        self.error = error
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Slots:
    def __init__(self, policy: Policy) -> None:
        self._scheduler = Scheduler(policy, time.time())
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._reservations: dict[Work, Reservation] = {}

    def set_policy(self, policy: Policy) -> None:
        self._apply(self._scheduler.set_policy(policy, time.time()))

    def set_shares(self, shares: Mapping[tuple[str, str], int] | None) -> None:
        self._apply(self._scheduler.set_shares(shares, time.time()))

    def adopt_runs(self, runs: Iterable[SharedRun]) -> None:
        self._scheduler.adopt_runs(runs, time.time())

    def admitted_runs(self) -> list[SharedRun]:
        return self._scheduler.admitted_runs(time.time())

    def adopt_scales(self, replicas: Sequence[Mapping[str, SharedScale]]) -> None:
        self._scheduler.adopt_scales(replicas, time.time())

    def shared_scales(self) -> dict[str, SharedScale]:
        return self._scheduler.shared_scales(time.time())

    def read_scale(self, pool: str) -> ScaleStatus:
        return self._scheduler.read_scale(pool, time.time())

    def set_tenant_usage(self, usage: Mapping[str, Usage]) -> None:
        self._apply(self._scheduler.set_tenant_usage(usage, time.time()))

    def endpoint_changed(self, endpoint: Endpoint, draining: bool) -> None:
        self._endpoints[endpoint.pool, endpoint.url] = endpoint
        self._apply(self._scheduler.endpoint_changed(endpoint.status(draining), time.time()))

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._apply(self._scheduler.endpoint_removed(endpoint.pool, endpoint.url, time.time()))
        del self._endpoints[endpoint.pool, endpoint.url]

    def job_changed(self, demand: JobDemand) -> None:
        self._apply(self._scheduler.job_changed(demand, time.time()))

    def job_removed(self, job_id: str) -> None:
        self._apply(self._scheduler.job_removed(job_id, time.time()))

    async def tick(self) -> None:
        self._apply(self._scheduler.tick(time.time()))

    def is_running(self, work: Work) -> bool:
        reservation = self._reservations.get(work)
        return reservation is not None and reservation.endpoint is not None

    def wanted_lines(self) -> list[tuple[str, int, int]]:
        return self._scheduler.wanted_lines(time.time())

    def check_job(self, demand: JobDemand, forecast: bool) -> JobPlan:
        return self._scheduler.check_job(demand, time.time(), forecast)

    def forecasts(self) -> dict[str, Forecast]:
        return self._scheduler.forecasts(time.time())

    def planned_as(self, job_id: str) -> str:
        return self._scheduler.planned_as(job_id)

    def planned_jobs(self) -> dict[str, int]:
        return self._scheduler.planned_jobs()

    def needed_endpoints(self) -> dict[str, float]:
        return self._scheduler.needed_endpoints(time.time())

    def demand(self) -> dict[tuple[str, str], tuple[int, int]]:
        return self._scheduler.demand()

    def models(self, tenant: str = "") -> dict[str, list[str]]:
        return self._scheduler.models(tenant)

    def needs_as_chat(self, work: Work) -> frozenset[str] | None:
        return self._scheduler.needs_as_chat(work)

    def has_pool_for(self, work: Work) -> bool:
        return bool(self.reach(work).groups)

    def reach(self, work: Work) -> Reach:
        return self._scheduler.reach(work)

    def snapshot(self) -> Snapshot:
        return self._scheduler.snapshot(time.time())

    def _apply(self, actions: Iterable[Action]) -> None:
        for action in actions:
            reservation = self._reservations[action.work]
            if isinstance(action, Start):
                reservation.endpoint = self._endpoints[action.endpoint.pool, action.endpoint.url]
                reservation.via = action.via
                reservation._wake()
            elif isinstance(action, Abort):
                reservation.endpoint = None
                if reservation.exchange is not None:
                    reservation.exchange.fail(Preempted())
            else:
                reservation.refuse(refusal(action.reason, action.message, action.retry_after))
