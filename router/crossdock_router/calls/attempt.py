"""One attempt on one endpoint: chooses how to send the request, and says how that ended."""

import asyncio

import structlog

from crossdock_backends.answers import judge_answer
from crossdock_backends.dialects import TOKEN_API
from crossdock_backends.failures import EngineError, EngineFailure
from crossdock_backends.routes import ONLY_READ, PATHS
from crossdock_backends.streams import output_strings
from crossdock_backends.usage import Tokens
from crossdock_policies.claim import Progress
from crossdock_router.calls.bodies import TOO_DEEP
from crossdock_router.calls.engine_message import safe_message
from crossdock_router.calls.prompt_size import BYTES_PER_TOKEN
from crossdock_router.calls.request import Request
from crossdock_router.calls.resuming.by_text import run_as_text
from crossdock_router.calls.resuming.by_tokens import run_as_tokens
from crossdock_router.calls.resuming.eligibility import ways_to_resume
from crossdock_router.calls.resuming.forwarded import forward_stream
from crossdock_router.calls.retries import Outcome
from crossdock_router.calls.revisions import OtherRevision, check_revision
from crossdock_router.calls.upstream import CannotResume, Upstream
from crossdock_router.fleet.failures import callers_error, cause_of, kind_of
from crossdock_router.fleet.slots import Moved, Preempted
from crossdock_router.store import clock

log = structlog.get_logger()

_ASSUMED_CONTEXT = 32_768


async def attempt(upstream: Upstream) -> Outcome:
    """Raises nothing but a cancellation."""
    row, history = upstream.attempt, upstream.history
    try:
        if history.partial is not None:
            answer = await _resume(upstream)
        elif upstream.sink is not None:
            answer = await forward_stream(upstream)
        elif upstream.slot.resumable and not history.verbatim:
            answer = await _run_resumably(upstream, upstream.slot.claim.resumes_with)
        else:
            answer = await _send_whole(upstream)
        if upstream.named_version:
            await check_revision(upstream)
    except OtherRevision as failure:
        row.outcome, history.partial = "preempted", None
        outcome = Outcome("moved")
        if history.has_sent:
            row.outcome, row.message = "engine_failed", str(failure)
            outcome.failure = failure.with_traceback(None)
    except Preempted as cut:
        row.outcome = "preempted"
        outcome = Outcome("moved" if isinstance(cut, Moved) else "preempted")
    except EngineFailure as failure:
        # A traceback would hold the request's body in a reference cycle.
        outcome = _judge_failure(upstream, failure.with_traceback(None))
    except RecursionError:
        # The body was parsed higher up the stack, where there was just enough room.
        upstream.is_modified = False
        outcome = _judge_failure(upstream, EngineError(TOO_DEEP, 400))
    except asyncio.CancelledError:
        _estimate_unseen_work(upstream)
        raise
    except Exception:
        log.exception("attempt_crashed", request_id=upstream.request.id)
        row.outcome, outcome = "internal", Outcome("internal")
    else:
        row.outcome = "ok"
        upstream.endpoint.succeeded(after_rejection=history.verbatim)
        return Outcome("answered", answer)
    finally:
        row.seconds = clock.now() - row.started
    _keep_partial(upstream, outcome)
    return outcome


async def _send_whole(upstream: Upstream) -> bytes:
    request, slot = upstream.request, upstream.slot
    claim, route, decode_seconds = slot.claim, request.route, 0.0
    if claim.lane == "batch" and not slot.endpoint.group.can_resume(claim):
        # The pool's timeout limits silence, and a long answer is silent until its last token.
        most = slot.endpoint.group.context(claim.model) or _ASSUMED_CONTEXT
        tokens_to_write = most if claim.max_tokens is None else min(most, claim.max_tokens)
        decode_seconds = slot.pace * tokens_to_write
    answer = await upstream.post(PATHS[route], upstream.body(), decode_seconds)
    vectors = request.fields.vectors() if route == "embeddings" else None
    per_prompt = request.fields.per_prompt if request.sequences > 1 else 1
    answer, tokens = judge_answer(answer, route, per_prompt, vectors)
    if tokens and request.sequences > 1 and upstream.endpoint.dialect.counts_one_choice:
        tokens = tokens.at_least(_estimate_whole(request, answer))
    upstream.attempt.tokens = tokens or _estimate_whole(request, answer)
    return upstream.renamed(answer)


