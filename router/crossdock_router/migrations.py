"""Converts data that an earlier release stored. No other module knows the earlier formats.

Format 1 differs from format 2 in these ways:
- The totals of all replicas were one Redis hash, with a copy under `counts/`. Rows could be short,
  and could hold an absurd token count that an engine had reported.
- A plan could lack `input_bytes`, and Redis could lack the tenants' holdings.
- Results and their sizes did not escape Unicode line separators.
- A rule could use the name of an engine feature as a tag.
- Drained pools were a set in Redis. Stored responses were only in Redis, as a record and a chain of
  items, each of which began with the name of the item before it.

Every step can be repeated, and is safe while replicas of either release serve.
"""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import msgspec
import structlog
import yaml

from crossdock_policies.policy.ambiguous_needs import ambiguous_needs
from crossdock_policies.policy.load import policy_data
from crossdock_policies.policy.schema import Policy
from crossdock_router.background import for_each
from crossdock_router.calls.responses.records import Json, Stored
from crossdock_router.calls.responses.stored import Reserve, StoredResponses
from crossdock_router.fleet.drains import Drains
from crossdock_router.jobs.storage.archive import Archive, stored_ids
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import (
    INDEX_ENTRY,
    Job,
    Plan,
    escape_separators,
    id_bytes,
)
from crossdock_router.jobs.storage.results import result_files
from crossdock_router.jobs.storage.segments import (
    Result,
    Segment,
    Segments,
    encode_segment,
    segment_count,
)
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.jobs.upkeep.recovery import Recovery
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.versions import PolicyVersion
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs, Damaged, skipping_damaged
from crossdock_router.store.keys import TotalsKey
from crossdock_router.store.locks import try_lock
from crossdock_router.store.pairing import Pairing, StoreIdentity
from crossdock_router.store.redis import Redis, Script, pairs
from crossdock_router.store.totals import Record, Table, Totals
from crossdock_router.telemetry.sums import Sums

log = structlog.get_logger()

MIGRATION_SECONDS = 1.0
_AT_ONCE = 32
_MAX_SUM = 2**53
_RESPONSES_AT_ONCE = 8
_OLD_COUNTS = "counts"
_OLD_KINDS = {
    "ledger:hour": "ledger-hour",
    "ledger:day": "ledger-day",
    "tokens": "usage-month",
    "pulse": "timeline",
    "policy-health": "policy-health",
}
_ROW_LENGTHS = dict.fromkeys(("ledger-hour", "ledger-day"), len(Sums.__struct_fields__))
_ROW_LENGTHS["usage-month"] = 2
_OLD_DRAINED = f"{keys.PREFIX}drained"
_OLD_RESPONSES = f"{keys.PREFIX}response:"
_OLD_ITEMS = f"{keys.PREFIX}item:"
_WALK_ITEMS = Script("""
local items, size, name = {}, 0, arg.last
while name ~= string.rep('0', 32) do
    local entry = redis.call('GET', arg.prefix .. name)
    if not entry then return false end
    name, size = string.sub(entry, 1, 32), size + #entry
    if arg.read then table.insert(items, string.sub(entry, 33)) end
end
return arg.read and items or size
""")


class _OldResponse(msgspec.Struct):
    response: Json
    settings: str
    last_item: str
    outputs: int
    run: str


class _OldCounts(msgspec.Struct):
    key: str
    fields: dict[str, str]


class _ResultId(msgspec.Struct):
    custom_id: str


def migrated_policy(version: PolicyVersion) -> PolicyVersion:
    """Returns the version with `pools` spelled out in each rule that relied on a tag.

    Versions are converted as they are read, because the policy's history is never rewritten.
    """
    if version.format >= keys.FORMAT:
        return version
    data = policy_data(version.text)
    policy = Policy.model_validate(data)
    needs_of_rules = [ambiguous_needs(rule, policy) for rule in policy.classify]
    if not any(needs_of_rules):
        return version
    for index, (rule, needs) in enumerate(zip(policy.classify, needs_of_rules, strict=True)):
        pools = [p for p in rule.pools or policy.pools if all(p in each for each in needs.values())]
        if needs and pools:
            data["classify"][index]["pools"] = pools
        elif needs:  # The rule allowed no pool, which an empty `pools` may not say.
            data["classify"][index]["needs"] = ["no-pool"]
    text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
    return msgspec.structs.replace(version, text=text)


