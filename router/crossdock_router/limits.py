"""The limits on what callers send. docs/limits.md lists them."""

from dataclasses import dataclass

MIB = 1024 * 1024

HEADER_BYTES = 64 * 1024
BODY_MEMORY_MIB = 512  # the default for all bodies at once, with their copies
SMALL_BODY_MEMORY = 4 * MIB
GRPC_ARRIVING_MESSAGES = 3  # for each tenant
LINE_BYTES = 32 * MIB
FILE_BYTES = 16 * 1024 * MIB  # both as sent and after decompression
FILE_LINES = 10_000_000
SAMPLE_LINES = 10_000
BODY_JSON_BYTES = MIB  # the fields that a submit gives to every line
CUSTOM_ID_CHARS = 512
JOB_PARTS = 256  # different models and features in one job

STOP_STRINGS = 256
STOP_STRING_CHARS = 1024
TOOLS = 4096
CONVERSATION_ITEMS = 20_000  # of a Responses or Messages request, which the router translates
CONVERSATION_PARTS = 100_000  # the content parts of all of those items

LABELS = 32
LABEL_KEY_CHARS = 128
LABEL_VALUE_CHARS = 512
NAME_CHARS = 512
RUN_CHARS = 128
DEADLINE_SECONDS = 365 * 86400

KEYLESS_GRPC_CALLS = 256  # for each method of health and reflection
KEYLESS_GRPC_SECONDS = 5.0
HANDSHAKE_SECONDS = 10
STREAM_BUFFER_BYTES = 256 * 1024


@dataclass(frozen=True)
class Limits:
    """The limits that `Settings` carries, so that a test can reach one with little work."""

    body_bytes: int = 64 * MIB
    recorded_calls_bytes: int = 16 * MIB
    """The size in Redis of the record of recent calls."""
    partial_bytes_per_range: int = 32 * MIB
    unrecorded_result_bytes: int = 64 * MIB
    """A replica leases no more lines while it holds this many bytes that it cannot write."""
    tenant_open_jobs: int = 50_000
    tenant_stored_bytes: int = 1024 * 1024 * MIB
    response_cache_bytes: int = 256 * MIB
    """The size in Redis of the copy of stored responses, unless `maxmemory` allows less."""
    unwritten_response_bytes: int = 512 * MIB
    """A replica stores no more responses while this many bytes of them wait for the blob store."""
    tenant_uploads: int = 1024
    """Uploads in progress on each replica. The OpenAI SDK opens up to 1,000 connections."""
    keyless_connections: int = 16384
    keyless_bytes: int = 32 * MIB
    """What the HTTP connections that have shown no key may hold between them."""
    label_values: int = 200
    """The values of one label that the ledger tells apart, for each tenant and day."""
    outlier_failures: int = 5
    """An endpoint is never ejected as an outlier for fewer recent failures."""
    excused_endpoint_faults: int = 20
    """After these, an endpoint's faults count against a line, which may be what crashes engines."""
