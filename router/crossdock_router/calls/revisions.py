"""Names the weights that wrote an answer, and holds it to the revision that the work requires."""

from crossdock_backends.failures import EngineFailure
from crossdock_router.calls.upstream import Upstream


class OtherRevision(EngineFailure):
    """The engine's weights were replaced before the answer was finished."""


async def check_revision(upstream: Upstream) -> None:
    """For an engine that names its weight version, which can change at any moment."""
    endpoint, believed, history = upstream.endpoint, upstream.named_version, upstream.history
    required, versions = upstream.slot.claim.revision, list(upstream.versions)
    if versions and upstream.attempt.kept and history.partial and history.partial.weights:
        versions.insert(0, history.partial.weights.version)
    if set(versions) != {believed} and (versions or required or upstream.request.job):
        # The probe also keeps the scheduler from sending more such work here.
        endpoint.capabilities.doubt_weights()
        if await endpoint.capabilities.confirm_weights():
            if not versions and believed and endpoint.named_version == believed:
                versions = [believed]
        elif required:
            raise EngineFailure("The engine did not say which weights it runs.")
    upstream.attempt.revision = ",".join(dict.fromkeys(versions))
    if required and upstream.attempt.revision != required:
        raise OtherRevision(f"The engine's weights are no longer those of revision {required}.")