def _totals_key(old_key: str) -> TotalsKey | None:
    name = old_key.removeprefix(keys.PREFIX)
    for old_kind, kind in _OLD_KINDS.items():
        if name.startswith(f"{old_kind}:") and not name.endswith(":marks"):
            period = name.removeprefix(f"{old_kind}:")
            return TotalsKey("usage-minute" if "T" in period else kind, period)
    return None


def _believable(key: TotalsKey, row: list[float]) -> list[float]:
    """Clears the tokens and dollars of a row that an absurd count has overwhelmed."""
    if all(0 <= value < _MAX_SUM for value in row):
        return row
    if not key.kind.startswith("ledger"):
        return [0] * len(row)
    sums = Sums(*row)
    sums.prompt_tokens = sums.completion_tokens = sums.kept_tokens = sums.usd = 0
    sums.unpriced += 1  # Reports then say that the cost is incomplete.
    return list(msgspec.structs.astuple(sums))


async def _scan(redis: Redis, pattern: str) -> AsyncIterator[list[str]]:
    cursor = None
    while cursor != b"0":
        cursor, found = await redis.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 5000)
        yield [key.decode() for key in found]


def _old_response_key(tenant: str, response_id: str) -> str:
    digest = hashlib.sha256(json.dumps([tenant, response_id]).encode()).hexdigest()
    return _OLD_RESPONSES + digest[:32]


@dataclass(eq=False)
class OldResponses:
    """The stored responses of format 1, which are served from Redis until they are converted."""

    _redis: Redis
    _live: LivePolicy

    def __post_init__(self) -> None:
        self.may_exist = True

    async def find(self, tenant: str, response_id: str, reserve: Reserve) -> Stored | None:
        key = _old_response_key(tenant, response_id)
        if not (self.may_exist and (data := await self._redis.command("GET", key))):
            return None
        old = msgspec.json.decode(data, type=_OldResponse)

        async def walk(last: str, read: bool) -> Any:
            prefix = f"{_OLD_ITEMS}{keys.owner(tenant)}:"
            return await self._redis.run(_WALK_ITEMS, {}, prefix=prefix, last=last, read=read)

        chains = old.settings, old.last_item
        reserve(sum([await walk(last, read=False) or 0 for last in chains]), 0)
        settings, entries = [await walk(last, read=True) for last in chains]
        if settings is None or entries is None:
            return None
        items = [msgspec.json.decode(entry) for entry in reversed(entries)]
        given = len(items) - old.outputs
        response = old.response | msgspec.json.decode(settings[0]) | {"output": items[given:]}
        return Stored(response, items[:given], old.run)

    async def delete(self, tenant: str, response_id: str) -> bool:
        key = _old_response_key(tenant, response_id)
        return self.may_exist and bool(await self._redis.command("DEL", key))

    async def convert(self, responses: StoredResponses) -> None:
        """Converts those of the policy's tenants. Nobody can read the others, which just expire."""
        tenants = {"", *(self._live.current.policy.tenants or ())}
        runs: dict[tuple[str, str], list[str]] = {}
        async for found in _scan(self._redis, f"{_OLD_RESPONSES}*"):
            records = await self._redis.commands([("GET", key) for key in found])
            for key, data in zip(found, records, strict=True):
                if data:
                    old = msgspec.json.decode(data, type=_OldResponse)
                    for tenant in tenants:
                        if _old_response_key(tenant, old.response["id"]) == key:
                            runs.setdefault((tenant, old.run), []).append(old.response["id"])

        async def convert_run(run: tuple[str, str]) -> None:
            tenant = run[0]
            for response_id in sorted(runs[run]):  # A turn can then share its parent's parts.
                left_ms = await self._redis.command("PTTL", _old_response_key(tenant, response_id))
                if stored := await self.find(tenant, response_id, lambda size, values: None):
                    life = left_ms / 1000 if left_ms >= 0 else keys.DAY
                    await responses.adopt(tenant, stored, clock.now() + life)
                    if not await self.delete(tenant, response_id):  # Its owner was faster.
                        await responses.delete(tenant, response_id)

        await for_each(runs, convert_run, _RESPONSES_AT_ONCE)
        owners = {keys.owner(tenant) for tenant in tenants}
        async for found in _scan(self._redis, f"{_OLD_ITEMS}*"):
            if ours := [key for key in found if key.split(":")[-2] in owners]:
                await self._redis.command("UNLINK", *ours)


