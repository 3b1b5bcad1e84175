"""The blob store: a local folder, S3 or GCS, through obstore."""

import asyncio
import re
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
import structlog
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError, PreconditionError
from obstore.store import LocalStore, from_url

from crossdock_backends.urls import printable, with_printable_urls
from crossdock_router.errors import StartupError, StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.folder import Folder
from crossdock_router.timings import Timings

log = structlog.get_logger()

_Record = TypeVar("_Record")
_CHUNK_BYTES = 1024 * 1024
_RETRY: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=4)}


class Damaged(StoreUnavailable):
    """The store answers, but a blob is missing or is not what was written."""


def skipping_damaged(step: Callable[[str], Awaitable[None]]) -> Callable[[str], Awaitable[None]]:
    """Returns a step that logs a damaged blob, so that one such blob does not stop a whole pass."""

    async def guarded(name: str) -> None:
        try:
            await step(name)
        except Damaged as error:
            log.error("blob_damaged", cause=str(error))

    return guarded


def _decode(path: str, data: bytes, kind: type[_Record]) -> _Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"The blob {path} is damaged: {error}.") from None


class Blobs:
    """A client for the blob store. Every failure is raised as `StoreUnavailable`."""

    def __init__(self, location: str, first_byte_timeout: float = Timings.blob_first_byte) -> None:
        self.first_byte_timeout = first_byte_timeout  # obstore only limits whole transfers.
        self.location = printable(location) if "://" in location else location
        self._warned_at = 0.0
        self._folder: Folder | None = None
        try:
            if location.startswith("file://") or "://" not in location:
                path = unquote(urlsplit(location).path) if "://" in location else location
                self._folder = Folder(Path(path).expanduser().resolve(), first_byte_timeout)
                self._store: Any = LocalStore(self._folder.path)
            elif "@" in location.partition("?")[0] and re.match(r"[^/]+//[^/@]*:", location):
                raise ValueError("give the credentials in the environment, not in the URL")
            else:
                self._store = from_url(location, retry_config=_RETRY)
        except (BaseError, OSError, ValueError) as error:
            raise StartupError(
                f"Cannot use {self.location} as the blob store: {_cause(error)}"
            ) from None

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    async def get(self, path: str) -> bytes | None:
        with self._errors():
            try:
                if self._folder is not None:
                    return await self._folder.read(path)
                async with asyncio.timeout(self.first_byte_timeout):
                    answer = await self._store.get_async(path)
                return bytes(await answer.bytes_async())
            except (FileNotFoundError, NotFoundError):
                return None

    async def get_record(self, path: str, kind: type[_Record]) -> _Record | None:
        data = await self.get(path)
        return None if data is None else _decode(path, data, kind)

    async def get_range(self, path: str, start: int, length: int) -> bytes:
        with self._errors():
            try:
                data = bytes(await self._store.get_range_async(path, start=start, length=length))
            except (FileNotFoundError, NotFoundError):
                raise Damaged(f"The blob store has lost {path}.") from None
            except BaseError:
                # Each store has its own error for a range that starts past the end.
                async with asyncio.timeout(self.first_byte_timeout):
                    if (await self._store.head_async(path))["size"] > start:
                        raise
                data = b""
        if len(data) < length:
            raise Damaged(f"The blob {path} is cut short.")
        return data

    async def read(self, path: str, size: int) -> AsyncIterator[bytes]:
        # In ranges, so that a slow reader holds no request open against the store's timeout.
        for start in range(0, size, _CHUNK_BYTES):
            yield await self.get_range(path, start, min(_CHUNK_BYTES, size - start))

    async def put(self, path: str, content: bytes | Path) -> None:
        with self._errors():
            if self._folder is not None:
                await self._folder.write(path, content, replace=True)
            else:
                await self._store.put_async(path, content, max_concurrency=4)

    async def create(self, path: str, content: bytes) -> bytes | None:
        """Writes the blob unless it exists. Returns what was there, or None if this call wrote."""
        with self._errors():
            try:
                if self._folder is not None:
                    await self._folder.write(path, content, replace=False)
                else:
                    await self._store.put_async(path, content, mode="create", use_multipart=False)
            except (FileExistsError, AlreadyExistsError, PreconditionError):
                return bytes(await (await self._store.get_async(path)).bytes_async())
        return None

    async def settle(self, path: str, record: _Record) -> _Record:
        """Writes the record unless one exists, and returns the record that is stored."""
        earlier = await self.create(path, msgspec.json.encode(record))
        return record if earlier is None else _decode(path, earlier, type(record))

    async def names(self, folder: str) -> dict[str, float]:
        """Returns the blobs below a folder, each with the time when it was written."""
        return {name: at async for page in self.pages(folder) for name, at in page.items()}

    async def pages(self, folder: str) -> AsyncIterator[dict[str, float]]:
        listing = self._store.list(folder, chunk_size=1000)
        while True:
            with self._errors():
                async with asyncio.timeout(self.first_byte_timeout):
                    page = await anext(listing, None)
            if page is None:
                return
            yield {
                entry["path"].removeprefix(f"{folder}/"): entry["last_modified"].timestamp()
                for entry in page
            }

    async def folders(self, folder: str) -> list[str]:
        with self._errors():
            listing = await self._store.list_with_delimiter_async(folder)
        return [path.rpartition("/")[2] for path in listing["common_prefixes"]]

    async def delete(self, path: str) -> None:
        with self._errors():
            try:
                await self._store.delete_async(path)
            except (FileNotFoundError, NotFoundError):
                return

    async def delete_folder(self, folder: str) -> None:
        with self._errors():
            if self._folder is not None:
                await asyncio.to_thread(
                    shutil.rmtree, self._folder.path / folder, ignore_errors=True
                )
            elif paths := [f"{folder}/{name}" for name in await self.names(folder)]:
                await self._store.delete_async(paths)

    def delete_folder_if_empty(self, folder: str) -> None:
        """Only a local folder outlasts its last blob."""
        if self._folder is not None:
            with suppress(OSError):
                (self._folder.path / folder).rmdir()

    async def delete_abandoned_writes(self, before: float) -> None:
        for name, written in (await self.names(keys.STAGING_BLOBS)).items():
            if written < before:
                await self.delete(f"{keys.STAGING_BLOBS}/{name}")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            timed_out = isinstance(error, TimeoutError) and not error.args
            cause = (
                f"no answer within {self.first_byte_timeout:g} s" if timed_out else _cause(error)
            )
            if time.monotonic() - self._warned_at > 10:
                self._warned_at = time.monotonic()
                log.warning("blob_store_failed", blobs=self.location, cause=cause)
            raise StoreUnavailable(f"The blob store failed: {cause}") from None


def _cause(error: Exception) -> str:
    return (
        getattr(error, "strerror", None) or with_printable_urls(str(error).partition("\n")[0])[:300]
    )
