"""Crossdock's gRPC client. Replies are the protobuf messages of `crossdock.v1`."""

from crossdock._requests import GenerateOptions, JobOptions, RoutingOptions
from crossdock.async_client import AsyncClient
from crossdock.client import Client
from crossdock.errors import CrossdockError
from crossdock.estimate import Estimate
from crossdock.v1.inference_pb2 import (
    LANE_BATCH,
    LANE_INTERACTIVE,
    EmbedResponse,
    GenerateResponse,
    RerankResponse,
    Route,
    TokenizeResponse,
    Usage,
)
from crossdock.v1.jobs_pb2 import Job

__all__ = [
    "LANE_BATCH",
    "LANE_INTERACTIVE",
    "AsyncClient",
    "Client",
    "CrossdockError",
    "EmbedResponse",
    "Estimate",
    "GenerateOptions",
    "GenerateResponse",
    "Job",
    "JobOptions",
    "RerankResponse",
    "Route",
    "RoutingOptions",
    "TokenizeResponse",
    "Usage",
]
