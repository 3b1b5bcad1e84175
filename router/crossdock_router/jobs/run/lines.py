"""Runs a job's lines to their results."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from crossdock_policies.fleet.affinity import prefix_hashes
from crossdock_policies.work import Work
from crossdock_router.calls.bodies import read_body
from crossdock_router.calls.call import EngineRequest
from crossdock_router.calls.failover import answer_line
from crossdock_router.calls.relay import Relay
from crossdock_router.calls.responses.from_chat import from_chat
from crossdock_router.calls.responses.to_chat import chat_body
from crossdock_router.calls.resuming.partial import Partial
from crossdock_router.errors import RouterError
from crossdock_router.fleet.failures import REJECTS, Row
from crossdock_router.fleet.slots import Slots, refusal
from crossdock_router.jobs.bounds import allowed_pools
from crossdock_router.jobs.run import groups
from crossdock_router.jobs.run.outcomes import outcome_of
from crossdock_router.jobs.storage.prefixes import families
from crossdock_router.jobs.storage.records import Job, Line
from crossdock_router.jobs.storage.segments import Outcome, line_id
from crossdock_router.policy.live import LivePolicy
from crossdock_router.telemetry.timeline import Timeline


class Prepared(NamedTuple):
    """One request to an engine."""

    lines: list[Line]
    work: Work
    request: EngineRequest


@dataclass(eq=False)
class Lines:
    _live: LivePolicy
    _slots: Slots
    _relay: Relay
    _timeline: Timeline

    def prepare(
        self, job: Job, part: int, lines: Sequence[Line], saved: Mapping[int, Partial]
    ) -> list[Prepared]:
        """Neighbours that share a long prefix become a run."""
        prepared, prompts = [], []
        for group in groups.groups_of(job, part, lines):
            line = groups.joined(group)
            work, request, prompt = self._prepare(job, part, line, saved.get(line.number))
            work.lines = len(group)
            prepared.append(Prepared(group, work, request))
            prompts.append(prompt)
        for span, shared in families(prompts):
            for index in range(span.start, span.stop):
                work = prepared[index].work
                work.run = f"{job.id} {prepared[span.start].lines[0].number}"
                work.shared_tokens = work.prompt_tokens * shared // len(prompts[index])
        return prepared

    def _prepare(
        self, job: Job, part_number: int, line: Line, saved: Partial | None
    ) -> tuple[Work, EngineRequest, bytes]:
        assert job.plan is not None
        part, data = job.plan.parts[part_number], bytes(line.body)
        route = part.route
        if route == "responses" and route not in part.needs:
            route, data = "chat", chat_body(data)
        body = read_body(data)
        prompt = body.prompt_json(route)
        tokens = body.prompt_tokens(route, prompt)
        private = self._live.current.policy.prefix_cache == "per_tenant"
        salt = body.salt_for(job.submission.tenant) if private else ""
        work = Work(
            lane="batch",
            model=part.model,
            tenant=job.submission.tenant,
            needs=frozenset(part.needs),
            pool=job.plan.pool,
            allowed=allowed_pools(self._live.current, job, part, (body, tokens)),
            eval=job.plan.eval,
            prompt_tokens=tokens,
            longest_prompt=body.longest_prompt(route, prompt),
            max_tokens=body.output_limit(route),
            prefix=prefix_hashes(prompt, salt),
            job=job.id,
            lone_line=job.submission.kind == "response",
            part=part_number,
            sequences=body.sequences(route, prompt),
        )
        request = EngineRequest(
            line_id(job.id, line.number),
            route,
            data,
            job.submission.labels,
            part.named_model,
            body.per_prompt,
        )
        request.answers_as_response, request.cache_salt = route != part.route, salt
        if part.model != part.named_model:
            request.edits["model"] = part.model
        request.keep_answer(work, body, job.submission.resume)
        if saved and request.transcript:
            request.transcript.go_on_from(saved)
            work.kept_tokens, work.last_url = saved.tokens, saved.url
        return work, request, prompt

    async def run(self, job: Job, prepared: Prepared, attempts: dict[int, int]) -> list[Outcome]:
        """`attempts` counts failures by line number, and outlives this lease."""
        lines, work, request = prepared
        tries, answer = await self._answer(lines[0], work, request, attempts)
        if len(lines) == 1:
            return [outcome_of(lines[0], work, request, tries, answer)]
        with contextlib.suppress(ValueError):
            if isinstance(answer, bytes):
                each = groups.split(lines, answer, request.attempts[-1].tokens.prompt)
                return [
                    outcome_of(line, work, request, tries, *own)
                    for line, own in zip(lines, each, strict=True)
                ]
        # One row may be at fault, and it must fail alone.
        alone = (self.prepare(job, work.part, [line], {})[0] for line in lines)
        outcomes = await asyncio.gather(*(self.run(job, one, attempts) for one in alone))
        return [outcome for (outcome,) in outcomes]

    async def _answer(
        self, line: Line, work: Work, request: EngineRequest, attempts: dict[int, int]
    ) -> tuple[int, bytes | RouterError]:

        def may_go_on(row: Row, charged: bool) -> bool:
            live = self._live.current
            self._timeline.observe(live.version, row is not REJECTS, None)
            if charged:
                attempts[line.number] = attempts.get(line.number, 0) + 1
            return attempts.get(line.number, 0) < live.policy.lanes.batch.max_attempts

        earlier = len(request.attempts)
        try:
            # A rule may bind one line more than its job. Waiting would not help it.
            if work.allowed is not None and (refused := self._slots.reach(work).refusal):
                raise refusal(*refused)
            answer = await answer_line(self._relay, work, request, may_go_on)
            if request.answers_as_response:
                asked, tokens = msgspec.json.decode(line.body), request.attempts[-1].tokens
                answer = msgspec.json.encode(from_chat(asked, answer, tokens))
        except RouterError as error:
            return attempts.pop(line.number, 0), error
        finally:
            version = self._live.current.version
            self._timeline.observe_attempts(version, work, request.attempts[earlier:])
        self._timeline.observe(version, False, None)
        return attempts.pop(line.number, 0) + 1, answer
