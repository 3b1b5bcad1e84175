"""Binds the ports before anything else starts, so that a port in use fails fast and clearly."""

import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator
from typing import NamedTuple

from crossdock_router.edges.grpc.server import GrpcServer
from crossdock_router.edges.http.server import HttpServer
from crossdock_router.errors import StartupError
from crossdock_router.settings import Address, Settings


def _tls(settings: Settings) -> tuple[ssl.SSLContext | None, tuple[bytes, bytes] | None]:
    certificate, key = settings.tls_cert, settings.tls_key
    if certificate is None and key is None:
        return None, None
    if certificate is None or key is None:
        raise StartupError("TLS needs both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
        return context, (key.read_bytes(), certificate.read_bytes())
    except OSError as error:
        raise StartupError(
            f"Cannot use the certificate {certificate} with the key {key}: {error.strerror}."
        ) from None


def _cannot_listen(flag: str, address: Address, error: Exception) -> StartupError:
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else str(error)
    return StartupError(f"Cannot listen on {address}: {cause}. Choose another address with {flag}.")


class Addresses(NamedTuple):
    """The addresses in use. They have the real ports, where port 0 was asked for."""

    grpc: Address
    http: Address
    monitor: Address | None


@contextlib.asynccontextmanager
async def bind_ports(
    settings: Settings, grpc: GrpcServer, http: HttpServer, monitor: HttpServer
) -> AsyncIterator[Addresses]:
    context, key_and_certificate = _tls(settings)
    async with contextlib.AsyncExitStack() as stack:
        http_address = await _bind_http("--http", settings.http, http, context)
        stack.push_async_callback(http.stop, 0)
        stack.push_async_callback(grpc.stop, 0)
        monitor_address = None
        if settings.monitor:
            monitor_address = await _bind_http("--monitor", settings.monitor, monitor, None)
            stack.push_async_callback(monitor.stop, 0)
        try:
            # gRPC says only that it failed, and binds IPv6 alone if IPv4 is taken.
            family = socket.AF_INET6 if ":" in settings.grpc.host else socket.AF_INET
            socket.create_server(settings.grpc, family=family).close()
            grpc_port = grpc.listen(str(settings.grpc), key_and_certificate)
        except (OSError, RuntimeError) as error:
            raise _cannot_listen("--grpc", settings.grpc, error) from None
        yield Addresses(settings.grpc._replace(port=grpc_port), http_address, monitor_address)


async def _bind_http(
    flag: str, address: Address, server: HttpServer, tls: ssl.SSLContext | None
) -> Address:
    try:
        return address._replace(port=await server.listen(*address, tls))
    except OSError as error:
        raise _cannot_listen(flag, address, error) from None