@dataclass(eq=False)
class Migration:
    """The conversion of both stores to the current format, which runs beside normal work."""

    _redis: Redis
    _blobs: Blobs
    _pairing: Pairing
    _totals: Totals
    _archive: Archive
    _queue: Queue
    _segments: Segments
    _files: Files
    _closer: Closer
    _recovery: Recovery
    _drains: Drains
    _old_responses: OldResponses
    _responses: StoredResponses

    def __post_init__(self) -> None:
        self.is_done = self._has_totals = False

    def then(self, step: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
        """Returns a step that does nothing while the stores hold an earlier format."""

        async def step_after_migration() -> None:
            if not await self._old_identity():
                await step()

        return step_after_migration

    async def run(self) -> None:
        """Converts everything, once the last replica of an earlier release has stopped."""
        if not (identity := await self._old_identity()):
            return
        await self._pairing.check()
        await self.convert_drains()
        if any(b'"format"' not in s for s in await self._redis.command("HVALS", keys.REPLICAS)):
            if not self._has_totals:
                await self.convert_totals()
            return
        async with try_lock(self._redis, "migration") as ours:
            if ours:
                await self.convert_totals()
                jobs = await stored_ids(self._blobs, keys.JOB_MANIFESTS)
                await for_each(jobs, skipping_damaged(self._convert_job), _AT_ONCE)
                files = await stored_ids(self._blobs, keys.FILE_MANIFESTS)
                await for_each(files, skipping_damaged(self._files.refresh), _AT_ONCE)
                await self._old_responses.convert(self._responses)
                await self._drains.sync()
                identity.format = keys.FORMAT
                await self._blobs.put(keys.STORE_BLOB, msgspec.json.encode(identity))
                await self._blobs.delete_folder(_OLD_COUNTS)
                await self._redis.command("DEL", _OLD_DRAINED)
                log.info("stores_migrated", format=keys.FORMAT, jobs=len(jobs))

    async def convert_drains(self) -> None:
        """Takes over the drained pools, as changes that are older than any made in this format."""
        if await self._old_identity():
            pools = await self._redis.command("SMEMBERS", _OLD_DRAINED)
            self._drains.learn({pool.decode(): (0, True) for pool in pools})

    async def convert_totals(self) -> None:
        """Turns each old hash into the record of hour 0, which precedes every replica's records."""
        if not await self._old_identity():
            return
        copies: dict[str, list[dict[str, bytes] | dict[str, str]]] = {}

        async def read_copy(name: str) -> None:
            if copy := await self._blobs.get_record(f"{_OLD_COUNTS}/{name}", _OldCounts):
                copies[copy.key] = [copy.fields]

        await for_each(await self._blobs.names(_OLD_COUNTS), skipping_damaged(read_copy), _AT_ONCE)
        async for found in _scan(self._redis, f"{keys.PREFIX}[ltp]*"):
            for old_key in filter(_totals_key, found):
                fields = pairs(await self._redis.command("HGETALL", old_key))
                copies.setdefault(old_key, []).append(fields)

        async def convert(old_key: str) -> None:
            key, table = _totals_key(old_key), Table()
            assert key is not None
            zeros = [0] * _ROW_LENGTHS.get(key.kind, 0)
            for name, text in (row for fields in copies[old_key] for row in fields.items()):
                # Sums only grow, so the larger of two copies is the later one.
                rows = table.get(name, zeros), _believable(key, msgspec.json.decode(text))
                table[name] = list(map(max, zip_longest(*rows, fillvalue=0)))
            await self._totals.put(key, "0", Record(int(sum(map(sum, table.values()))), table))

        await for_each(copies, convert, _AT_ONCE)
        self._has_totals = True

    async def _old_identity(self) -> StoreIdentity | None:
        """Returns the blob store's identity if it names an earlier format."""
        if self.is_done:
            return None
        identity = await self._blobs.get_record(keys.STORE_BLOB, StoreIdentity)
        self.is_done = identity is None or identity.format >= keys.FORMAT
        self._old_responses.may_exist = not self.is_done
        return None if self.is_done else identity

    async def _convert_job(self, job_id: str) -> None:
        if (job := await self._archive.read(job_id)) is None:
            return
        if job.plan and (plan := await self._measured_plan(job, job.plan)) != job.plan:
            await self._blobs.put(keys.job_plan(job_id), msgspec.json.encode(plan))
            job = dataclasses.replace(job, plan=plan)
        sizes, has_changed = await self._escape_results(job)
        if job.end:
            end = msgspec.structs.replace(job.end, totals=job.end.totals | sizes)
            if end != job.end:
                await self._blobs.put(keys.job_end(job_id), msgspec.json.encode(end))
            for file in result_files(job, end):
                if (stored := await self._files.find(file.id)) and stored.size != file.size:
                    await self._blobs.put(keys.file_manifest(file.id), msgspec.json.encode(file))
            await self._closer.publish(job, end)
        elif has_changed:  # Redis has the old sizes, so rebuild the job from its segments.
            await self._queue.forget(job)
            await self._recovery.find(job_id)
            await self._convert_job(job_id)
        else:
            await self._queue.update(job)

    async def _measured_plan(self, job: Job, plan: Plan) -> Plan:
        index = await self._blobs.get(keys.job_blob(job.id, "index")) or b""
        source, size, ranges = Input(self._blobs, job), 0, sum(part.ranges for part in plan.parts)
        for number in range(ranges):
            size += sum(id_bytes(line.custom_id) for line in await source.lines(number))
        if len(index) != ranges * INDEX_ENTRY.size:
            raise Damaged(f"The index of job {job.id} is cut short.")
        input_bytes = sum(length for _, length in INDEX_ENTRY.iter_unpack(index))
        return msgspec.structs.replace(plan, input_bytes=input_bytes, id_bytes=size)

    async def _escape_results(self, job: Job) -> tuple[Counter[str], bool]:
        """Returns the sizes of the job's results, and whether any segment had to be rewritten."""
        sizes, has_changed = Counter[str](), False
        for number, sequences in (await self._segments.uncounted(job.id, b"")).items():
            for sequence in sequences:
                header, stored = await self._segments.read(job.id, number, sequence)
                results = [each._replace(text=escape_separators(each.text)) for each in stored]
                if results != stored:
                    header.totals |= _sizes(results)
                    path, has_changed = keys.job_segment(job.id, number, sequence), True
                    await self._blobs.put(path, encode_segment(Segment(header, results)))
                if job.end and sequence < segment_count(job.end.progress, number):
                    sizes.update({n: v for n, v in header.totals.items() if n.endswith("_bytes")})
        return sizes, has_changed


def _sizes(results: list[Result]) -> Counter[str]:
    sizes = Counter[str]()
    for result in results:
        sizes["completed_bytes" if result.ok else "failed_bytes"] += len(result.text) + 1
        sizes["id_bytes"] += id_bytes(msgspec.json.decode(result.text, type=_ResultId).custom_id)
    return sizes
