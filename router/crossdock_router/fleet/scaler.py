"""Sets the replicas of the Deployments of the pools that have `scale`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import structlog

from crossdock_policies.deadlines.scaling import Shortage
from crossdock_policies.policy.schema import Policy
from crossdock_policies.policy.values import service_of
from crossdock_router.fleet.discovery.cluster import Workload
from crossdock_router.fleet.discovery.kubernetes import KubernetesError
from crossdock_router.fleet.discovery.objects import Deployment
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.fleet.scale_steps import (
    PoolWork,
    live_pods,
    next_step,
    shortage_of,
    unfinished_pods,
)
from crossdock_router.fleet.slots import Slots

log = structlog.get_logger()

SCALE_SECONDS = 0.5
_ROUTINE = (404, 409)
"""The object has gone or changed since it was read, and the next round will see that."""


@dataclass(eq=False)
class Scaler:
    """Every replica tells its planner of shortages, and the leader changes the Deployments."""

    _policy: Callable[[], Policy]
    _slots: Slots
    _endpoints: Endpoints
    _replicas: Replicas
    _knows_demand: Callable[[], bool]

    def __post_init__(self) -> None:
        self._cluster = self._endpoints.cluster
        self._errors: dict[str, str] = {}

    def errors(self) -> Iterator[tuple[str, str]]:
        """Yields each pool that cannot be followed or scaled, with the first cause."""
        for name, pool in self._policy().pools.items():
            if cause := next(self._cluster.errors(pool), self._errors.get(name)):
                yield name, cause

    async def reconcile(self) -> None:
        policy = self._policy()
        workloads = {
            n: w for n, pool in policy.pools.items() if (w := self._cluster.workload(pool))
        }
        for name in policy.pools:
            self._slots.shortage_changed(name, self._shortage(name, workloads.get(name)))
        if not (workloads and self._knows_demand() and await self._replicas.try_to_lead()):
            self._errors = {}
            return
        for name, workload in workloads.items():
            if self._policy() is not policy or not workload.is_current:
                continue
            try:
                await self._scale(policy, name, workloads)
                self._errors.pop(name, None)
            except KubernetesError as error:
                if error.status not in _ROUTINE:
                    self._errors[name] = str(error)

    def _shortage(self, name: str, workload: Workload | None) -> Shortage | None:
        if workload and name in self._endpoints.drained:
            return Shortage(0, "it is drained")
        return shortage_of(workload) if workload else None

    async def _scale(self, policy: Policy, name: str, workloads: dict[str, Workload]) -> None:
        pool, workload = policy.pools[name], workloads[name]
        deployment, namespace = workload.deployment, service_of(pool.endpoints[0]).namespace
        replicas, desired = deployment.spec.replicas, self._desired(policy, name, workloads)
        step = next_step(workload, desired, self._work_by_address(name))
        for pod, annotations in step.annotate:
            await self._cluster.api.annotate(namespace, pod, annotations)
        if step.replicas != replicas:
            await self._cluster.api.set_replicas(namespace, deployment, step.replicas)
            log.info("pool_scaled", pool=name, before=replicas, replicas=step.replicas)
            spec = type(deployment.spec)(step.replicas, deployment.spec.selector)
            workloads[name] = workload._replace(deployment=Deployment(deployment.metadata, spec))

    def _desired(self, policy: Policy, name: str, workloads: dict[str, Workload]) -> int:
        pool, replicas = policy.pools[name], workloads[name].deployment.spec.replicas
        assert pool.scale is not None
        if name in self._endpoints.drained:
            return replicas  # The operator is in charge.
        members = [each for each in self._endpoints.all() if each.pool == name]
        drained = sum(each.name in self._endpoints.drained for each in members)
        desired = min(pool.scale.max, math.ceil(self._slots.read_scale(name).needed) + drained)
        if pool.quota is None or desired <= replicas:
            return desired
        # A pod holds its chips until it has gone, so the next pool's turn must wait for that.
        sharing = [other for other, each in policy.pools.items() if each.quota == pool.quota]
        held = sum(self._held(other, workloads) for other in sharing)
        return min(desired, replicas + max(0, policy.quotas[pool.quota] - held))

    def _held(self, name: str, workloads: dict[str, Workload]) -> int:
        if (workload := workloads.get(name)) is None:
            return sum(each.pool == name for each in self._endpoints.all())
        live = len(live_pods(workload))
        return max(live, workload.deployment.spec.replicas) + len(unfinished_pods(workload)) - live

    def _work_by_address(self, pool: str) -> PoolWork:
        running, in_service = Counter[str](), set[str]()
        for state in self._replicas.states():
            for name, count in state.running.items():
                running[_address_in(pool, name)] += count
            in_service.update(_address_in(pool, name) for name in state.in_service)
        return PoolWork(running, in_service)


def _address_in(pool: str, endpoint_name: str) -> str:
    """Returns an endpoint's IP address. An endpoint of another pool keeps its name."""
    its_pool, _, url = endpoint_name.partition(" ")
    return (its_pool == pool and urlsplit(url).hostname) or endpoint_name
