"""What the cluster has for the policy's pools: Services' pods, and the Deployments to scale."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from crossdock_policies.fleet.endpoints import Drain
from crossdock_policies.policy.schema import Policy, Pool
from crossdock_policies.policy.values import service_of
from crossdock_router.background import Background, wait_until
from crossdock_router.fleet.discovery.kubernetes import Kubernetes, Mirror
from crossdock_router.fleet.discovery.objects import Deployment, EndpointSlice, Pod

DRAINING = "crossdock/draining"
"""The annotation by which the scaler tells every replica to empty a pod."""

_Object = TypeVar("_Object", Deployment, EndpointSlice, Pod)
_Query = tuple[type, str, str, tuple[tuple[str, str], ...]]


class Workload(NamedTuple):
    """A Deployment and its pods."""

    deployment: Deployment
    pods: list[Pod]
    is_current: bool
    """False while the API server is away."""


class Cluster:
    """Watches the objects that the policy names. It connects only if there are any."""

    def __init__(self, background: Background, changed: Callable[[], None]) -> None:
        self.api = Kubernetes()
        self._background, self._changed = background, changed
        self._mirrors: dict[_Query, tuple[Mirror[Any], asyncio.Task[None]]] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._mirrors)

    async def wait_for_lists(self, policy: Policy, timeout: float) -> None:
        """Starts to watch a policy's Services, and waits for the first answer about each."""
        mirrors = [self._slices(url) for pool in policy.pools.values() for url in _services(pool)]
        await wait_until(lambda: all(each.is_listed or each.error for each in mirrors), timeout)

    def keep_only(self, policy: Policy) -> None:
        wanted = {mirror for pool in policy.pools.values() for mirror in self._mirrors_of(pool)}
        for query, (mirror, task) in list(self._mirrors.items()):
            if mirror not in wanted:
                task.cancel()
                del self._mirrors[query]

    def is_listed(self, pool: Pool) -> bool:
        return all(self._slices(url).is_listed for url in _services(pool))

    def members(self, pool: Pool, url: str) -> dict[str, Drain | None]:
        """Returns the URLs of a Service's ready and terminating pods, each with its drain."""
        parts, workload = urlsplit(url.removeprefix("k8s+")), self.workload(pool)
        pods = workload.pods if workload else ()
        draining = {pod.metadata.name for pod in pods if DRAINING in pod.metadata.annotations}
        slices = self._slices(url).objects.values()
        # A pod with both kinds of address is still one endpoint.
        has_v4 = any(each.address_type == "IPv4" and each.endpoints for each in slices)
        found: dict[str, Drain | None] = {}
        for each in slices:
            is_v6, port = each.address_type == "IPv6", _port_in(each, url)
            for pod in each.endpoints if port and not (is_v6 and has_v4) else ():
                host = f"[{pod.addresses[0]}]" if is_v6 else pod.addresses[0]
                address, name = f"{parts.scheme}://{host}:{port}{parts.path}", pod.target_ref.name
                if pod.conditions.terminating:  # A new pod may have its address already.
                    found.setdefault(address, "terminating")
                elif pod.conditions.ready:
                    found[address] = "scale_down" if name in draining else None
        return found

    def workload(self, pool: Pool) -> Workload | None:
        match self._workload_mirrors(pool):
            case [deployments, pods] if pods.is_listed:
                (deployment,) = deployments.objects.values()
                is_current = deployments.is_current and pods.is_current
                return Workload(deployment, list(pods.objects.values()), is_current)
        return None

    def errors(self, pool: Pool) -> Iterator[str]:
        """Yields what keeps the router from following or scaling the pool."""
        yield from filter(None, (mirror.error for mirror in self._mirrors_of(pool)))
        for url in _services(pool):
            mirror, name = self._slices(url), service_of(url).name
            if mirror.is_listed and not mirror.objects:
                yield f"There is no Service {name!r} with a selector in that namespace"
            for each in mirror.objects.values():
                if each.endpoints and not _port_in(each, url):
                    ports = ", ".join(str(port.port) for port in each.ports) or "none"
                    yield f"{url} names no port of the Service's pods, which have {ports}"
        match self._workload_mirrors(pool):
            case [deployments] if pool.scale and deployments.is_listed:
                yield f"There is no Deployment {pool.scale.deployment!r} with `matchLabels` there"

    def _mirrors_of(self, pool: Pool) -> list[Mirror[Any]]:
        return [*map(self._slices, _services(pool)), *self._workload_mirrors(pool)]

    def _slices(self, url: str) -> Mirror[EndpointSlice]:
        name, namespace = service_of(url)
        return self._mirror(EndpointSlice, namespace, labels={"kubernetes.io/service-name": name})

    def _workload_mirrors(self, pool: Pool) -> list[Mirror[Any]]:
        """Returns the mirror of the pool's Deployment and, once that is known, of its pods."""
        if pool.scale is None:
            return []
        namespace = service_of(pool.endpoints[0]).namespace
        name = {"metadata.name": pool.scale.deployment}
        deployments = self._mirror(Deployment, namespace, fields=name)
        selectors = (each.spec.selector.match_labels for each in deployments.objects.values())
        return [deployments, *(self._mirror(Pod, namespace, labels=s) for s in selectors if s)]

    def _mirror(
        self, kind: type[_Object], namespace: str, **selector: dict[str, str]
    ) -> Mirror[_Object]:
        ((by, values),) = selector.items()
        query = kind, namespace, by, tuple(sorted(values.items()))
        if query not in self._mirrors:
            mirror = Mirror(self.api, kind, self._changed, namespace=namespace or None, **selector)
            self._mirrors[query] = mirror, self._background.start(mirror.follow())
        return self._mirrors[query][0]


def _services(pool: Pool) -> list[str]:
    return [url for url in pool.endpoints if url.startswith("k8s+")]


def _port_in(each: EndpointSlice, url: str) -> int | None:
    """A slice has the pods' ports. If there is only one, the URL may give the Service's port."""
    ports, wanted = [port.port for port in each.ports], urlsplit(url).port
    return ports[0] if len(ports) == 1 else wanted if wanted in ports or not ports else None
