"""Turns a line's reply into the result that is stored."""

import re

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_policies.claim import Claim
from crossdock_router.calls.history import History
from crossdock_router.calls.relay import Reply
from crossdock_router.errors import RouterError
from crossdock_router.jobs.run.schemas import Verdict
from crossdock_router.jobs.storage.records import Job, Line
from crossdock_router.jobs.storage.segments import LineResult, Result, line_id, output_line
from crossdock_router.telemetry.completion import added_usd_of

# Inside a JSON string these quotes would be escaped, so no answer's text can match.
_CUT_SHORT = re.compile(rb'"finish_reason": ?"length"|"reason": ?"max_output_tokens"')
_NO_WORK = dict.fromkeys(("attempts", "preemptions", "resumes", "slot_seconds", "usd"), 0)


def result_of(
    job: Job,
    line: Line,
    reply: Reply,
    claim: Claim,
    history: History,
    tries: int,
    share: tuple[float, Tokens] | None = None,
    verdict: Verdict | None = None,
) -> LineResult:
    """`share` is a row's part of its group's request, and its tokens.

    A line that fails by its `verdict` keeps the engine's answer, and its cost.
    """
    row = reply.completion
    part, tokens = share or (1.0, row.tokens)
    usd, last = row.usd and row.usd * part, row.attempts[-1] if row.attempts else None
    ours: dict[str, object] = {"lane": "batch"}
    if last is not None:
        ours |= {"pool": last.pool, "via": last.via, "device": last.device, "engine": last.engine}
        if last.revision:
            ours["revision"] = last.revision
    ours |= {
        "model": row.model,
        "attempts": tries,
        "preemptions": claim.preemptions,
        "resumes": row.resumes,
        "slot_seconds": round(part * sum([attempt.seconds for attempt in row.attempts]), 6),
        "usd": usd,
    }
    if history.partial and len(history.partial.pools) > 1:
        ours["pools"] = history.partial.pools
    code, error = reply.error.code if reply.error else "", None
    if verdict is not None:
        code, error = verdict.code, verdict._asdict() if verdict.code else None
        ours["matches_schema"] = not code
    unpriced = next(a.pool for a in row.attempts if a.price is None) if usd is None else ""
    return LineResult(
        _stored(job, line, reply.error or reply.answer, ours, error),
        line.custom_id,
        last.pool if last else "",
        tokens,
        usd,
        part * added_usd_of(row.attempts),
        unpriced,
        bool(_CUT_SHORT.search(reply.answer)),
        code,
        row.at + row.seconds,
    )


class _Response(msgspec.Struct, gc=False):
    body: msgspec.Raw


class _Earlier(msgspec.Struct, gc=False):
    response: _Response
    crossdock: dict[str, object]


def reused_result(job: Job, line: Line) -> LineResult:
    """The answer keeps its `usage`, but adds nothing to this job's tokens or cost."""
    earlier = msgspec.json.decode(line.earlier, type=_Earlier)
    answer, ours = bytes(earlier.response.body), earlier.crossdock | _NO_WORK | {"reused": True}
    result, is_cut = _stored(job, line, answer, ours), bool(_CUT_SHORT.search(answer))
    return LineResult(
        result, line.custom_id, "", Tokens(), 0.0, 0.0, "", is_cut, "", is_reused=True
    )


def result_without_attempt(job: Job, line: Line, model: str, error: RouterError) -> LineResult:
    result = _stored(job, line, error, {"lane": "batch", "model": model, **_NO_WORK})
    return LineResult(result, line.custom_id, "", Tokens(), 0.0, 0.0, "", False, error.code)


def _stored(
    job: Job,
    line: Line,
    answer: bytes | RouterError,
    ours: dict[str, object],
    error: dict[str, str] | None = None,
) -> Result:
    body: object
    if isinstance(answer, RouterError):
        status, body = answer.status.http, answer.as_openai()
        error = {"code": answer.code, "message": str(answer)}
    else:
        # In JSON a raw line break can only be white space.
        status, body = 200, msgspec.Raw(answer.replace(b"\n", b"").replace(b"\r", b""))
    response = {"status_code": status, "request_id": line_id(job.id, line.number), "body": body}
    return Result(line.number, error is None, output_line(job.id, line, response, error, ours))
