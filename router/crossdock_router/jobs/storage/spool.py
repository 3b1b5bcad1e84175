"""Local scratch space for uploads, so that a large file never sits in memory."""

import asyncio
import contextlib
import hashlib
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from crossdock_router import limits
from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.store import keys


@dataclass(frozen=True)
class Upload:
    path: Path  # its folder is scratch space for as long as the upload lives
    size: int
    sha256: str


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"The router cannot store the file: {error.strerror}.") from None


class Spool:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "spool"

    @contextlib.asynccontextmanager
    async def receive(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[Upload]:
        path = self._folder / keys.new_id() / "upload"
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
                if size > limits.FILE_BYTES:
                    limit = limits.FILE_BYTES // limits.MIB
                    raise RouterError("too_large", f"A file may have {limit:,} MiB.")
                buffer += chunk
                if len(buffer) >= limits.MIB:
                    await asyncio.to_thread(append, buffer)
                    buffer = bytearray()
            await asyncio.to_thread(append, buffer)
            yield Upload(path, size, digest.hexdigest())
        finally:
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True))

    async def delete_abandoned(self, before: float) -> None:
        """Removes what a killed router left."""
        for folder in self._folder.glob("*"):
            if keys.is_id(folder.name) and keys.id_time(folder.name) < before:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
