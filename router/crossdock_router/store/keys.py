"""Every Redis key and blob path. docs/storage.md describes what each holds.

Users' text never becomes part of a key or a path: it is hashed, or checked to be one of our ids.
"""

import hashlib
import json
import os
import re
import time
from typing import NamedTuple

from crossdock_router.store import clock

FORMAT = 2
"""The version of the stored data. `migrations.py` converts earlier ones."""
HOUR, DAY = 3600, 86400
LEDGER_HOURS, LEDGER_DAYS = 8 * 24, 400
LEDGER_STEP_SECONDS = 300
PREFIX = "crossdock:v1:"
_TOTALS_SECONDS = {
    "ledger-step": 3 * HOUR,
    "ledger-hour": LEDGER_HOURS * HOUR,
    "ledger-day": LEDGER_DAYS * DAY,
    "usage-minute": 180,
    "usage-month": 35 * DAY,
    "timeline": 900,
    "policy-health": 7 * DAY,
}
_TOTALS_BLOB = re.compile(r"([a-z-]+)/([0-9-]+)/([0-9]+(?:-[0-9a-z]+)?)\.json")
_ID = re.compile(r"[0-9a-f]{32}")

BLOB_STORE = PREFIX + "blob-store"
RECOVERED_ON = PREFIX + "recovered-on"
RECOVERY_DONE = PREFIX + "recovery-rest"
REPLICAS = PREFIX + "replicas"
LOST_REPLICAS = PREFIX + "lost-replicas"
DRAINS = PREFIX + "drains"
POLICY = PREFIX + "policy"
CALLS = PREFIX + "calls"
FAILED_CALLS = PREFIX + "calls-failed"
REJECTED_CALLS = PREFIX + "calls-rejected"
RECORD_BEGAN = PREFIX + "calls-began"
CALL_QUESTIONS = PREFIX + "call-questions"
ACTIVE_JOBS = PREFIX + "active-jobs"
ENDED_JOBS = PREFIX + "ended-jobs"
BAD_ENDS = PREFIX + "bad-ends"
JUST_CLOSED = PREFIX + "just-gone"
WALKED_AT = PREFIX + "walked-at"
HOLDINGS_COUNTED = PREFIX + "holdings-counted"
FILE_USERS = PREFIX + "file-users"
FILE_EXPIRIES = PREFIX + "file-expiries"
RESPONSE_CACHE = PREFIX + "response-cache"
RESPONSE_BYTES = PREFIX + "response-bytes"
RESPONSES_SWEPT = PREFIX + "responses-swept"

STORE_BLOB = "store.json"
RESERVE_BLOB = "reserve"
POLICY_BLOBS = "policy"
JOB_MANIFESTS = "manifests/jobs"
FILE_MANIFESTS = "manifests/files"
IDEMPOTENCY_BLOBS = "idempotency"
TOTALS_BLOBS = "totals"
STAGING_BLOBS = "staging"
JOB_BLOBS = "jobs"
FILE_BLOBS = "files"
DRAIN_BLOBS = "drains"
CONVERSATION_BLOBS = "conversations"


def new_id() -> str:
    """Returns an id of 32 hex digits. Ids sort by age."""
    return f"{int(clock.now() * 1e6):014x}{os.urandom(9).hex()}"


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def id_time(our_id: str) -> float:
    return int(our_id[:14], 16) / 1e6


