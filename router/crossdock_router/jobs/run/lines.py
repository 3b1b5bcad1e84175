"""Runs a job's lines to their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import structlog

from crossdock_backends.routes import PATHS
from crossdock_policies.claim import Claim
from crossdock_policies.classify import Decision
from crossdock_router.calls.hints import Hints
from crossdock_router.calls.history import History
from crossdock_router.calls.partial import Partial
from crossdock_router.calls.relay import Relay, Reply
from crossdock_router.calls.request import Request, Sender, claim_for, parse_request
from crossdock_router.calls.responses.from_chat import from_chat
from crossdock_router.calls.responses.to_chat import whole_chat_body
from crossdock_router.calls.resuming.eligibility import ways_to_keep, ways_to_resume
from crossdock_router.calls.retries import RetryLimits, counted_failures
from crossdock_router.errors import RouterError, internal_error
from crossdock_router.fleet.slots import Slots, refusal
from crossdock_router.jobs.bounds import allowed_pools
from crossdock_router.jobs.run import groups
from crossdock_router.jobs.run.results import result_of, result_without_attempt, reused_result
from crossdock_router.jobs.run.schemas import Schemas
from crossdock_router.jobs.storage.prefixes import LONG_BYTES, families
from crossdock_router.jobs.storage.records import Job, Line
from crossdock_router.jobs.storage.segments import LineResult, line_id
from crossdock_router.policy.live import LivePolicy

log = structlog.get_logger()


class Prepared(msgspec.Struct, eq=False):
    """One request to an engine: a line, or several rows of embeddings."""

    lines: list[Line]
    request: Request
    claim: Claim
    history: History
    limits: RetryLimits
    earlier_failures: int
    """The failed attempts that were counted under earlier leases."""

    @property
    def failures(self) -> int:
        failures = self.history.failures
        return self.earlier_failures + (counted_failures(failures, self.limits) if failures else 0)


@dataclass(eq=False)
class Lines:
    """The translator of stored lines into requests, and of their replies into results."""

    _live: LivePolicy
    _slots: Slots
    _relay: Relay
    _retry_limits: RetryLimits
    _schemas: Schemas

    def prepare(
        self,
        job: Job,
        part_number: int,
        grouped: Sequence[list[Line]],
        saved: Mapping[int, Partial],
        failures: Mapping[int, int],
    ) -> tuple[list[Prepared], list[LineResult]]:
        """Returns the requests to run, and the results of the lines that need no engine."""
        assert job.plan is not None
        live, submission, part = self._live.current, job.submission, job.plan.parts[part_number]
        if part.is_reused:
            return [], [reused_result(job, line) for group in grouped for line in group]
        hints = Hints(
            pool=job.plan.pool,
            labels=submission.labels,
            resume=submission.resume,
            revision=submission.revision,
        )
        sender = Sender(
            submission.tenant,
            submission.headers,
            hints,
            aliases={part.named_model: part.model},
            salts_cache=live.policy.has_private_caches,
            default_model=str,
            path=PATHS[part.route],
            job=True,
        )
        as_chat = part.route == "responses" and part.route not in part.needs
        decision = Decision(
            "batch", "job", job.plan.eval, frozenset(part.needs), allowed_pools(live, job, part)
        )
        limits = self._retry_limits._replace(attempts=live.policy.lanes.batch.max_attempts)
        parsed, ended = [], []
        for group in grouped:
            try:
                line = groups.joined(group)
                body = whole_chat_body(bytes(line.body)) if as_chat else bytes(line.body)
                route = "chat" if as_chat else part.route
                parsed.append(
                    (group, parse_request(line_id(job.id, line.number), route, body, sender))
                )
            except Exception as error:
                ended += [
                    result_without_attempt(job, n, part.model, _as_error(error)) for n in group
                ]
        prepared, runs = [], _runs_of(job, parsed)
        for index, (group, request) in enumerate(parsed):
            if live.classifier.bindings:
                pools = allowed_pools(live, job, part, request)
                decision = msgspec.structs.replace(decision, pools=pools)
            partial, earlier = saved.get(group[0].number), failures.get(group[0].number, 0)
            if partial and (job.plan.eval or not ways_to_resume(request, partial)):
                partial = None
            run, shared_tokens = runs.get(index, (None, 0))
            claim = claim_for(
                request,
                decision,
                ways_to_keep(request),
                run,
                job=job.id,
                lone_line=submission.kind == "response",
                lines=len(group),
                part=part_number,
                shared_tokens=shared_tokens,
                kept_tokens=partial.tokens if partial else 0,
                last_url=partial.url if partial else None,
            )
            left = limits._replace(attempts=limits.attempts - earlier) if earlier else limits
            prepared.append(Prepared(group, request, claim, History(partial), left, earlier))
        return prepared, ended

    async def run(self, job: Job, prepared: Prepared) -> list[LineResult] | None:
        """Returns the results, or None if a group has failed and its rows must run one by one."""
        lines, request, claim = prepared.lines, prepared.request, prepared.claim
        try:
            # A rule may bind one line more than its job. Waiting would not help it.
            if claim.allowed is not None and (refused := self._slots.reach(claim).refusal):
                raise refusal(*refused)
            reply = await self._relay.run(request, claim, prepared.limits, prepared.history, None)
            tries = prepared.failures + (reply.error is None)
            if len(lines) > 1:
                return None if reply.error else _results_of_rows(job, prepared, reply, tries)
            if reply.error is None and request.path != PATHS[request.route]:
                asked = msgspec.json.decode(lines[0].body)
                reply.answer = msgspec.json.encode(
                    from_chat(asked, reply.answer, reply.completion.tokens)
                )
            verdict, submission = None, job.submission
            # A background response is a call, whose caller gets the answer as the engine gave it.
            if "json_schema" in claim.needs and reply.error is None and submission.kind == "batch":
                verdict = await self._schemas.check(
                    submission.tenant, bytes(lines[0].body), reply.answer
                )
            return [result_of(job, lines[0], reply, claim, prepared.history, tries, None, verdict)]
        except Exception as error:
            if len(lines) > 1:
                return None
            return [result_without_attempt(job, lines[0], claim.model, _as_error(error))]


def _results_of_rows(job: Job, prepared: Prepared, reply: Reply, tries: int) -> list[LineResult]:
    each = groups.split(prepared.lines, reply.answer, reply.completion.prompt_tokens)
    results = []
    for line, (answer, share) in zip(prepared.lines, each, strict=True):
        own = msgspec.structs.replace(reply, answer=answer)
        results.append(result_of(job, line, own, prepared.claim, prepared.history, tries, share))
    return results


def _runs_of(job: Job, parsed: Sequence[tuple[list[Line], Request]]) -> dict[int, tuple[str, int]]:
    """Returns the run name and shared tokens of each line that shares a long prefix, by index."""
    if all(len(request.body) < LONG_BYTES for _, request in parsed):
        return {}
    prompts = [request.fields.prompt_json(request.route) for _, request in parsed]
    return {
        index: (
            f"{job.id} {parsed[span.start][0][0].number}",
            parsed[index][1].prompt_tokens * shared // len(prompts[index]),
        )
        for span, shared in families(prompts)
        for index in span
    }


def _as_error(error: Exception) -> RouterError:
    """Returns the error to store as a line's result, so that no exception stops its job."""
    if isinstance(error, RouterError):
        return error
    log.error("line_crashed", exc_info=error)
    return internal_error()
