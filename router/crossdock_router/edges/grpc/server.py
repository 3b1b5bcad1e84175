"""The gRPC server, with health and reflection."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from crossdock.v1 import admin_pb2_grpc, inference_pb2_grpc, jobs_pb2_grpc
from crossdock_router import limits
from crossdock_router.calls.gateway import Gateway
from crossdock_router.edges.body_memory import BodyMemory
from crossdock_router.edges.grpc.admin import AdminService
from crossdock_router.edges.grpc.admission import Admission
from crossdock_router.edges.grpc.inference import InferenceService
from crossdock_router.edges.grpc.jobs import JobsService
from crossdock_router.edges.sockets import KeylessSockets, connection_share
from crossdock_router.settings import Settings

_SERVICES = ("crossdock.v1.Inference", "crossdock.v1.Jobs", "crossdock.v1.Admin")
_OPTIONS = (
    # Otherwise a second router would share the port in silence.
    ("grpc.so_reuseport", 0),
    # Statistics that nothing here reads, kept for every call.
    ("grpc.enable_channelz", 0),
    ("grpc.enable_census", 0),
    # Otherwise gRPC takes in megabytes of each call that we have not begun to read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server_handshake_timeout_ms", limits.HANDSHAKE_SECONDS * 1000),
    # A batch call can be silent for minutes, so clients may ping, and we notice dead ones.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
    # The defaults cancel part of a burst before Python has seen it.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class GrpcServer:
    """The gRPC port, with Crossdock's three services, health and reflection."""

    def __init__(
        self,
        gateway: Gateway,
        memory: BodyMemory,
        inference: InferenceService,
        jobs: JobsService,
        admin: AdminService,
        settings: Settings,
    ) -> None:
        connections = ("grpc.max_allowed_incoming_connections", connection_share())
        message_bytes = ("grpc.max_receive_message_length", settings.limits.body_bytes)
        self._server = grpc.aio.server(options=(*_OPTIONS, connections, message_bytes))
        self._health = health.aio.HealthServicer()
        door: Any = Admission(self._server, gateway, memory, settings.timings.slow_client)
        # Half of the port's connections stay free, so that a caller with a key can always connect.
        self.keyless = KeylessSockets(connection_share() // 2, door.keyed_peers)
        inference_pb2_grpc.add_InferenceServicer_to_server(inference, door)
        jobs_pb2_grpc.add_JobsServicer_to_server(jobs, door)
        admin_pb2_grpc.add_AdminServicer_to_server(admin, door)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, door)
        names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(  # type: ignore[no-untyped-call]
            reflection.aio.ReflectionServicer(names), door
        )

    def listen(self, address: str, key_and_certificate: tuple[bytes, bytes] | None) -> int:
        if key_and_certificate is None:
            self.keyless.port = self._server.add_insecure_port(address)
        else:
            credentials = grpc.ssl_server_credentials([key_and_certificate])
            self.keyless.port = self._server.add_secure_port(address, credentials)
        return self.keyless.port

    async def start(self) -> None:
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *_SERVICES):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