def _estimate_whole(request: Request, answer: bytes) -> Tokens:
    """Estimates the counts of an answer that has no usage, or one that cannot be true."""
    output = 0 if request.route in ONLY_READ else sum(map(len, output_strings(answer)))
    return Tokens(request.prompt_tokens, output // BYTES_PER_TOKEN)


async def _run_resumably(upstream: Upstream, ways: frozenset[str]) -> bytes:
    ways &= upstream.endpoint.features
    fields = upstream.request.fields
    # A stream flows more evenly as text, but the token API can take back a token at the seam.
    is_exact_as_text = not (fields.wants_logprobs or fields.return_token_ids)
    if TOKEN_API in ways and not (len(ways) > 1 and upstream.sink and is_exact_as_text):
        return await run_as_tokens(upstream)
    return await run_as_text(upstream) if ways else await _send_whole(upstream)


async def _resume(upstream: Upstream) -> bytes:
    """Continues the partial answer if this endpoint runs the same model. Otherwise it restarts."""
    history, endpoint, claim = upstream.history, upstream.endpoint, upstream.slot.claim
    assert history.partial is not None
    await endpoint.confirm_weights()
    ways = ways_to_resume(upstream.request, history.partial) & endpoint.features
    weights = endpoint.weights.get(claim.model)
    # New weights at the same path cannot be seen, so an eval needs the very same process.
    is_same_process = (history.partial.url, history.partial.epoch) == (endpoint.url, endpoint.epoch)
    is_same_model = weights is not None and weights.same_model(history.partial.weights)
    is_unproven = claim.revision and not endpoint.config.revision
    if ways and is_same_model and not is_unproven and (is_same_process or not claim.eval):
        return await _run_resumably(upstream, ways)
    if history.has_sent:
        raise CannotResume("The endpoint does not run the model that began the answer.")
    history.partial = None
    upstream.reservation.progressed(Progress())
    return await _run_resumably(upstream, claim.resumes_with)


def _judge_failure(upstream: Upstream, failure: EngineFailure) -> Outcome:
    row, history, endpoint = upstream.attempt, upstream.history, upstream.endpoint
    kind, outcome = kind_of(failure), Outcome("needs_verbatim", b"", failure)
    row.outcome = callers_error(failure, endpoint.pool, request_at_fault=False).kind
    if not upstream.request.job:  # a line's error is in its result
        row.message = safe_message(failure, upstream.request, endpoint.key)
    is_too_long = isinstance(failure, EngineError) and failure.says_too_long and not row.output_at
    if is_too_long and upstream.reservation.too_long():
        outcome.kind = "too_long"
        return outcome
    is_ours = isinstance(failure, CannotResume) or (
        kind == "rejected" and upstream.is_modified and (row.kept > 0 or not is_too_long)
    )
    if is_ours and not (history.has_sent or history.verbatim):
        history.partial, row.outcome = None, "resent"
        return outcome
    outcome.kind, outcome.on_canary = "failed" if is_ours else kind, row.via == "canary"
    if kind == "rejected" or is_ours:
        outcome.endpoint_at_fault = False
    else:
        cause = cause_of(failure)
        log.warning(
            "attempt_failed", request_id=upstream.request.id, endpoint=row.endpoint, cause=cause
        )
    return outcome


def _keep_partial(upstream: Upstream, outcome: Outcome) -> None:
    """Drops a partial answer that cannot be resumed, and tells the scheduler of one that can."""
    history, partial = upstream.history, upstream.history.partial
    ways = ways_to_resume(upstream.request, partial) if partial else None
    if not (partial and ways) or (upstream.slot.claim.eval and outcome.kind != "preempted"):
        history.partial, outcome.stranded = None, history.has_sent
        upstream.reservation.progressed(Progress())
        return
    outcome.resumable, outcome.progressed = True, partial.tokens > history.most_tokens
    history.most_tokens = max(history.most_tokens, partial.tokens)
    bound_to = partial.weights if history.has_sent else None
    upstream.reservation.progressed(Progress(partial.tokens, partial.url, bound_to, ways))


def _estimate_unseen_work(upstream: Upstream) -> None:
    """Hanging up must not make tokens free, though nothing has come back that could be counted."""
    request, row = upstream.request, upstream.attempt
    if row.tokens is None and not (request.job or row.kept or request.route == "tokenize"):
        is_whole = not (request.stream or upstream.slot.resumable)
        written = upstream.slot.estimated_output(clock.now()) if is_whole else 0
        row.tokens = Tokens(request.prompt_tokens, written)
        upstream.note_estimate(includes_prompt=True)
