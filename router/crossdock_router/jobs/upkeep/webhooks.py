"""Tells tenants that their jobs have ended, at least once, with events in OpenAI's form.

A job gets an entry in its tenant's outbox in the blob store before its end is written, and the
entry goes only once the receiver has taken the event. So no crash can lose an event.
"""

import base64
import hmac
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import msgspec
import structlog

from crossdock_policies.policy.schema import Webhook
from crossdock_router.background import Background, for_each
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.records import End, Job
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.secrets import signing_key
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs, skipping_damaged
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis

log = structlog.get_logger()

DELIVER_SECONDS = 0.25
_SWEEP_SECONDS = 30.0
"""An outbox is listed this often in any case, for the entries of a replica that has died."""
_MAX_BACKOFF_SECONDS = 30.0
_TIMEOUT_SECONDS = 10.0
_GIVE_UP_SECONDS = 3 * keys.DAY
_AT_ONCE = 8


@dataclass
class _Outbox:
    """What this replica knows of one tenant's deliveries."""

    due_at: float = 0.0
    is_busy: bool = False
    failing_since: float | None = None
    cause: str = ""
    retry_at: dict[str, float] = field(default_factory=dict)


class _Unreachable(Exception):
    """The receiver does not answer, so the outbox's other events need not be tried now."""


def _event_type(job: Job, end: End) -> str:
    if job.submission.kind == "batch":
        return f"batch.{end.status}"
    if end.status == "cancelled":
        return "response.cancelled"
    if not end.totals.get("completed"):
        return "response.failed"
    return "response.incomplete" if end.totals.get("truncated") else "response.completed"


def _signed(job: Job, end: End, key: bytes) -> tuple[bytes, dict[str, str]]:
    event = {"object": "event", "id": f"evt_{job.id}", "type": _event_type(job, end)}
    body = msgspec.json.encode(event | {"created_at": int(end.at), "data": {"id": job.public_id}})
    delivery, now = f"wh_{job.id}", int(clock.now())
    signature = hmac.digest(key, f"{delivery}.{now}.".encode() + body, "sha256")
    return body, {
        "content-type": "application/json",
        "webhook-id": delivery,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


@dataclass(eq=False)
class Webhooks:
    """Each tenant has a task of its own, so that a slow receiver delays no other."""

    _live: LivePolicy
    _redis: Redis
    _blobs: Blobs
    _archive: Archive
    _background: Background
    _problem_seconds: float

    def __post_init__(self) -> None:
        self._outboxes = defaultdict[str, _Outbox](_Outbox)

    async def expect(self, job: Job) -> None:
        """Call this before the job's end is written."""
        if self._webhook_of(tenant := job.submission.tenant):
            await self._blobs.create(f"{keys.webhooks(tenant)}/{job.id}", b"{}")
            self._outboxes[tenant].due_at = 0.0

    async def deliver(self) -> None:
        for tenant, settings in self._live.current.policy.tenants.items():
            box = self._outboxes[tenant] if settings.webhook else None
            if box and settings.webhook and not box.is_busy and box.due_at <= time.monotonic():
                box.is_busy, box.due_at = True, time.monotonic() + _SWEEP_SECONDS
                self._background.start(self._empty(tenant, settings.webhook, box))

    def failures(self) -> Iterator[tuple[str, str]]:
        """Yields the tenants whose deliveries keep failing, each with the last cause."""
        for tenant, box in self._outboxes.items():
            seconds = time.monotonic() - (box.failing_since or math.inf)
            if seconds > self._problem_seconds and self._webhook_of(tenant):
                yield tenant, box.cause

    def _webhook_of(self, tenant: str) -> Webhook | None:
        settings = self._live.current.policy.tenants.get(tenant)
        return settings.webhook if settings else None

    async def _empty(self, tenant: str, webhook: Webhook, box: _Outbox) -> None:
        folder, due_at = keys.webhooks(tenant), time.monotonic() + 1
        try:
            async with try_lock(self._redis, folder) as ours:
                if ours:
                    due_at = await self._deliver_all(folder, webhook, box)
        except _Unreachable:
            box.retry_at = {}
            due_at = _retry_time(box)
        finally:
            box.is_busy, box.due_at = False, min(box.due_at, due_at)

    async def _deliver_all(self, folder: str, webhook: Webhook, box: _Outbox) -> float:
        """Returns when to try again."""
        waiting = sorted(filter(keys.is_id, await self._blobs.names(folder)))
        box.retry_at = {job_id: box.retry_at.get(job_id, 0.0) for job_id in waiting}
        due = [job_id for job_id in waiting if box.retry_at[job_id] <= time.monotonic()]
        timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
            deliver = partial(self._deliver_one, folder, webhook, box, session)
            await for_each(due, skipping_damaged(deliver), _AT_ONCE)
        if not box.retry_at:
            box.failing_since = None
        return min(box.retry_at.values(), default=box.due_at)

    async def _deliver_one(
        self,
        folder: str,
        webhook: Webhook,
        box: _Outbox,
        session: aiohttp.ClientSession,
        job_id: str,
    ) -> None:
        box.retry_at[job_id] = time.monotonic() + _SWEEP_SECONDS  # in case a blob is damaged
        job = await self._archive.read(job_id)
        if job and not job.end:
            box.retry_at[job_id] = time.monotonic() + DELIVER_SECONDS
            return
        if job and job.end and not await _post(session, webhook, job, job.end, box):
            if clock.now() - job.end.at < _GIVE_UP_SECONDS:
                box.retry_at[job_id] = _retry_time(box)
                return
            log.error("webhook_abandoned", job=job.public_id, cause=box.cause)
        await self._blobs.delete(f"{folder}/{job_id}")
        del box.retry_at[job_id]


async def _post(
    session: aiohttp.ClientSession, webhook: Webhook, job: Job, end: End, box: _Outbox
) -> bool:
    try:
        body, headers = _signed(job, end, signing_key(webhook))
        post = session.post(webhook.url, data=body, headers=headers, allow_redirects=False)
        async with post as reply:
            if 200 <= reply.status < 300:
                return True
            box.cause = f"The receiver answered {reply.status}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        # Most of aiohttp's messages hold the URL, whose path may be a secret.
        box.cause = f"The event cannot be sent: {type(error).__name__}"
        if clock.now() - end.at < _GIVE_UP_SECONDS:
            raise _Unreachable from None
    return False


def _retry_time(box: _Outbox) -> float:
    """The wait grows with the time for which deliveries have failed."""
    now = time.monotonic()
    box.failing_since = box.failing_since or now
    return now + min(_MAX_BACKOFF_SECONDS, 0.5 + (now - box.failing_since) / 2)
