"""Local scratch space for uploads, so that a large file never sits in memory."""

import asyncio
import contextlib
import hashlib
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from crossdock_router import limits
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.jobs.storage.quotas import Quotas
from crossdock_router.store import keys

_SMALL_BYTES = 64 * 1024
_BUFFER_BYTES = 128 * 1024
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Upload:
    """A file that has arrived in the spool."""

    path: Path  # its folder is scratch space for as long as the upload lives
    size: int
    sha256: str
    small: bool  # True if the file is small even after decompression.

    @property
    def table(self) -> Path:
        return self.path.with_name("table")

    def without_table(self, table_bytes: int) -> "Upload":
        """Moves the upload's last bytes to `table`."""
        if not 0 < table_bytes < self.size:
            raise invalid("table_bytes is not within the upload.", "table_bytes")
        size = self.size - table_bytes
        with _disk_errors(), self.path.open("r+b") as whole, self.table.open("wb") as table:
            whole.seek(size)
            shutil.copyfileobj(whole, table)
            whole.truncate(size)
        return replace(self, size=size)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"The router cannot store the file: {error.strerror}.") from None


class Spool:
    """The folder on this replica's disk that holds uploads while they are checked."""

    def __init__(self, state_dir: Path, quotas: Quotas) -> None:
        self._folder = state_dir / "spool"
        self._quotas = quotas

    @contextlib.asynccontextmanager
    async def receive(self, chunks: AsyncIterable[bytes], tenant: str) -> AsyncIterator[Upload]:
        """Admits and spools a file that is uploaded without a submit."""
        async with self._quotas.admit(tenant), self.hold(chunks, tenant) as upload:
            yield upload

    @contextlib.asynccontextmanager
    async def hold(
        self, chunks: AsyncIterable[bytes], tenant: str, is_new: bool = True
    ) -> AsyncIterator[Upload]:
        """Spools an admitted file. Only a new file counts against the tenant's limit."""
        path, quota = self._folder / keys.new_id() / "upload", self._quotas.of[tenant]
        digest, size, buffer = hashlib.sha256(), 0, bytearray()

        def append(data: bytearray) -> None:
            with _disk_errors():
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(data)
            digest.update(data)

        try:
            async for chunk in chunks:
                size += len(chunk)
                if is_new:
                    quota.arriving_bytes += len(chunk)
                    quota.check_stored_bytes()
                if size > limits.FILE_BYTES:
                    limit = limits.FILE_BYTES // limits.MIB
                    raise RouterError("too_large", f"A file may have {limit:,} MiB.")
                buffer += chunk
                if len(buffer) > _BUFFER_BYTES:
                    async with quota.disk:
                        await asyncio.to_thread(append, buffer)
                    buffer = bytearray()
            small = size <= _SMALL_BYTES and not buffer.startswith(_GZIP)
            async with contextlib.nullcontext() if small else quota.large_files:
                await asyncio.to_thread(append, buffer)
                yield Upload(path, size, digest.hexdigest(), small)
        finally:
            quota.arriving_bytes -= size if is_new else 0
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True))

    async def delete_abandoned(self, before: float) -> None:
        """Removes what a killed router left."""
        for folder in self._folder.glob("*"):
            if keys.is_id(folder.name) and keys.id_time(folder.name) < before:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
