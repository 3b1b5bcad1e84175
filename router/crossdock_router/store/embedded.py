"""The default Redis: a private, real redis-server that lives in the state folder."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote

import structlog

from crossdock_router.errors import StartupError

log = structlog.get_logger()

_MAX_SOCKET_PATH = 100
_START_SECONDS = 60.0


async def redis_server() -> str:
    """Returns the redis-server on PATH, or else conda-forge's, fetched once into a cache."""
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crossdock"
    prefix = cache / "redis"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "redis.lock").open("w") as lock:
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            if not (prefix / "complete").exists():
                import rattler

                log.info("fetching_redis", into=str(prefix))
                records = await rattler.solve(
                    ["conda-forge"],
                    ["redis-server>=7"],
                    virtual_packages=rattler.VirtualPackage.detect(),
                )
                await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
                (prefix / "complete").touch()
    except Exception as error:  # rattler's errors share no base class
        raise StartupError(
            f"There is no redis-server on PATH, and fetching one from conda-forge failed: {error}. "
            "Install Redis, or name a running one with --redis."
        ) from None
    return str(prefix / "bin" / "redis-server")


class EmbeddedRedis:
    """A Redis child process. It outlives a `kill -9` of the router, and the next one adopts it."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir.resolve() / "redis"
        self._socket = self._folder / "redis.sock"
        if len(bytes(self._socket)) > _MAX_SOCKET_PATH:
            name = hashlib.sha256(bytes(self._folder)).hexdigest()[:16]
            self._socket = Path(f"/tmp/crossdock-{os.getuid()}") / f"{name}.sock"
        self._process: subprocess.Popen[bytes] | None = None
        self.url = f"unix://{quote(str(self._socket))}"

    async def __aenter__(self) -> Self:
        for folder in (self._folder, self._socket.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._socket.parent.stat().st_uid != os.getuid():
            raise StartupError(f"{self._socket.parent} belongs to another user.")
        self._lock = (self._folder / "router.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise StartupError(
                f"Another router uses the state folder {self._folder.parent}. Give this one its "
                "own --state-dir, or give both the same --redis and --blobs."
            ) from None
        try:
            await self.ensure_running()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, 10)
        else:
            await self._send(b"SHUTDOWN", 10)
        self._lock.close()

    async def ensure_running(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        if await self._send(b"PING", 0.5) is not None:
            return
        log_file = self._folder / "redis.log"
        options = {
            "port": "0",
            "unixsocket": str(self._socket),
            "unixsocketperm": "700",
            "dir": ".",
            "appendonly": "yes",
            "save": "",
            "pidfile": "redis.pid",
            "loglevel": "warning",
        }
        command = [await redis_server()]
        command += [word for name, value in options.items() for word in (f"--{name}", value)]
        with log_file.open("wb") as output:
            # Its own session, so that Ctrl-C reaches the router first and leases can go back.
            self._process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        give_up = time.monotonic() + _START_SECONDS
        while not (await self._send(b"PING", 0.5) or b"").startswith(b"+PONG"):
            if self._process.poll() is not None or time.monotonic() > give_up:
                last = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
                raise StartupError(f"The embedded Redis did not start: {last} (see {log_file})")
            await asyncio.sleep(0.02)

    async def _send(self, command: bytes, timeout: float) -> bytes | None:
        """Returns the reply, no bytes if Redis is frozen, or None if nothing listens."""
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except OSError:
            return b""
        try:
            writer.write(command + b"\r\n")
            return await asyncio.wait_for(reader.readline(), timeout)
        except OSError:
            return b""
        finally:
            writer.close()
