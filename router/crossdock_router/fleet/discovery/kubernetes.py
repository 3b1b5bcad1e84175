"""The Kubernetes API, through lightkube. It is an extra, so it is imported on first use."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
import structlog

from crossdock_router.fleet.discovery.objects import Deployment, EndpointSlice, Pod

if TYPE_CHECKING:
    from lightkube import AsyncClient

log = structlog.get_logger()

_Object = TypeVar("_Object", Deployment, EndpointSlice, Pod)
_RETRY_SECONDS = 1.0
_RELIST_SECONDS = 30.0
"""A watch on a dead connection is as silent as a quiet cluster, so each is replaced this often."""
_FAILURES_TO_REPORT = 2
"""One failure is routine: a watch expires, or an API server is replaced."""


class KubernetesError(Exception):
    """A call of the API has failed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        import httpx2
        import lightkube
    except ImportError:
        raise KubernetesError("The router lacks its extra: install crossdock[kubernetes]") from None
    try:
        yield
    except lightkube.ApiError as error:
        status = error.status
        lead = "The API server refuses the router's token: " if status.code == 401 else ""
        raise KubernetesError(f"{lead}{status.message}", status.code) from None
    except httpx2.HTTPStatusError as error:
        # lightkube does not read the server's explanation when a watch is refused.
        reply, resource = error.response, error.request.url.path.rpartition("/")[2]
        cause = f'The router cannot watch resource "{resource}": {reply.reason_phrase}'
        raise KubernetesError(cause, reply.status_code) from None
    except lightkube.ConfigError as error:
        raise KubernetesError(f"There is no service account or kubeconfig: {error}") from None
    except Exception as error:
        # Not every failure is an HTTP error: a reset while connecting breaks anyio on uvloop.
        cause = str(error) or type(error).__name__
        raise KubernetesError(f"The API server does not answer: {cause}") from None


def _resource(kind: type) -> Any:
    from lightkube.resources import apps_v1, core_v1, discovery_v1

    homes: dict[type, object] = {Deployment: apps_v1, EndpointSlice: discovery_v1, Pod: core_v1}
    return getattr(homes[kind], kind.__name__)


class Kubernetes:
    """A connection by the pod's service account, or else by the kubeconfig."""

    def __init__(self) -> None:
        self._client: AsyncClient | None = None

    async def client(self) -> "AsyncClient":
        if self._client is None:
            # The imports take a third of a second, for which calls must not wait.
            client = await asyncio.to_thread(self._connect)
            self._client = self._client or client
        return self._client

    async def set_replicas(self, namespace: str, deployment: Deployment, replicas: int) -> None:
        """Fails with the status 409 if the Deployment has changed since it was read."""
        version = {"resourceVersion": deployment.metadata.resource_version}
        change = {"metadata": version, "spec": {"replicas": replicas}}
        await self._patch(
            lambda: _resource(Deployment).Scale, namespace, deployment.metadata.name, change
        )

    async def annotate(self, namespace: str, pod: Pod, annotations: dict[str, str | None]) -> None:
        change = {"metadata": {"annotations": annotations}}
        await self._patch(lambda: _resource(Pod), namespace, pod.metadata.name, change)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _patch(
        self, resource: Callable[[], Any], namespace: str, name: str, change: dict[str, Any]
    ) -> None:
        client = await self.client()
        with _errors():
            from lightkube.types import PatchType

            await client.patch(
                resource(), name, change, namespace=namespace or None, patch_type=PatchType.MERGE
            )

    @staticmethod
    def _connect() -> "AsyncClient":
        with _errors():
            from lightkube import AsyncClient

            _resource(Pod)
            return AsyncClient(field_manager="crossdock")


class Mirror(Generic[_Object]):
    """A live copy of some objects. While the API server is away, the last copy stands."""

    def __init__(
        self, api: Kubernetes, kind: type[_Object], changed: Callable[[], None], **query: Any
    ) -> None:
        self.objects: dict[str, _Object] = {}
        self.is_listed = False
        self.error = ""
        self._api, self._changed, self._query = api, changed, query
        self._kind: type[_Object] = kind
        self._failures = 0

    @property
    def is_current(self) -> bool:
        return self.is_listed and not self._failures

    async def follow(self) -> None:
        while True:
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RELIST_SECONDS * random.uniform(0.8, 1.2)):
                        await self._list_and_watch()
            except KubernetesError as error:
                self._failures += 1
                if self._failures >= _FAILURES_TO_REPORT or not self.is_listed:
                    if self.error != str(error):
                        log.warning("kubernetes_failed", kind=self._kind.__name__, cause=str(error))
                    self.error = str(error)
                    await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.0))

    async def _list_and_watch(self) -> None:
        client = await self._api.client()
        with _errors():
            listing = client.list(_resource(self._kind), **self._query)
            found = [self._read(each) async for each in listing]
            self.objects, self.is_listed = {each.metadata.name: each for each in found}, True
            self._changed()
            version = listing.resourceVersion
            # An account that may list but not watch fails at once, and must not seem to be well.
            recovery = asyncio.get_running_loop().call_later(_RETRY_SECONDS / 2, self._recovered)
            try:
                async for event, given in client.watch(
                    _resource(self._kind), resource_version=version, **self._query
                ):
                    each = self._read(given)
                    if event == "DELETED":
                        self.objects.pop(each.metadata.name, None)
                    else:
                        self.objects[each.metadata.name] = each
                    self._changed()
            finally:
                recovery.cancel()

    def _recovered(self) -> None:
        self._failures, self.error = 0, ""

    def _read(self, given: Any) -> _Object:
        return msgspec.convert(given.to_dict(), self._kind)
