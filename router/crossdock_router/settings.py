"""What `crossdock serve` is told. None of it belongs in the policy."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from crossdock_router.limits import BODY_MEMORY_MIB, Limits
from crossdock_router.timings import Timings


class Address(NamedTuple):
    """A host and port to listen on."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.strip().rpartition(":")
        if "/" in host or not (port.isascii() and port.isdigit() and int(port) < 65536):
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"), int(port))

    @property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def web_origin(text: str) -> str:
    """Returns the origin as a browser writes it in the `Origin` header."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", origin):
        raise ValueError("an origin is SCHEME://HOST[:PORT], as in https://app.example.com, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "crossdock"


@dataclass(frozen=True)
class Settings:
    """The configuration of one replica."""

    policy: Path
    grpc: Address = Address("127.0.0.1", 50051)  # noqa: RUF009
    http: Address = Address("127.0.0.1", 8080)  # noqa: RUF009
    monitor: Address | None = None
    redis: str | None = None
    state_dir: Path = field(default_factory=default_state_dir)
    blobs: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_anonymous: bool = False
    cors_origin: tuple[str, ...] = ()
    body_memory: int = BODY_MEMORY_MIB
    retention: float = 30 * 86400
    drain_delay: float = 0.0
    drain_timeout: float = 60.0
    log_calls: bool = False
    limits: Limits = field(default_factory=Limits)
    timings: Timings = field(default_factory=Timings)
