"""The gRPC server, with health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from crossdock.v1 import admin_pb2_grpc, inference_pb2_grpc, jobs_pb2_grpc
from crossdock_router import limits
from crossdock_router.edges.grpc.admin import AdminService
from crossdock_router.edges.grpc.inference import InferenceService
from crossdock_router.edges.grpc.jobs import JobsService

_SERVICES = ("crossdock.v1.Inference", "crossdock.v1.Jobs", "crossdock.v1.Admin")
_OPTIONS = (
    # Otherwise a second router would share the port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.BODY_BYTES),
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
    def __init__(self, inference: InferenceService, jobs: JobsService, admin: AdminService) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(inference, self._server)
        jobs_pb2_grpc.add_JobsServicer_to_server(jobs, self._server)
        admin_pb2_grpc.add_AdminServicer_to_server(admin, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def listen(self, address: str, key_and_certificate: tuple[bytes, bytes] | None) -> int:
        if key_and_certificate is None:
            return self._server.add_insecure_port(address)
        return self._server.add_secure_port(
            address, grpc.ssl_server_credentials([key_and_certificate])
        )

    async def start(self) -> None:
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *_SERVICES):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
