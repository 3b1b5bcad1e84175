"""How both clients find, secure and report on their server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from crossdock.errors import CrossdockError

DEFAULT_SERVER = "127.0.0.1:50051"
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 64 * 1024),
    # A batch call can be silent for minutes; pings tell a waiting router from a dead one.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
)


class Connection:
    """A router's address, TLS credentials and API key."""

    def __init__(
        self, server: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None
    ) -> None:
        server = server or os.environ.get("CROSSDOCK_SERVER") or DEFAULT_SERVER
        if "@" in server:  # the text is left out of the message
            raise ValueError("The server's address must not hold credentials. Give an API key.")
        scheme, _, address = server.rpartition("://")
        if scheme not in ("", "grpc", "grpcs"):
            raise ValueError(
                f"{server} is not a gRPC address. Use HOST:PORT, or grpcs://HOST:PORT for TLS; "
                f"the default is {DEFAULT_SERVER}."
            )
        self.address = address.rstrip("/")
        self.credentials: grpc.ChannelCredentials | None = None
        if scheme == "grpcs":
            ca_file = ca_file or os.environ.get("CROSSDOCK_CA_FILE")
            roots = Path(ca_file).read_bytes() if ca_file else None
            self.credentials = grpc.ssl_channel_credentials(roots)
        key = (api_key or os.environ.get("CROSSDOCK_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("The API key has a character that is not printable ASCII.")
        self.metadata = (("authorization", f"Bearer {key}"),) if key else ()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def _explain(self, error: Any) -> CrossdockError:
        trailers = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416
        wait = trailers.get("retry-after")
        code = trailers.get("x-crossdock-error")
        message = error.details() or error.code().name
        if error.code() is grpc.StatusCode.UNAVAILABLE and code is None:
            cause = message.rpartition("last error: ")[2]
            message = f"Cannot reach the router at {self.address}. Is it running? ({cause})"
        return CrossdockError(message, error.code(), code, float(wait) if wait else None)
