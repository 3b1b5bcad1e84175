"""A Redis master and its replica under Sentinel, as real processes."""

import contextlib

from redis import asyncio as aioredis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from crossdock_router.store.embedded import redis_server
from support.stack import RedisServer
from support.waiting import until

_MASTER = "crossdock"


class SentinelGroup:
    def __init__(self, password, sentinel_password, certificates):
        self.servers, self.sentinels = [], []
        self._password, self._sentinel_password = password, sentinel_password
        self._certificates = certificates

    @classmethod
    async def start(cls, stack, password=None, sentinel_password=None, certificates=None):
        group = cls(password, sentinel_password, certificates)
        options = ["--repl-diskless-sync-delay", 0]
        if password:
            options += ["--requirepass", password, "--masterauth", password]
        master = await stack.redis(*options, certificates=certificates)
        following = ("--replicaof", "127.0.0.1", master.port)
        replica = await stack.redis(*options, *following, certificates=certificates)
        group.servers = [master, replica]
        await until(lambda: group.in_step(replica))
        for _ in range(3):
            await group._start_sentinel(stack, master)
        await group.ready_to_fail_over()
        return group

    @property
    def url(self):
        scheme, query = "redis", []
        if self._certificates:
            scheme, query = "rediss", [f"ssl_ca_certs={self._certificates.ca}"]
        if self._sentinel_password:
            query.append(f"sentinel_password={self._sentinel_password}")
        login = f":{self._password}@" if self._password else ""
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        return f"{scheme}+sentinel://{login}{hosts}/{_MASTER}?{'&'.join(query)}"

    async def ask(self, server, *words):
        """The reply, or None if the server gives none."""
        password = self._sentinel_password if server in self.sentinels else self._password
        tls = (
            {"ssl": True, "ssl_ca_certs": str(self._certificates.ca)} if self._certificates else {}
        )
        client = aioredis.Redis(
            host="127.0.0.1",
            port=server.port,
            password=password,
            protocol=2,
            socket_timeout=2,
            retry=Retry(NoBackoff(), 0),
            **tls,
        )
        client.response_callbacks.clear()
        with contextlib.suppress(RedisError):
            async with client:
                return await client.execute_command(*words)

    async def master(self):
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", _MASTER)
        _, port = await until(lambda: self.ask(self.sentinels[-1], *question))
        return next(server for server in self.servers if server.port == int(port))

    def other(self, server):
        return next(other for other in self.servers if other is not server)

    async def in_step(self, replica):
        return b"master_link_status:up" in (await self.ask(replica, "INFO", "replication") or b"")

    async def ready_to_fail_over(self):
        async def ready():
            for sentinel in self.sentinels:
                status = await self.ask(sentinel, "INFO", "sentinel") or b""
                if b"status=ok" not in status or b"slaves=1,sentinels=3" not in status:
                    return False
            return await self.in_step(self.other(await self.master()))

        await until(ready, 120)

    async def replaced(self, old_master):
        async def promoted():
            return await self.master() is not old_master

        await until(promoted, 120)

    async def restart(self, server):
        """In the role that Sentinel now gives it, as a pod's start script would find out."""
        master = await self.master()
        command = server.command
        server.command = (
            command[: command.index("--replicaof")] if "--replicaof" in command else command
        )
        if master is not server:
            server.command = [*server.command, "--replicaof", "127.0.0.1", str(master.port)]
        await server.start()

    async def _start_sentinel(self, stack, master):
        lines = [
            f"sentinel monitor {_MASTER} 127.0.0.1 {master.port} 2",
            f"sentinel down-after-milliseconds {_MASTER} 1500",
            f"sentinel failover-timeout {_MASTER} 3000",
        ]
        if self._password:
            lines.append(f"sentinel auth-pass {_MASTER} {self._password}")
        if self._sentinel_password:
            lines.append(f"requirepass {self._sentinel_password}")
        folder = stack.path("sentinel")
        sentinel = RedisServer(await redis_server(), folder, ["--sentinel"], self._certificates)
        (folder / "sentinel.conf").write_text("\n".join(lines) + "\n")
        sentinel.command.insert(1, str(folder / "sentinel.conf"))
        self.sentinels.append(await sentinel.start())
        stack.cleanup.callback(sentinel.kill)
