"""The one-token request by which the router tests an endpoint for itself."""

import time
from typing import TYPE_CHECKING

from crossdock_backends import probe
from crossdock_backends.failures import EngineError, EngineFailure, Silent
from crossdock_backends.routes import PATHS
from crossdock_router.fleet.failures import kind_of
from crossdock_router.fleet.health import Scope

if TYPE_CHECKING:
    from crossdock_router.fleet.endpoint import Endpoint


async def send_probe(
    endpoint: "Endpoint", scope: Scope, route: str, seconds: float
) -> EngineFailure | None:
    """Returns None if the endpoint passes. Raises LookupError if it does not list the model.

    It tries other routes too, since the engine may simply lack the one that a caller used.
    """
    if scope.model not in endpoint.models:
        raise LookupError(scope.model)
    first = None
    others = (each for each in PATHS if each in endpoint.features - {"responses"})
    for each in dict.fromkeys(r for r in (route, *others) if r != "tokenize"):
        failure = await _send_on_route(endpoint, scope, each, seconds)
        if failure is None or (first is None and kind_of(failure) == "rejected"):
            return None
        if kind_of(failure) == "unreachable":
            return failure
        first = first or failure
        if not isinstance(failure, EngineError) or kind_of(failure) in ("busy", "backoff"):
            break
    return first


async def _send_on_route(
    endpoint: "Endpoint", scope: Scope, route: str, seconds: float
) -> EngineFailure | None:
    lane, name = scope.lane or "interactive", endpoint.names.get(scope.model, scope.model)
    fields = {k: v for k, v in endpoint.config.body.get(lane, {}).items() if v is not None}
    if endpoint.priorities and endpoint.capabilities.found:
        fields["priority"] = endpoint.priorities[lane]
    origin, before = endpoint.origin, endpoint.health.answers
    try:
        await probe.send_test(origin, name, route, fields, seconds, endpoint.lane_headers[lane])
    except Silent as failure:
        # An engine that answers others, or is still decoding for them, has only a long queue.
        # So has one that now queues a lane's request, where it had shed one.
        is_decoding = origin.decoded_within(seconds / 2, time.monotonic())
        return None if is_decoding or endpoint.health.answers > before or scope.lane else failure
    except EngineFailure as failure:
        return failure
    return None
