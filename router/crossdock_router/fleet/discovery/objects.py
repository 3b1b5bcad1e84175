"""The parts of Kubernetes' objects that the router reads."""

import msgspec


class _Part(msgspec.Struct, rename="camel", frozen=True):
    """Kubernetes writes its fields in camel case."""


class Metadata(_Part, frozen=True):
    """What every object has."""

    name: str = ""
    resource_version: str = ""
    deletion_timestamp: object = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Condition(_Part, frozen=True):
    """One entry of a status's `conditions`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""


class Status(_Part, frozen=True):
    """The status of a pod or a Deployment."""

    conditions: list[Condition] = []
    phase: str = ""
    pod_ip: str = msgspec.field(default="", name="podIP")

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((c for c in self.conditions if (c.type, c.status) == (kind, status)), None)


class Pod(_Part, frozen=True):
    """A pod of a Deployment that the router scales."""

    metadata: Metadata
    status: Status = Status()


class _Selector(_Part, frozen=True):
    match_labels: dict[str, str] = {}


class _DeploymentSpec(_Part, frozen=True):
    replicas: int
    selector: _Selector


class Deployment(_Part, frozen=True):
    """A Deployment that the router scales."""

    metadata: Metadata
    spec: _DeploymentSpec
    status: Status = Status()


class _Readiness(_Part, frozen=True):
    ready: bool = True
    terminating: bool = False


class _Reference(_Part, frozen=True):
    name: str = ""


class SliceEndpoint(_Part, frozen=True):
    """One pod of an EndpointSlice."""

    addresses: list[str]
    conditions: _Readiness = _Readiness()
    target_ref: _Reference = _Reference()


class _Port(_Part, frozen=True):
    port: int = 0


class EndpointSlice(_Part, frozen=True):
    """Some of a Service's pods."""

    metadata: Metadata
    address_type: str
    endpoints: list[SliceEndpoint] = []
    ports: list[_Port] = []
