"""What is stored about a job. Its status is derived from which records exist."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import msgspec

from crossdock_router.store import clock
from crossdock_router.store.keys import FORMAT

NANO = 1e9
RANGE_LINES = 64
RANGE_BYTES = 1024 * 1024
INDEX_ENTRY = struct.Struct("<QI")  # where a range starts in the input blob, and its length

# A range's byte in the progress string: the number of its segments, and this bit once it is full.
RANGE_COMPLETE = 0x80


def escape_separators(json_text: bytes) -> bytes:
    """Returns the JSON with U+0085, U+2028 and U+2029 escaped. Some readers end lines at them."""
    if json_text.isascii():
        return json_text
    escaped = json_text.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028")
    return escaped.replace(b"\xe2\x80\xa9", rb"\u2029")


def id_bytes(custom_id: str) -> int:
    """The size of a custom id in a result's line."""
    return len(escape_separators(msgspec.json.encode(custom_id)))


class Problem(msgspec.Struct, frozen=True):
    """A fault in a job file, with its line number if it has one."""

    line: int | None
    message: str
    code: str = "invalid_request"

    def __str__(self) -> str:
        return self.message if self.line is None else f"line {self.line}: {self.message}"


class Reading(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The submit options that say how to turn a job file's rows into requests."""

    model: str = ""
    prompt_field: str = ""
    template: str = ""
    id_field: str = ""
    route: str = ""
    system: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    body_json: str = ""
    sample: int = 0
    seed: int = 0


class Line(msgspec.Struct, array_like=True, gc=False):
    """One line of the input blob. `number` counts the job's lines from zero."""

    number: int
    custom_id: str
    body: msgspec.Raw
    earlier: msgspec.Raw = msgspec.Raw()  # In a part that is reused, the result to copy.


class Part(msgspec.Struct, kw_only=True):
    """A job's lines that have the same model, needs and size, in consecutive ranges."""

    named_model: str
    model: str
    route: str
    needs: list[str]
    lines: int = 0
    first_range: int = 0
    ranges: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    max_tokens: int | None = 0  # the sum, or None if a line has no limit
    scoring: bool = False
    first_line: int = 0  # in the file, for error messages
    # Where lines were put beside others with their prefix: the first range, and how many.
    reordered: dict[int, int] = {}
    no_chat_form: str = ""  # why these Responses lines cannot go as chat
    first_lines: list[int] = []  # A few line numbers, for a warning about the context length.
    above_context: int = 0  # by estimate, every line needs more than this
    single_inputs: bool = False  # True only if no line embeds a list of inputs.
    is_reused: bool = False  # Its lines hold earlier results, and go to no engine.

    def spans(self) -> Iterator[range]:
        """Yields the ranges in the smallest groups whose lines all precede the next group's."""
        offset = 0
        while offset < self.ranges:
            count = self.reordered.get(offset, 1)
            yield range(self.first_range + offset, self.first_range + offset + count)
            offset += count


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    """A job's manifest: who submitted which file, and with which options."""

    format: int = FORMAT
    id: str
    kind: str = "batch"  # or "response", for one call with `background: true`
    tenant: str
    created_at: float
    window: float
    input_file_id: str
    filename: str = ""
    endpoint: str = ""
    reading: Reading = Reading()
    labels: dict[str, str] = {}
    eval: bool = False
    pool: str | None = None
    retry_of: str | None = None
    idempotency_blob: str | None = None
    output_seconds: int | None = None  # how long its result files last
    resume: bool = True
    previous_response: str | None = None
    headers: dict[str, str] = {}  # The headers that rules read or pools forward.
    revision: str | None = None
    reuse_of: str | None = None
    max_usd: float | None = None


class Sample(msgspec.Struct, frozen=True):
    """The rows that `--sample` drew from a file, and what is known of the whole job."""

    of_lines: int
    rows: list[int]
    slots: int = 0
    prompt_tokens: int = 0  # Estimated for the whole file.
    max_tokens: int | None = None  # The most that any line may write, if all have a limit.
    priced_by_time: bool = False
    reused_lines: int = 0


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The result of checking a job's file. Only a plan with parts goes into Redis."""

    at: float
    parts: list[Part]
    id_bytes: int  # The size of all custom ids, from which a stopped job's error file is sized.
    eval: bool
    pool: str | None
    warnings: list[str] = []
    problems: list[Problem] = []
    tenant_pools: list[str] | None = None  # These apply even if the tenant is removed.
    table_format: str = ""  # The format of the blob with the input's rows, if there is one.
    table_bytes: int = 0
    sample: Sample | None = None
    input_bytes: int = 0  # The size of the input blob.

    @classmethod
    def without_lines(cls, problems: list[Problem]) -> Self:
        """Returns the plan of a refused file, or of a job that stopped before its check."""
        return cls(at=clock.now(), parts=[], id_bytes=0, eval=False, pool=None, problems=problems)

    @property
    def total(self) -> int:
        return sum(part.lines for part in self.parts)

    @property
    def prompt_tokens(self) -> int:
        """The estimate for the lines that go to an engine."""
        return sum(part.prompt_tokens for part in self.parts if not part.is_reused)

    @property
    def reused_lines(self) -> int:
        return sum(part.lines for part in self.parts if part.is_reused)


class Control(msgspec.Struct, frozen=True):
    """A job's deadline, pause flag and `max_usd`. Each change is a new revision, from 1."""

    revision: int
    deadline_at: float
    paused: bool = False
    max_usd: float | None = None


class Stop(msgspec.Struct, frozen=True):
    """The record that a job was cancelled or has expired, so that no more lines start."""

    at: float
    status: str  # "cancelled" or "expired"


class End(msgspec.Struct, frozen=True, kw_only=True):
    """A job's final status and totals."""

    at: float
    status: str
    totals: dict[str, int] = {}
    problems: list[Problem] = []
    output_file_id: str | None = None
    error_file_id: str | None = None
    progress: bytes = b""  # kept in the blob only


class SegmentHeader(msgspec.Struct):
    """The first line of a segment: the lines that it covers, and what they add to the totals."""

    format: int
    part: int
    last: bool  # with this segment, every line of the range has a result
    lines: list[tuple[int, bool]]
    totals: dict[str, int]


class IdempotencyRecord(msgspec.Struct, frozen=True):
    """The job that an idempotency key made, and a hash of its file and options."""

    format: int
    job: str
    fingerprint: str


RECORDS = {"submission": Submission, "plan": Plan, "control": Control, "stop": Stop, "end": End}


@dataclass(frozen=True)
class Job:
    """A job's records, and its progress as Redis last reported it."""

    submission: Submission
    plan: Plan | None = None
    control: Control | None = None
    stop: Stop | None = None
    end: End | None = None
    # Sums over the committed segments: completed, failed, done:PART, pool:NAME and others.
    totals: dict[str, int] = field(default_factory=dict)
    # For each part: the ranges that nobody holds, and those under a live lease.
    ranges: list[tuple[int, int]] = field(default_factory=list)
    changed_at: float = 0.0  # By Redis's clock, while the job is open.
    final_progress: bytes | None = None  # Only the commit of the job's last segment returns it.

    @property
    def id(self) -> str:
        return self.submission.id

    @property
    def public_id(self) -> str:
        return f"{'resp' if self.submission.kind == 'response' else 'batch'}_{self.id}"

    @property
    def deadline_at(self) -> float:
        original = self.submission.created_at + self.submission.window
        return self.control.deadline_at if self.control else original

    @property
    def paused(self) -> bool:
        return bool((self.control and self.control.paused) or self.is_at_max_usd) and not self.end

    @property
    def max_usd(self) -> float | None:
        return self.control.max_usd if self.control else self.submission.max_usd

    @property
    def is_at_max_usd(self) -> bool:
        most = self.max_usd
        is_reached = most is not None and self.totals.get("nano_usd", 0) >= most * NANO
        return is_reached and self.lines_left > 0

    @property
    def total(self) -> int:
        return self.plan.total if self.plan else 0

    @property
    def completed(self) -> int:
        return self.totals.get("completed", 0)

    @property
    def failed(self) -> int:
        """Once the job has ended, this includes the lines that never ran."""
        return self.total - self.completed if self.end else self.totals.get("failed", 0)

    @property
    def lines_left(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def stored_bytes(self) -> int:
        """The size of the job's input, its table and, once it has ended, its results."""
        if self.plan is None:
            return 0
        totals = self.end.totals if self.end else {}
        given = self.plan.input_bytes + self.plan.table_bytes
        return given + totals.get("completed_bytes", 0) + totals.get("failed_bytes", 0)

    @property
    def leased(self) -> int:
        """The number of ranges under a live lease."""
        return sum(held for _, held in self.ranges)

    @property
    def status(self) -> str:
        if self.end:
            return self.end.status
        if self.stop:
            return "cancelling" if self.stop.status == "cancelled" else "finalizing"
        if self.plan is None:
            return "validating"
        return "in_progress" if self.lines_left else "finalizing"
