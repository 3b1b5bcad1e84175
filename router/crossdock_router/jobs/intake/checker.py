"""Checks a job's file, and then the job against the policy and the fleet."""

import asyncio
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from crossdock_policies.deadlines.demand import JobDemand
from crossdock_policies.policy.durations import format_duration
from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.slots import Slots, refusal
from crossdock_router.jobs.bounds import demand_of, facts_of_part
from crossdock_router.jobs.intake import ingest
from crossdock_router.jobs.intake.earlier import EarlierJobs
from crossdock_router.jobs.intake.reuse import Source
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.records import Job, Part, Plan, Problem, Submission
from crossdock_router.jobs.storage.spool import Spool, Upload
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis


class JobRefused(RouterError):
    """The refusal of a job file, with the problems that were found in it."""

    def __init__(self, kind: str, filename: str, problems: list[Problem]) -> None:
        self.problems = problems
        # gRPC carries the message in a header, which clients cap at a few kilobytes.
        shown: list[str] = []
        bytes_left = 3500
        for problem in problems:
            bytes_left -= len(str(problem).encode(errors="replace"))
            if bytes_left < 0 and shown:
                shown.append(f"and {len(problems) - len(shown)} more")
                break
            shown.append(str(problem))
        super().__init__(kind, "\n  ".join([f"{filename or 'The file'} was refused:", *shown]))


def _table_of(upload: Upload) -> tuple[str, Path]:
    """Returns the format and path of the submitter's own table, or else of the parsed rows."""
    if upload.table.exists():
        return "parquet", upload.table
    rows = upload.path.with_name("rows")
    return "jsonl" if rows.stat().st_size else "", rows


