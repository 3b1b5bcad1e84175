"""One request to an engine, and what both HTTP clients do with its answer."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz

import msgspec

from crossdock_backends.failures import EngineFailure, Silent

CONNECT_SECONDS = 5.0
IDLE_SECONDS = 3.0
"""How long an idle connection is kept. vLLM closes it at 5 s, and closing first avoids a race."""
MAX_ANSWER_BYTES = 256 * 1024 * 1024
ANSWER_TOO_LARGE = "The engine's answer is larger than 256 MiB."
_MAX_RETRY_AFTER_SECONDS = 3600.0

Request = tuple[str, str, bytes | None]
"""The request's target, its extra header lines, and its body if it is a POST."""

OnStream = Callable[[bytes], bool]
"""Takes bytes of an event stream, and returns whether they reset the exchange's timeout."""


class Exchange(msgspec.Struct, eq=False):
    """One request and its answer. Await `done`, and always call `close`."""

    done: asyncio.Future[None]
    request: Request
    on_stream: OnStream | None
    timeout: float
    """The most seconds that may pass with no progress."""
    status: int = 0
    streamed: bool = False
    body: bytes = b""
    retry_after: float | None = None
    channel: "Channel | None" = None
    connecting: asyncio.Task[None] | None = None

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
        self.close()

    def close(self) -> None:
        """Closes the connection if the answer is still coming, which makes the engine abort."""
        self.on_stream = None
        if self.connecting is not None:
            self.connecting.cancel()
            self.connecting = None
        if self.channel is not None:
            self.channel.drop()

    def set_paused(self, paused: bool) -> None:
        if self.channel is not None:
            self.channel.set_paused(paused)


class Channel(ABC):
    """A carrier of one exchange at a time, which tracks how long the engine has been silent."""

    def __init__(self) -> None:
        self._exchange: Exchange | None = None
        self._headers: dict[bytes, bytes] = {}
        self._paused = self.has_output = False
        # Reading the clock for each chunk would cost more than a flag that the sweep resets.
        self._active = True
        self._silent_since = 0.0

    @abstractmethod
    def drop(self) -> None:
        """Closes the connection, without telling the exchange."""

    @abstractmethod
    def set_paused(self, paused: bool) -> None:
        """Stops or restarts reading, so that a slow caller holds the engine back."""

    @property
    def streaming(self) -> bool:
        return self._exchange is not None and self._exchange.on_stream is not None

    def fail(self, error: Exception) -> None:
        if self._exchange is not None:
            self._exchange.fail(error)
        else:
            self.drop()

    def silence(self, now: float) -> float:
        return 0.0 if self._active else now - self._silent_since

    def decoded_within(self, seconds: float, now: float) -> bool:
        """Whether tokens came recently. A paused channel is no evidence about the engine."""
        return self.has_output and not self._paused and self.silence(now) < seconds

    def check_silence(self, now: float) -> None:
        if self._active or self._paused:
            self._active, self._silent_since = False, now
            return
        limit = self._exchange.timeout if self._exchange else IDLE_SECONDS
        if self.silence(now) >= limit:
            self.fail(Silent(f"The engine was silent for {limit:g} s."))

    def _detach(self) -> None:
        if self._exchange is not None:
            self._exchange.channel = None
            self._exchange = None

    def _read_head(self, exchange: Exchange, status: int) -> None:
        exchange.status = status
        if status != 200:
            exchange.retry_after = _seconds_from_now(self._header(b"retry-after").decode("latin-1"))
            return
        if b"content-encoding" in self._headers or b"Content-Encoding" in self._headers:
            coding = self._header(b"content-encoding").strip().lower()
            if coding in (b"gzip", b"x-gzip", b"deflate", b"br", b"zstd"):
                raise EngineFailure(
                    f"The engine answered in {coding.decode()}, though asked not to compress."
                )
        if exchange.on_stream is not None:
            content_type = self._header(b"content-type").lower()
            exchange.streamed = content_type.startswith(b"text/event-stream")

    def _header(self, name: bytes) -> bytes:
        return next((value for key, value in self._headers.items() if key.lower() == name), b"")


def _seconds_from_now(retry_after: str) -> float | None:
    try:
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return None
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds > 0 else None
