"""The connection to Redis. Every call ends within seconds, with an answer or StoreUnavailable."""

import asyncio
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
import structlog
from redis import asyncio as aioredis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    NoScriptError,
    ReadOnlyError,
    RedisError,
)
from redis.exceptions import ConnectionError as RedisConnectionError

from crossdock_router.errors import StartupError, StoreUnavailable
from crossdock_router.store.batcher import Batcher

log = structlog.get_logger()

TIMEOUT_SECONDS = 3.0
_CONNECTIONS = 32
_WARN_EVERY_SECONDS = 10
_HOST = re.compile(r"(\[[^]]+\]|[^:]*)(:[0-9]*)?")

_LUA_BATCH = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function run(key, arg)
%s
end
local replies = {}
for i, call in ipairs(ARGV) do replies[i] = run(unpack(cmsgpack.unpack(call))) or false end
return replies
"""


class Script:
    """The body of a Lua function that runs atomically in Redis.

    The body reads its keys as `key.NAME`, its arguments as `arg.NAME`, and Redis's clock as `now`,
    so replicas' clocks need not agree. It must be idempotent: a lost reply makes it run again.
    """

    def __init__(self, body: str) -> None:
        self.text = _LUA_BATCH % body
        self.sha = hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest()


def _for_lua(value: object) -> object:
    """Packs bytes as a MessagePack string, because Redis cannot unpack the binary type."""
    if isinstance(value, bytes):
        return msgspec.Raw(b"\xdb" + len(value).to_bytes(4) + value)
    return value


class Redis:
    """A client for one Redis master, reached directly or through Sentinel."""

    def __init__(self, url: str) -> None:
        self.address = _address_of(url)
        self.up = True
        self._warned_at, self._has_warned = -float(_WARN_EVERY_SECONDS), False
        self._sentinels: list[aioredis.Redis] = []
        self._batchers: dict[Script, Batcher] = {}
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": None,
            "socket_connect_timeout": 2.0,
            # One retry replaces a connection that went stale while Redis restarted.
            "retry": Retry(NoBackoff(), 1, (RedisConnectionError,)),
        }
        try:
            if urlsplit(url).scheme.endswith("+sentinel"):
                self._client = self._through_sentinel(url, options)
            else:
                self._client = aioredis.Redis.from_url(url, **options)
            self._client.connection_pool.make_connection()  # rejects unknown URL options now
        except (ValueError, TypeError, RedisError) as error:
            # The library's errors quote parts of the URL.
            has_secret = "@" in url or "password" in url
            raise _not_a_url("" if has_secret else f" ({error})") from None
        # Raw replies are the same for a command, a pipeline and a script.
        self._client.response_callbacks.clear()

    async def command(self, *words: Any) -> Any:
        return await self._ask(lambda: self._client.execute_command(*words))

    async def commands(self, commands: Sequence[Sequence[Any]], atomic: bool = False) -> list[Any]:
        pipeline = self._client.pipeline(transaction=atomic)
        for words in commands:
            pipeline.execute_command(*words)
        return list(await self._ask(pipeline.execute)) if commands else []

    async def members(self, key: str, candidates: Sequence[str]) -> set[str]:
        """Returns the candidates that are in a sorted set."""
        found: set[str] = set()
        for start in range(0, len(candidates), 1000):
            page = candidates[start : start + 1000]
            scores = await self.command("ZMSCORE", key, *page)
            found.update(name for name, score in zip(page, scores, strict=True) if score)
        return found

    async def run(
        self, script: Script, keys: Mapping[str, str | list[str]], /, **arguments: object
    ) -> Any:
        """Returns the script's reply. Concurrent calls of one script share a round trip."""
        if script not in self._batchers:
            self._batchers[script] = Batcher(partial(self._run_batch, script))
        packed = msgspec.msgpack.encode([keys, {n: _for_lua(v) for n, v in arguments.items()}])
        return await self._batchers[script].call((keys.values(), packed))

    async def _run_batch(self, script: Script, calls: list[tuple[Any, bytes]]) -> Any:
        declared: set[str] = set()
        for keys, _ in calls:
            for key in keys:
                declared.update([key] if isinstance(key, str) else key)
        words = (len(declared), *declared, *(packed for _, packed in calls))

        async def evaluate() -> Any:
            try:
                return await self._client.execute_command("EVALSHA", script.sha, *words)
            except NoScriptError:
                return await self._client.execute_command("EVAL", script.text, *words)

        return await self._ask(evaluate)

    async def close(self) -> None:
        for client in (self._client, *self._sentinels):
            await client.connection_pool.disconnect()

    async def _ask(self, call: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._connections:
                reply = await call()
        except (RedisError, OSError) as error:
            cause = _cause(error)
            # A full or read-only Redis answers some calls and fails others, many times a second.
            if not self._has_warned and time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
                self._warned_at, self._has_warned = time.monotonic(), True
                log.warning("redis_unavailable", redis=self.address, cause=cause)
            self.up = False
            if isinstance(error, ReadOnlyError):
                # After a managed failover the name leads to the new master, so reconnect.
                await self._client.connection_pool.disconnect(inuse_connections=False)
            raise StoreUnavailable(
                f"Redis at {self.address} is unavailable ({cause}). Interactive calls still work."
            ) from None
        self.up = True
        if self._has_warned:
            self._has_warned = False
            log.info("redis_available", redis=self.address)
        return reply

    def _through_sentinel(self, url: str, options: dict[str, Any]) -> aioredis.Redis:
        parts = urlsplit(url)
        name, _, database = parts.path.strip("/").partition("/")
        if not name:
            raise ValueError("it names no master")
        addresses = [urlsplit(f"//{address}") for address in self.address.split(",")]
        shared: dict[str, Any] = dict(parse_qsl(parts.query))
        sentinel_password = shared.pop("sentinel_password", None)
        if parts.scheme.startswith("rediss"):
            shared["ssl"] = True
        sentinel = aioredis.Sentinel(
            [(address.hostname or "", address.port or 26379) for address in addresses],
            sentinel_kwargs={
                **shared,
                "password": sentinel_password,
                "socket_timeout": 0.5,
                "socket_connect_timeout": 0.5,
                "retry": Retry(NoBackoff(), 0),
            },
        )
        self._sentinels = sentinel.sentinels
        master: aioredis.Redis = sentinel.master_for(
            unquote(name),
            db=int(database or 0),
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            **options,
            **shared,
        )
        return master


def _address_of(url: str) -> str:
    """Returns the part of the URL that may be printed. It never holds a password."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _not_a_url() from None
    hosts = parts.netloc.rpartition("@")[2]
    is_valid = all(_HOST.fullmatch(host) for host in hosts.split(","))
    cut_short = parts.netloc and "@" in parts.path + re.sub("=[^&]*", "", parts.query)
    if "://" not in url or parts.fragment or cut_short or not is_valid:
        raise _not_a_url()
    return hosts or parts.path


def _not_a_url(cause: str = "") -> StartupError:
    return StartupError(
        f"--redis is not a Redis URL{cause}. Use redis://HOST:PORT, rediss:// for TLS, "
        "or redis+sentinel://HOST:PORT,HOST:PORT/NAME. In a password, write / as %2F, "
        "? as %3F, # as %23, & as %26 and [ as %5B."
    )


def _cause(error: Exception) -> str:
    if isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError):
        return "it is a Redis Cluster, which Crossdock cannot use; use one master, or Sentinel"
    return str(error).rstrip(".") or f"no answer within {TIMEOUT_SECONDS:g} s"


def info_field(info: bytes, name: str) -> str:
    """Returns one field of a reply to INFO."""
    found = re.search(rf"^{name}:(\S+)", info.decode(errors="replace"), re.MULTILINE)
    return found[1] if found else "unknown"


def pairs(flat: Sequence[bytes]) -> dict[str, bytes]:
    """Returns the hash that Redis has sent as a flat list of names and values."""
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}