@dataclass(eq=False)
class Checker:
    """The check that turns a job's file into a plan, or refuses it."""

    _live: LivePolicy
    _slots: Slots
    _endpoints: Endpoints
    _redis: Redis
    _blobs: Blobs
    _files: Files
    _spool: Spool
    _closer: Closer
    _earlier: EarlierJobs

    async def check(self, submission: Submission, upload: Upload) -> Plan:
        """Returns the plan, and leaves the packed lines beside the upload for `store`."""
        await self._endpoints.wait_for_probes()
        checked = await self._ingest(submission, upload)
        if checked.failure:
            raise StoreUnavailable(f"The router cannot store the file: {checked.failure}.")
        if checked.problems:
            raise JobRefused("invalid_request", submission.filename, checked.problems)
        tenant = self._live.current.policy.tenants.get(submission.tenant)
        evals = [self._classify(submission, part) for part in checked.parts]
        if any(evals) and submission.reuse_of and not submission.pool:
            problem = Problem(None, "an eval can reuse only an eval, or else must name its pool")
            raise JobRefused("invalid_request", submission.filename, [problem])
        table_format, table = _table_of(upload)
        plan = Plan(
            at=clock.now(),
            parts=checked.parts,
            id_bytes=checked.id_bytes,
            input_bytes=checked.input_bytes,
            table_format=table_format,
            table_bytes=table.stat().st_size,
            sample=checked.sample,
            eval=any(evals),
            pool=submission.pool,
            warnings=checked.warnings,
            tenant_pools=tenant.pools if tenant else None,
        )
        for part in plan.parts:
            if part.route == "responses":
                self._choose_route(submission, plan, part)
        return self._place(submission, plan)

    async def store(self, job_id: str, upload: Upload, plan: Plan) -> Plan:
        await self._store_lines(job_id, upload)
        return await self._blobs.settle(keys.job_plan(job_id), plan)

    async def check_stored(self, job: Job) -> bool:
        """Checks a job made from a stored file. Returns False if another replica is doing so."""
        async with try_lock(self._redis, f"check:{job.id}") as ours:
            if not ours:
                return False
            earlier = await self._blobs.get_record(keys.job_plan(job.id), Plan)
            await self._closer.settle_plan(job, earlier or await self._verdict(job))
            return True

    async def _verdict(self, job: Job) -> Plan:
        try:
            file = await self._files.find(job.submission.input_file_id)
            if file is None:
                return Plan.without_lines([Problem(None, "the input file was deleted")])
            content, tenant = self._files.content(file), job.submission.tenant
            async with self._spool.hold(content, tenant, is_new=False) as upload:
                plan = await self.check(job.submission, upload)
                await self._store_lines(job.id, upload)
                return plan
        except JobRefused as refused:
            return Plan.without_lines(refused.problems)
        except Damaged as error:
            return Plan.without_lines([Problem(None, f"the input file cannot be read. {error}")])

    async def _store_lines(self, job_id: str, upload: Upload) -> None:
        for name in ("input", "index"):
            await self._blobs.put(keys.job_blob(job_id, name), upload.path.parent / name)
        table_format, table = _table_of(upload)
        if table_format:
            await self._blobs.put(keys.job_blob(job_id, "table"), table)

    async def _ingest(self, submission: Submission, upload: Upload) -> ingest.Checked:
        source, reuse = upload.path, await self._reusable(submission, upload)
        options = submission.reading, self._contexts(), submission.filename, reuse
        if upload.small and reuse is None:
            return await asyncio.to_thread(ingest.ingest, source, source.parent, *options)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", ingest.__name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            # Its imports must yield too. In a session of its own, Linux would ignore this.
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)
            arguments = msgspec.json.encode([str(source), str(source.parent), *options])
            output, _ = await process.communicate(arguments)
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise StoreUnavailable(f"The check of the file died with status {process.returncode}.")
        return msgspec.json.decode(output, type=ingest.Checked)

    async def _reusable(self, submission: Submission, upload: Upload) -> Source | None:
        if submission.reuse_of is None:
            return None
        # An engine that has been idle since the earlier job may have loaded other weights unseen.
        await asyncio.gather(*(e.refresh_weights() for e in self._endpoints.all()))

        @cache
        def is_current(model: str, pool: str | None, revision: str | None) -> bool:
            wanted = {submission.revision} if submission.revision else self._revisions(model)
            return submission.pool in (None, pool) and revision in wanted

        path = upload.path.with_name("earlier")
        try:
            await self._earlier.write(submission.reuse_of, path, is_current)
        except RouterError as error:
            if error.kind != "not_found":
                raise
            raise JobRefused(error.kind, submission.filename, [Problem(None, str(error))]) from None
        return Source(str(path), self._live.current.policy.aliases)

    def _revisions(self, model: str) -> set[str | None]:
        """Returns the revisions on which the batch lane could run the model now."""
        policy, serving = self._live.current.policy, self._slots.models().get(model, ())
        revisions: set[str | None] = set()
        for name in set(serving).intersection(policy.lanes.used_pools("batch")):
            versions = {e.named_version for e in self._endpoints.all() if e.pool == name}
            revisions |= {key} if (key := policy.pools[name].revision) else versions or {None}
        return revisions

    def _contexts(self) -> list[int]:
        stated = {pool.context for pool in self._live.current.policy.pools.values()}
        endpoints = (e for e in self._endpoints.all() if not e.config.context)
        return sorted(filter(None, stated.union(*(e.contexts.values() for e in endpoints))))

    def _classify(self, submission: Submission, part: Part) -> bool:
        """Applies aliases and rules to the part, and says whether it is an eval."""
        live = self._live.current
        part.model = live.policy.aliases.get(part.named_model, part.named_model)
        decision = live.classifier.classify(facts_of_part(submission, part))
        part.needs = sorted(decision.needs.union(part.needs))
        return decision.eval

    def _choose_route(self, submission: Submission, plan: Plan, part: Part) -> None:
        """Marks Responses lines to be translated to chat, if their pools need that."""
        alone = Job(submission, msgspec.structs.replace(plan, parts=[part]))
        demand = demand_of(alone, self._live.current)
        work = demand.kind_of(demand.parts[0])
        if (as_chat := self._slots.needs_as_chat(work)) is None:
            return
        if not part.no_chat_form:
            part.needs = sorted(as_chat)
        elif not self._slots.has_pool_for(work):
            problem = Problem(part.first_line, part.no_chat_form, "missing_feature")
            raise JobRefused("missing_feature", submission.filename, [problem])

    def _place(self, submission: Submission, plan: Plan) -> Plan:
        demand = demand_of(Job(submission, plan), self._live.current)
        # A background response has nowhere to show a warning.
        verdict = self._slots.check_job(demand, forecast=submission.kind == "batch")
        if verdict.refusal is not None:
            error = refusal(*verdict.refusal)
            problems = []
            for part, alone in zip(plan.parts, demand.parts, strict=True):
                one_part = msgspec.structs.replace(demand, parts=(alone,))
                own = self._slots.check_job(one_part, forecast=False)
                if own.refusal is not None and error.kind != "unknown_pool":
                    code = refusal(*own.refusal).kind
                    problems.append(Problem(part.first_line, own.refusal[1], code))
            problems = problems or [Problem(None, str(error), error.kind)]
            raise JobRefused(error.kind, submission.filename, problems)
        warnings, forecast = list(plan.warnings), verdict.forecast
        warnings += self._too_long(plan, msgspec.structs.replace(demand, pool=verdict.pool))
        if forecast.waiting:
            warnings.append(f"The job will wait: {forecast.waiting}")
        if forecast.on_time is False and forecast.finish_at is not None:
            needed = max(1, round(forecast.finish_at - clock.now()))
            warnings.append(
                f"The deadline of {format_duration(submission.window)} cannot be met: the job "
                f"needs about {format_duration(needed)}. Lines that have not run by then expire."
            )
        elif forecast.needs_spot:
            warnings.append(
                "The deadline depends on spot capacity: the other pools could not meet it alone."
            )
        if verdict.over_budget:
            warnings.append(
                f"By estimate, {verdict.over_budget}. Its calls are refused at that limit."
            )
        if submission.max_usd and (unpriced := self._unpriced_pools(demand)):
            warnings.append(f"max_usd does not count pools that have no price: {unpriced}.")
        plan = msgspec.structs.replace(plan, pool=verdict.pool, warnings=warnings)
        return self._with_slots(submission, plan) if plan.sample else plan

    def _unpriced_pools(self, demand: JobDemand) -> str:
        pools = {
            pool for part in demand.parts for pool in self._slots.reach(demand.kind_of(part)).pools
        }
        return ", ".join(sorted(p.name for p in pools if p.settings.price(0, 0, 0) is None))

    def _with_slots(self, submission: Submission, plan: Plan) -> Plan:
        """Notes the healthy slots of the lane's own pools, or of all pools if it has none."""
        assert plan.sample is not None
        demand = demand_of(Job(submission, plan), self._live.current)
        reach = self._slots.reach(demand.kind_of(demand.parts[0]))
        own = [group for group in reach.groups if group.up and group.pool in reach.own_pools]
        slots = sum(g.up * g.pool.settings.max_concurrency for g in own or reach.groups)
        by_time = any(g.pool.settings.usd_per_endpoint_hour for g in reach.groups)
        sample = msgspec.structs.replace(plan.sample, slots=slots, priced_by_time=by_time)
        return msgspec.structs.replace(plan, sample=sample)

    def _too_long(self, plan: Plan, demand: JobDemand) -> Iterator[str]:
        """Warns of lines that seem too long. The counts are estimates, so no line is refused."""
        count, lines, largest = 0, [], 0.0
        for part, kind in zip(plan.parts, map(demand.kind_of, demand.parts), strict=True):
            contexts = self._slots.reach(kind).contexts
            if contexts and part.above_context >= contexts[-1].tokens:
                count, largest = count + part.lines, max(largest, contexts[-1].tokens)
                lines += part.first_lines
        if count:
            shown = sorted(lines)[: ingest.NAMED_LINES]
            more = f" and {count - len(shown):,} more" if count > len(shown) else ""
            yield (
                f"By estimate, these lines fit no pool's context (the largest is {largest:,.0f} "
                f"tokens), and will probably fail: {', '.join(map(str, shown))}{more}."
            )
