"""Reads and writes the blobs of a local folder.

obstore does not sync files, and an acknowledged write must survive a power cut. Concurrent calls
go to a thread in batches, since a thread switch or a disk flush costs more than a small blob.
"""

# pathlib would take more CPU than the system calls.
# ruff: noqa: PTH102, PTH103, PTH120

import asyncio
import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from crossdock_router.store import keys
from crossdock_router.store.batcher import Batcher
from crossdock_router.store.reserve import Reserve

_THREADS = 32
_CALLS_PER_THREAD = 32
_READ_BYTES = 120 * 1024  # A larger buffer would be mapped and unmapped for each read.
_MAX_SEPARATE_SYNCS = 8
"""For more paths than this, one sync of the whole file system is faster."""
_syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)  # Only Linux has it.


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
        self._reserve = Reserve(path / keys.RESERVE_BLOB)
        self._reserve.fill()
        self._threads = ThreadPoolExecutor(_THREADS, "blobs")
        self._reads = Batcher(self._read_batch)
        self._writes = Batcher(partial(self._in_threads, self._write_all))

    async def read(self, name: str) -> bytes:
        return bytes(_raised(await self._reads.call(f"{self.path}/{name}")))

    async def write(self, name: str, content: bytes | Path, replace: bool) -> None:
        write = _Write(f"{self.path}/{name}", content, replace)
        if isinstance(content, Path):  # A long copy must not delay a batch.
            _raised(*await self._in_threads(self._write_all, [write]))
        elif name.startswith(f"{keys.POLICY_BLOBS}/"):
            await asyncio.to_thread(self._write_with_reserve, write, len(content))
        else:
            _raised(await self._writes.call(write))

    def _write_with_reserve(self, write: _Write, size: int) -> None:
        # Another program may take the space that was released, so this can need several tries.
        while error := self._write_all([write])[0]:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._reserve.release(size):
                raise error
        self._reserve.fill()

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
        staged = [f"{self._staging}/{keys.new_id()}" for _ in writes]
        folders: set[str] = set()
        try:
            errors = [_outcome(_stage, *pair) for pair in zip(writes, staged, strict=True)]
            self._sync(staged)
            for index, write in enumerate(writes):
                errors[index] = errors[index] or _outcome(_move, write, staged[index], folders)
        finally:
            for path in staged:
                _outcome(os.unlink, path)
        self._sync(folders)
        return errors

    def _sync(self, paths: Collection[str]) -> None:
        syncfs = _syncfs if len(paths) > _MAX_SEPARATE_SYNCS else None
        for path in [self._staging] if syncfs else paths:
            with contextlib.suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as descriptor:
                if not syncfs:
                    os.fsync(descriptor)
                elif syncfs(descriptor):
                    raise OSError(code := ctypes.get_errno(), os.strerror(code))


def _outcome(step: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the step's result or its error, so that one failure does not fail a whole batch."""
    try:
        return step(*arguments)
    except OSError as error:
        return error.with_traceback(None)


def _raised(result: Any) -> Any:
    if isinstance(result, OSError):
        raise type(result)(*result.args)
    return result


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """Yields a descriptor. `open` makes more system calls, and each waits for the GIL again."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read_all(paths: list[str]) -> list[bytes | OSError]:
    return [_outcome(_read, path) for path in paths]


def _read(path: str) -> bytes:
    with _opened(path, os.O_RDONLY) as descriptor:
        return b"".join(iter(partial(os.read, descriptor, _READ_BYTES), b""))


def _stage(write: _Write, staged: str) -> None:
    if isinstance(write.content, Path):
        shutil.copyfile(write.content, staged)
        return
    with _opened(staged, os.O_WRONLY | os.O_CREAT) as descriptor:
        left = memoryview(write.content)
        while left:
            left = left[os.write(descriptor, left) :]


def _move(write: _Write, staged: str, changed_folders: set[str]) -> None:
    move, folder = os.replace if write.replace else os.link, os.path.dirname(write.target)
    changed_folders.add(folder)
    try:
        move(staged, write.target)
    except FileNotFoundError:
        _make_folder(folder, changed_folders)
        move(staged, write.target)


def _make_folder(folder: str, changed_folders: set[str]) -> None:
    changed_folders.add(parent := os.path.dirname(folder))
    try:
        os.mkdir(folder)
    except FileExistsError:
        pass
    except FileNotFoundError:
        _make_folder(parent, changed_folders)
        os.makedirs(folder, exist_ok=True)
