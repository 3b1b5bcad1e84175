"""The connection to Redis. Every call ends within seconds, with an answer or StoreUnavailable."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import structlog
from redis import asyncio as aioredis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoScriptError, RedisError

from crossdock_router.errors import StartupError, StoreUnavailable

log = structlog.get_logger()

PATIENCE_SECONDS = 3.0
_CONNECTIONS = 32

# Scripts read Redis's clock, so that replicas' clocks need not agree about a lease.
LUA_NOW = "local clock = redis.call('TIME') local now = clock[1] + clock[2] / 1e6\n"


class Script:
    """Lua that must be idempotent: a call can run and then be repeated after a lost reply."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


class Redis:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.address = parts.netloc.rpartition("@")[2] or parts.path
        self.up = True
        self._sentinels: list[aioredis.Redis] = []
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": None,
            "socket_connect_timeout": 2.0,
            # One retry replaces a connection that went stale while Redis restarted.
            "retry": Retry(NoBackoff(), 1, (RedisConnectionError,)),
        }
        try:
            if parts.scheme.endswith("+sentinel"):
                self._client = self._through_sentinel(url, options)
            else:
                self._client = aioredis.Redis.from_url(url, **options)
            self._client.connection_pool.make_connection()  # rejects unknown URL options now
        except (ValueError, TypeError, RedisError) as error:
            raise StartupError(
                f"--redis is not a Redis URL ({error}). Use redis://HOST:PORT, rediss:// for TLS, "
                "or redis+sentinel://HOST:PORT,HOST:PORT/NAME."
            ) from None
        # Raw replies are the same for a command, a pipeline and a script.
        self._client.response_callbacks.clear()

    async def command(self, *words: Any) -> Any:
        return await self._ask(lambda: self._client.execute_command(*words))

    async def commands(self, commands: Sequence[Sequence[Any]], atomic: bool = False) -> list[Any]:
        pipeline = self._client.pipeline(transaction=atomic)
        for words in commands:
            pipeline.execute_command(*words)
        return list(await self._ask(pipeline.execute)) if commands else []

    async def run(self, script: Script, keys: Sequence[str], *arguments: Any) -> Any:
        async def evaluate() -> Any:
            words = (len(keys), *keys, *arguments)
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
            async with asyncio.timeout(PATIENCE_SECONDS), self._turns:
                reply = await call()
        except (RedisError, OSError) as error:
            cause = str(error).rstrip(".") or f"no answer within {PATIENCE_SECONDS:g} s"
            if self.up:
                log.warning("redis_unavailable", redis=self.address, cause=cause)
            self.up = False
            raise StoreUnavailable(
                f"Redis at {self.address} is unavailable ({cause}). Interactive calls still work."
            ) from None
        if not self.up:
            log.info("redis_available", redis=self.address)
            self.up = True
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


def pairs(flat: Sequence[bytes]) -> dict[str, bytes]:
    """A hash, from the flat list that Redis sends."""
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}
