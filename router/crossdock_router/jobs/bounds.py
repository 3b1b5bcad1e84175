"""Where a job may run. The live policy decides, so an edit applies to open jobs too."""

import contextlib
from collections.abc import Mapping

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_policies.classify import narrowed
from crossdock_policies.deadlines.demand import JobDemand, JobPart
from crossdock_policies.facts import Facts
from crossdock_policies.policy.conditions import SECRET_HEADER
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.calls.request import Request
from crossdock_router.errors import RouterError, invalid
from crossdock_router.jobs.storage.records import RANGE_LINES, Job, Part, Submission
from crossdock_router.policy.live import CompiledPolicy


def headers_to_keep(live: CompiledPolicy, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers that rules read or pools forward.

    Raises if one that restricts pools cannot be stored.
    """
    classifier, kept = live.classifier, {}
    forwarded = {name for pool in live.policy.pools.values() for name in pool.forward_headers}
    for name, text in given.items():
        is_secret, rule = SECRET_HEADER.search(name), classifier.binding_headers.get(name)
        if rule and (is_secret or len(text) > limits.NAME_CHARS):
            too_long = f"it has over {limits.NAME_CHARS} characters"
            cause = "it may be a secret" if is_secret else too_long
            raise invalid(
                f"The policy's rule {rule!r} chooses pools by the header {name}, which a job "
                f"cannot keep, since {cause}. Ask your operator for a rule on a label."
            )
        is_read = classifier.reads_any_header or name in classifier.header_names
        if not is_secret and (is_read or name in forwarded):
            kept[name] = text[: limits.NAME_CHARS]
    return kept


def facts_of_part(submission: Submission, part: Part) -> Facts:
    return Facts(
        model=part.model,
        path=PATHS[part.route],
        tenant=submission.tenant,
        labels=submission.labels,
        headers=submission.headers,
        prompt_tokens=part.longest_prompt,
        max_tokens=None if part.max_tokens is None else part.max_tokens // part.lines,
        deadline_seconds=submission.window,
        eval_hint=submission.eval,
        scoring=part.scoring,
        job=True,
    )


def allowed_pools(
    live: CompiledPolicy, job: Job, part: Part, line: Request | None = None
) -> frozenset[str] | None:
    """Returns the pools that a part, or one of its lines, may use. None stands for all."""
    assert job.plan is not None
    pools = None
    if live.classifier.bindings:
        facts = facts_of_part(job.submission, part)
        if line:
            labels = facts.labels
            with contextlib.suppress(RouterError):  # a line's metadata is its engine's to judge
                labels = {**check_labels(line.fields.metadata or {}, "metadata"), **labels}
            facts = msgspec.structs.replace(
                facts,
                prompt_tokens=line.prompt_tokens,
                max_tokens=line.max_tokens,
                service_tier=line.service_tier,
                labels=labels,
            )
        pools = live.classifier.classify(facts).pools
    if job.submission.tenant in live.policy.tenants:
        return pools
    return narrowed(pools, job.plan.tenant_pools)


def demand_of(job: Job, live: CompiledPolicy) -> JobDemand:
    assert job.plan is not None
    parts = []
    for number, part in enumerate(job.plan.parts):
        left = 0 if part.is_reused else part.lines - job.totals.get(f"done:{number}", 0)
        free = job.ranges[number][0] if job.ranges else part.ranges
        parts.append(
            JobPart(
                part.model,
                frozenset(part.needs),
                left,
                min(left, free * RANGE_LINES),
                part.prompt_tokens / part.lines,
                None if part.max_tokens is None else part.max_tokens / part.lines,
                allowed_pools(live, job, part),
            )
        )
    tenant, plan = job.submission.tenant, job.plan
    return JobDemand(
        job.id,
        tenant,
        job.deadline_at,
        plan.eval,
        plan.pool,
        job.paused,
        tuple(parts),
        job.submission.revision,
    )
