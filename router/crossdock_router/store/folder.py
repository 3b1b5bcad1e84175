"""Reads and writes the blobs of a local folder.

obstore does not sync files, and an acknowledged write must survive a power cut. Concurrent calls
go to a thread in batches, since a thread switch or a disk flush costs more than a small blob.
"""

# pathlib would take more CPU than the system calls.
# ruff: noqa: PTH103, PTH108, PTH110, PTH120, PTH123

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from crossdock_router.store import keys
from crossdock_router.store.batcher import Batcher

_THREADS = 32
_CALLS_PER_THREAD = 32


class _Write(NamedTuple):
    target: str
    content: bytes | Path
    replace: bool


class Folder:
    """A blob store on a local or network file system. Its methods raise `OSError`."""

    def __init__(self, path: Path, read_timeout: float) -> None:
        self.path, self._read_timeout = path, read_timeout
        self._staging = f"{path}/{keys.STAGING_BLOBS}"
        os.makedirs(self._staging, exist_ok=True)
        self._threads = ThreadPoolExecutor(_THREADS, "blobs")
        self._reads = Batcher(self._read_batch)
        self._writes = Batcher(partial(self._in_threads, self._write_all))

    async def read(self, name: str) -> bytes:
        return bytes(_raised(await self._reads.call(f"{self.path}/{name}")))

    async def write(self, name: str, content: bytes | Path, replace: bool) -> None:
        write = _Write(f"{self.path}/{name}", content, replace)
        if isinstance(content, Path):  # A long copy must not delay a batch.
            _raised(*await self._in_threads(self._write_all, [write]))
        else:
            _raised(await self._writes.call(write))

    async def _read_batch(self, paths: list[str]) -> list[Any]:
        async with asyncio.timeout(self._read_timeout):
            return await self._in_threads(_read_all, paths)

    async def _in_threads(
        self, work: Callable[[Any], Sequence[Any]], items: list[Any]
    ) -> list[Any]:
        loop = asyncio.get_running_loop()
        parts = (items[n : n + _CALLS_PER_THREAD] for n in range(0, len(items), _CALLS_PER_THREAD))
        chunks = await asyncio.gather(
            *(loop.run_in_executor(self._threads, work, p) for p in parts)
        )
        return [result for chunk in chunks for result in chunk]

    def _write_all(self, writes: list[_Write]) -> list[OSError | None]:
        """Takes all the writes through each step together, so that they share disk flushes."""
        errors: list[OSError | None] = [None] * len(writes)
        staged = [f"{self._staging}/{keys.new_id()}" for _ in writes]
        folders: set[str] = set()
        for step in (_stage, _sync_staged, partial(_move, folders)):
            for index, write in enumerate(writes):
                try:
                    if errors[index] is None:
                        step(write, staged[index])
                except OSError as error:
                    errors[index] = error.with_traceback(None)
        for path in staged:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        for path in folders:
            with contextlib.suppress(FileNotFoundError):  # Retention has just removed it.
                _sync(path)
        return errors


def _raised(result: Any) -> Any:
    if isinstance(result, OSError):
        raise type(result)(*result.args)
    return result


def _read_all(paths: list[str]) -> list[bytes | OSError]:
    results: list[bytes | OSError] = []
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                results.append(file.readall())
        except OSError as error:
            results.append(error.with_traceback(None))
    return results


def _stage(write: _Write, staged: str) -> None:
    if isinstance(write.content, Path):
        shutil.copyfile(write.content, staged)
        return
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        left = memoryview(write.content)
        while left:
            left = left[os.write(descriptor, left) :]
        if hasattr(os, "posix_fadvise"):  # Linux starts to write the file out, and does not wait.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _sync_staged(_: _Write, staged: str) -> None:
    _sync(staged)


def _move(changed_folders: set[str], write: _Write, staged: str) -> None:
    move, folder = os.replace if write.replace else os.link, os.path.dirname(write.target)
    changed_folders.add(folder)
    try:
        move(staged, write.target)
    except FileNotFoundError:
        missing = folder
        while not os.path.exists(missing := os.path.dirname(missing)):
            changed_folders.add(missing)
        changed_folders.add(missing)
        os.makedirs(folder, exist_ok=True)
        move(staged, write.target)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
