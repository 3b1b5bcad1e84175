"""Reduces a request to the small value that policies see."""

from collections.abc import Mapping

from crossdock_backends.routes import ONLY_READ, PATHS
from crossdock_policies.facts import Facts
from crossdock_router import limits
from crossdock_router.calls.bodies import Body, check_labels
from crossdock_router.calls.hints import Hints


def facts_of(
    route: str,
    body: Body,
    prompt: bytes,
    model: str,
    tenant: str,
    headers: Mapping[str, str],
    hints: Hints,
    path: str = "",
) -> Facts:
    labels = hints.labels
    if body.metadata:
        labels = check_labels(body.metadata, "metadata") | labels
    return Facts(
        model=model,
        path=path or PATHS[route],
        tenant=tenant,
        labels=labels,
        headers=headers,
        stream=bool(body.stream) and route not in ONLY_READ,
        service_tier=(body.service_tier or "")[: limits.NAME_CHARS],
        prompt_tokens=body.prompt_tokens(route, prompt),
        max_tokens=body.output_limit(route),
        deadline_seconds=hints.deadline,
        lane_hint=hints.lane,
        eval_hint=hints.eval,
        scoring=body.scoring,
        background=bool(body.background),
    )
