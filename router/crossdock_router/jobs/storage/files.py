"""Stored files: uploads, and the output and error files that stand for a job's results."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.jobs.storage.holdings import LUA_WEIGH, RECORD_BYTES
from crossdock_router.jobs.storage.spool import Upload
from crossdock_router.policy.tenants import ANY_ADMIN, Caller
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.redis import Redis, Script

_LIST = Script(f"""{LUA_WEIGH}
redis.call('SET', key.file, arg.record)
for _, list in ipairs(key.lists) do redis.call('ZADD', list, 0, arg.id) end
if arg.expires_at then redis.call('ZADD', key.expiries, arg.expires_at, arg.id) end
weigh(key.stored_bytes, 'file-' .. arg.id, arg.bytes)
""")
_UNLIST = Script(f"""{LUA_WEIGH}
redis.call('DEL', key.file)
for _, list in ipairs({{key.expiries, unpack(key.lists)}}) do redis.call('ZREM', list, arg.id) end
weigh(key.stored_bytes, 'file-' .. arg.id, 0)
""")


class File(msgspec.Struct, frozen=True, kw_only=True):
    """The record of an upload, or of a job's output or error file."""

    format: int = keys.FORMAT
    id: str
    tenant: str
    created_at: float
    filename: str
    purpose: str
    size: int
    expires_at: float | None = None
    # A file of results has no blob of its own. It is read from this job's segments.
    job: str | None = None
    successes: bool = False


async def page_of_ids(
    redis: Redis,
    kind: str,
    caller: Caller,
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> list[str]:
    key = keys.index(kind, None if caller.admin else caller.tenant)
    command, start, end = (
        ("ZREVRANGEBYLEX", "+", "-") if newest_first else ("ZRANGEBYLEX", "-", "+")
    )
    found = await redis.command(
        command, key, f"({after}" if after else start, end, "LIMIT", 0, limit
    )
    return [our_id.decode() for our_id in found]


def file_id(public_id: str) -> str:
    our_id = public_id.removeprefix("file-")
    if not keys.is_id(our_id):
        raise _no_such_file(public_id)
    return our_id


def _keys_of(file: File) -> dict[str, str | list[str]]:
    return {
        "file": keys.file(file.id),
        "lists": [keys.index("files", tenant) for tenant in (None, file.tenant)],
        "expiries": keys.FILE_EXPIRIES,
        "stored_bytes": keys.stored_bytes(file.tenant),
    }


def _no_such_file(public_id: str) -> RouterError:
    return RouterError("not_found", f"There is no file {public_id[:80]!r}.")


@dataclass(eq=False)
class Files:
    """The files of the Files API. The blob store holds them, and Redis lists them."""

    _redis: Redis
    _blobs: Blobs

    async def store(self, file: File, upload: Upload) -> File:
        await self._blobs.put(keys.file_blob(file.id), upload.path)
        file = await self._blobs.settle(keys.file_manifest(file.id), file)
        with contextlib.suppress(StoreUnavailable):  # the file exists, and recovery will list it
            await self._index(file)
        return file

    async def add(self, file: File) -> None:
        """Adds a file of results, unless a caller has already deleted it."""
        await self._blobs.settle(keys.file_manifest(file.id), file)
        await self.refresh(file.id)

    async def out_of_step(self) -> list[str]:
        """Returns the files that only one of the two stores lists."""
        names = await self._blobs.names(keys.FILE_MANIFESTS)
        stored = filter(keys.is_id, (name.removesuffix(".json") for name in names))
        differing = {our_id for our_id in stored if f"{our_id}.deleted" not in names}
        after = None
        while ids := await page_of_ids(self._redis, "files", ANY_ADMIN, after, 1000):
            differing.symmetric_difference_update(ids)
            after = ids[-1]
        return sorted(differing, reverse=True)

    async def refresh(self, our_id: str) -> None:
        listed = await self._redis.command("GET", keys.file(our_id))
        if file := await self.find(our_id):
            await self._index(file)
        elif listed:
            await self._unlist(msgspec.json.decode(listed, type=File))

    async def expired(self, now: float, retention: float) -> AsyncIterator[File]:
        """Yields the files to delete. A result file without an expiry is deleted with its job."""
        for our_id in await self._redis.command("ZRANGEBYSCORE", keys.FILE_EXPIRIES, 0, now):
            if record := await self._redis.command("GET", keys.file(our_id.decode())):
                yield msgspec.json.decode(record, type=File)
        async for file in self.each(ANY_ADMIN, newest_first=False):
            if keys.id_time(file.id) + retention >= now:
                return
            if not (file.job or file.expires_at) and file.created_at + retention < now:
                yield file

    async def _index(self, file: File) -> None:
        await self._redis.run(
            _LIST,
            _keys_of(file),
            id=file.id,
            record=msgspec.json.encode(file),
            expires_at=file.expires_at,
            bytes=0 if file.job else RECORD_BYTES + file.size,  # Results count toward their job.
        )

    async def find(self, our_id: str) -> File | None:
        file = await self._blobs.get_record(keys.file_manifest(our_id), File)
        if file and file.job and await self._blobs.get(keys.file_tombstone(our_id)) is not None:
            return None
        return file

    async def get(self, caller: Caller, public_id: str) -> File:
        file = await self.find(file_id(public_id))
        expired = file is not None and file.expires_at is not None and file.expires_at < clock.now()
        if file is None or expired or not caller.owns(file.tenant):
            raise _no_such_file(public_id)
        return file

    async def each(
        self, caller: Caller, after: str | None = None, newest_first: bool = True
    ) -> AsyncIterator[File]:
        while ids := await page_of_ids(self._redis, "files", caller, after, 200, newest_first):
            for record in await self._redis.command("MGET", *map(keys.file, ids)):
                if record:
                    yield msgspec.json.decode(record, type=File)
            after = ids[-1]

    def content(self, file: File) -> AsyncIterator[bytes]:
        return self._blobs.read(keys.file_blob(file.id), file.size)

    async def delete(self, file: File) -> None:
        if file.job is None:
            await self.remove(file.id)
        else:
            # Recovery remakes the missing files of a job, so this one is only marked.
            await self._blobs.create(keys.file_tombstone(file.id), b"{}")
            await self._unlist(file)

    async def remove(self, our_id: str) -> None:
        for path in (keys.file_manifest, keys.file_blob, keys.file_tombstone):
            await self._blobs.delete(path(our_id))
        await self.refresh(our_id)

    async def _unlist(self, file: File) -> None:
        await self._redis.run(_UNLIST, _keys_of(file), id=file.id)
