"""Turns what an engine said to a line, or to a group of them, into results."""

import re

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_policies.work import Work
from crossdock_router.calls.call import EngineRequest
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import usd_of
from crossdock_router.jobs.storage.costs import counts_of_line
from crossdock_router.jobs.storage.records import Line
from crossdock_router.jobs.storage.segments import Outcome, Result, line_id, output_line

# Inside a JSON string these quotes would be escaped, so no answer's text can match.
_CUT_SHORT = re.compile(rb'"finish_reason": ?"length"|"reason": ?"max_output_tokens"')


def outcome_of(
    line: Line,
    work: Work,
    request: EngineRequest,
    tries: int,
    answer: bytes | RouterError,
    share: tuple[float, Tokens] | None = None,
) -> Outcome:
    """`share` is the line's part of its group's request, and its tokens."""
    assert work.job is not None
    body: object
    if isinstance(answer, RouterError):
        status, body, code, truncated = answer.status.http, answer.as_openai(), answer.code, False
        error = {"code": code, "message": str(answer)}
    else:
        status, error, code, truncated = 200, None, "", bool(_CUT_SHORT.search(answer))
        # In JSON a raw line break can only be white space.
        body = msgspec.Raw(answer.replace(b"\n", b"").replace(b"\r", b""))
    partial = request.transcript.partial if request.transcript else None
    ours: dict[str, object] = {"lane": "batch"}
    pool, tokens, attempts = "", Tokens(), request.attempts
    if attempts:
        last = attempts[-1]
        pool, tokens = last.endpoint.pool, last.tokens
        ours |= {"pool": pool, "via": last.via}
        ours |= {"device": last.endpoint.device, "engine": last.endpoint.engine}
    part, tokens = share or (1.0, tokens)
    usd = (whole := usd_of(attempts)) and whole * part
    ours |= {
        "model": work.model,
        "attempts": tries,
        "preemptions": work.preemptions,
        "resumes": partial.resumes if partial else 0,
        "slot_seconds": round(part * sum([attempt.seconds for attempt in attempts]), 6),
        "usd": usd,
    }
    if partial and len(partial.pools) > 1:
        ours["pools"] = partial.pools
    response = {"status_code": status, "request_id": line_id(work.job, line.number), "body": body}
    result = Result(line.number, error is None, output_line(work.job, line, response, error, ours))
    unpriced = next((a.endpoint.pool for a in attempts if a.usd is None), "") if usd is None else ""
    return Outcome(
        result, line.custom_id, pool, tokens, counts_of_line(usd, unpriced, truncated, code)
    )
