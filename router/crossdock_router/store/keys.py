"""Every Redis key and blob path. docs/storage.md describes what each holds.

Users' text never becomes part of a key or a path: it is hashed, or checked to be one of our ids.
"""

import hashlib
import json
import os
import re
import time

FORMAT = 1
_PREFIX = f"crossdock:v{FORMAT}:"
_ID = re.compile(r"[0-9a-f]{32}")

BLOB_STORE = _PREFIX + "blob-store"
RECOVERED_ON = _PREFIX + "recovered-on"
RECOVERY_REST = _PREFIX + "recovery-rest"
COUNTS_RESTORED = _PREFIX + "counts-restored"
REPLICAS = _PREFIX + "replicas"
DRAINED = _PREFIX + "drained"
POLICY = _PREFIX + "policy"
TICKETS = _PREFIX + "tickets"
CALLS = _PREFIX + "calls"
FAILED_CALLS = _PREFIX + "calls-failed"
ACTIVE_JOBS = _PREFIX + "active-jobs"
ENDED_JOBS = _PREFIX + "ended-jobs"
JUST_GONE = _PREFIX + "just-gone"
WALKED_AT = _PREFIX + "walked-at"
HOLDINGS_COUNTED = _PREFIX + "holdings-counted"
FILE_USERS = _PREFIX + "file-users"
FILE_EXPIRIES = _PREFIX + "file-expiries"

STORE_BLOB = "store.json"
POLICY_BLOBS = "policy"
JOB_MANIFESTS = "manifests/jobs"
FILE_MANIFESTS = "manifests/files"
IDEMPOTENCY_BLOBS = "idempotency"
COUNTS_BLOBS = "counts"
JOB_BLOBS = "jobs"
FILE_BLOBS = "files"


def new_id() -> str:
    """Ids sort by age."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def id_time(our_id: str) -> float:
    return int(our_id[:14], 16) / 1e6


def _hashed(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def index(kind: str, tenant: str | None) -> str:
    """The ids of a tenant's "jobs" or "files", or with None of everyone's."""
    return f"{_PREFIX}{kind}:{'all' if tenant is None else _hashed(tenant)}"


def open_jobs(tenant: str) -> str:
    return f"{_PREFIX}open-jobs:{_hashed(tenant)}"


def stored_bytes(tenant: str) -> str:
    return f"{_PREFIX}stored-bytes:{_hashed(tenant)}"


def job(job_id: str) -> str:
    return f"{_PREFIX}job:{job_id}"


def job_progress(job_id: str) -> str:
    return f"{job(job_id)}:progress"


def job_leases(job_id: str) -> str:
    return f"{job(job_id)}:leases"


def job_due(job_id: str, part: int) -> str:
    return f"{job(job_id)}:due:{part}"


def file(file_id: str) -> str:
    return f"{_PREFIX}file:{file_id}"


def response(tenant: str, response_id: str) -> str:
    return f"{_PREFIX}response:{_hashed(tenant, response_id)}"


def response_items(tenant: str) -> str:
    """What an item's hash is added to."""
    return f"{_PREFIX}item:{_hashed(tenant)}:"


def lock(chore: str) -> str:
    return f"{_PREFIX}turn:{chore}"


def flushed(replica: str) -> str:
    return f"{_PREFIX}flushed:{replica}"


def ledger(unit: str, number: int) -> str:
    """`unit` is "hour" or "day", counted from 1970 in UTC."""
    return f"{_PREFIX}ledger:{unit}:{number}"


def tenant_tokens(period: str) -> str:
    return f"{_PREFIX}tokens:{period}"


def marks_of(counts_key: str) -> str:
    return f"{counts_key}:marks"


def counts_blob(counts_key: str) -> str:
    return f"{COUNTS_BLOBS}/{counts_key.removeprefix(_PREFIX).replace(':', '-')}.json"


def timeline(number: int) -> str:
    return f"{_PREFIX}pulse:{number}"


def policy_health(version: int) -> str:
    return f"{_PREFIX}policy-health:{version}"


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


def job_file_size(job_id: str, file_id: str) -> str:
    return job_blob(job_id, f"size-{file_id}.json")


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