def _hashed(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def index(kind: str, tenant: str | None) -> str:
    """The key that lists a tenant's "jobs" or "files". With no tenant, it lists everyone's."""
    return f"{PREFIX}{kind}:{'all' if tenant is None else _hashed(tenant)}"


def open_jobs(tenant: str) -> str:
    return f"{PREFIX}open-jobs:{_hashed(tenant)}"


def stored_bytes(tenant: str) -> str:
    return f"{PREFIX}stored-bytes:{_hashed(tenant)}"


def job(job_id: str) -> str:
    return f"{PREFIX}job:{job_id}"


def job_progress(job_id: str) -> str:
    return f"{job(job_id)}:progress"


def job_spent(job_id: str) -> str:
    return f"{job(job_id)}:spent"


def job_leases(job_id: str) -> str:
    return f"{job(job_id)}:leases"


def job_due(job_id: str, part: int) -> str:
    return f"{job(job_id)}:due:{part}"


def file(file_id: str) -> str:
    return f"{PREFIX}file:{file_id}"


def owner(tenant: str) -> str:
    """The name under which a tenant's responses are stored."""
    return _hashed(tenant)


def response_record(owner: str, response_id: str) -> str:
    return f"responses/{owner}/{response_id}.json"


def conversation(owner: str, conversation_id: str) -> str:
    return f"{CONVERSATION_BLOBS}/{owner}/{conversation_id}"


def webhooks(tenant: str) -> str:
    """The folder of the tenant's events that are yet to be delivered."""
    return f"webhooks/{_hashed(tenant)}"


def call_answers(question: str) -> str:
    return f"{PREFIX}call-answers:{question}"


def lock(chore: str) -> str:
    return f"{PREFIX}turn:{chore}"


class TotalsKey(NamedTuple):
    """The name of a table of sums: its kind, and the period or policy version that it covers."""

    kind: str
    period: str

    @property
    def keep_seconds(self) -> int:
        """How long the table is kept after its last change."""
        return _TOTALS_SECONDS[self.kind]

    @property
    def is_durable(self) -> bool:
        return self.keep_seconds > HOUR

    @property
    def redis(self) -> str:
        return f"{PREFIX}totals:{self.kind}:{self.period}"

    @property
    def folder(self) -> str:
        return f"{TOTALS_BLOBS}/{self.kind}/{self.period}"

    def blob(self, record_name: str) -> str:
        return f"{self.folder}/{record_name}.json"


def parse_totals_blob(path: str) -> tuple[TotalsKey, str] | None:
    """Returns the key and the record name of a path below `TOTALS_BLOBS`."""
    found = _TOTALS_BLOB.fullmatch(path)
    is_ours = found and found[1] in _TOTALS_SECONDS
    return (TotalsKey(found[1], found[2]), found[3]) if found and is_ours else None


def ledger(unit: str, number: int) -> TotalsKey:
    """`unit` is "step" (five minutes), "hour" or "day". `number` counts them from 1970 in UTC."""
    return TotalsKey(f"ledger-{unit}", str(number))


def minute_usage(now: float) -> TotalsKey:
    return TotalsKey("usage-minute", time.strftime("%Y-%m-%dT%H:%M", time.gmtime(now)))


def month_usage(now: float) -> TotalsKey:
    return TotalsKey("usage-month", time.strftime("%Y-%m", time.gmtime(now)))


def timeline(number: int) -> TotalsKey:
    return TotalsKey("timeline", str(number))


def policy_health(version: int) -> TotalsKey:
    return TotalsKey("policy-health", str(version))


def policy_blob(version: int) -> str:
    return f"{POLICY_BLOBS}/{version:08d}.json"


def job_manifest(job_id: str) -> str:
    return f"{JOB_MANIFESTS}/{job_id}.json"


def job_blobs(job_id: str) -> str:
    return f"{JOB_BLOBS}/{job_id}"


def job_blob(job_id: str, name: str) -> str:
    return f"{job_blobs(job_id)}/{name}"


def job_plan(job_id: str) -> str:
    return job_blob(job_id, "plan.json")


def job_control(job_id: str, revision: int) -> str:
    return job_blob(job_id, f"control-{revision}.json")


def job_stop(job_id: str) -> str:
    return job_blob(job_id, "stop.json")


def job_seal(job_id: str) -> str:
    return job_blob(job_id, "seal.json")


def job_end(job_id: str) -> str:
    return job_blob(job_id, "end.json")


def job_segments(job_id: str) -> str:
    return job_blob(job_id, "results")


def job_segment(job_id: str, range_number: int, sequence: int) -> str:
    return f"{job_segments(job_id)}/{range_number}-{sequence}"


def job_partials(job_id: str) -> str:
    return job_blob(job_id, "partials")


def job_partial(job_id: str, range_number: int) -> str:
    return f"{job_partials(job_id)}/{range_number}.json"


def file_manifest(file_id: str) -> str:
    return f"{FILE_MANIFESTS}/{file_id}.json"


def file_tombstone(file_id: str) -> str:
    return f"{FILE_MANIFESTS}/{file_id}.deleted"


def file_blob(file_id: str) -> str:
    return f"{FILE_BLOBS}/{file_id}"


def idempotency_blob(tenant: str, key: str) -> str:
    return f"{IDEMPOTENCY_BLOBS}/{_hashed(tenant, key)}.json"
