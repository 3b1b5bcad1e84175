"""What a caller asked for. Calls and job lines are parsed by the same function, once."""

from collections.abc import Callable, Mapping

import msgspec

from crossdock_backends.routes import ONLY_READ, PATHS
from crossdock_policies.claim import Claim
from crossdock_policies.classify import Decision
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.affinity import prefix_hashes
from crossdock_router import limits
from crossdock_router.calls.bodies import Body, check_labels, edit_body, read_body
from crossdock_router.calls.engine_fields import edits_of_callers_fields
from crossdock_router.calls.hints import Hints
from crossdock_router.errors import invalid


class Sender(msgspec.Struct, frozen=True, gc=False):
    """What a request has from outside its body. The lines of a lease share one."""

    tenant: str
    headers: Mapping[str, str]
    hints: Hints
    aliases: Mapping[str, str]
    salts_cache: bool
    """Whether the tenant has a prefix cache of its own."""
    default_model: Callable[[str], str]
    """Gives the model of a route, for a body that names none."""
    path: str = ""
    """The path that the caller used, if its edge has translated the request."""
    job: bool = False


class Request(Facts, frozen=True, kw_only=True, gc=False):
    """A call or a job line. The policy's rules see the fields of `Facts`."""

    id: str
    route: str
    body: bytes
    fields: Body
    hints: Hints
    needs: frozenset[str]
    """The features without which an engine might ignore one of its fields."""
    longest_prompt: int | None
    sequences: int
    prefix: tuple[int, ...]
    cache_salt: str

    @property
    def wants_usage(self) -> bool:
        """Whether the caller's stream is to end with the token counts."""
        options = self.fields.stream_options
        return self.route == "responses" or bool(options and options.get("include_usage"))


def parse_request(request_id: str, route: str, body: bytes, sender: Sender) -> Request:
    fields, hints = read_body(body), sender.hints
    if not fields.is_ordinary and (edits := edits_of_callers_fields(fields)):
        fields = read_body(body := edit_body(body, edits))
    if fields.stop or route == "responses":
        fields.check_lists(route)
    model = fields.model or sender.default_model(route)
    if len(model) > limits.NAME_CHARS:
        raise invalid(f"The model's name is over {limits.NAME_CHARS} characters.", "model")
    labels = hints.labels
    if fields.metadata and not sender.job:  # a line is booked under its job's labels
        labels = check_labels(fields.metadata, "metadata") | labels
    prompt = fields.prompt_json(route)
    salt = fields.salt_for(sender.tenant) if sender.salts_cache else ""
    return Request(
        model=sender.aliases.get(model, model),
        path=sender.path or PATHS[route],
        tenant=sender.tenant,
        labels=labels,
        headers=sender.headers,
        stream=bool(fields.stream) and route not in ONLY_READ,
        service_tier=fields.service_tier[: limits.NAME_CHARS] if fields.service_tier else "",
        prompt_tokens=fields.prompt_tokens(route, prompt),
        max_tokens=fields.output_limit(route),
        deadline_seconds=hints.deadline,
        lane_hint=hints.lane,
        eval_hint=hints.eval,
        scoring=bool(fields.echo) and fields.scoring,
        background=bool(fields.background),
        job=sender.job,
        id=request_id,
        route=route,
        body=body,
        fields=fields,
        hints=hints,
        needs=fields.needs(route, prompt),
        longest_prompt=fields.longest_prompt(route, prompt),
        sequences=fields.sequences(route, prompt),
        prefix=prefix_hashes(prompt, salt),
        cache_salt=salt,
    )


def claim_for(
    request: Request,
    decision: Decision,
    resumes_with: frozenset[str],
    run: str | None,
    **of_line: object,
) -> Claim:
    """The request's place in the scheduler. `of_line` has the fields that only a job line needs."""
    return Claim(
        lane=decision.lane,
        model=request.model,
        rule=decision.rule,
        tenant=request.tenant,
        needs=request.needs | decision.needs if decision.needs else request.needs,
        pool=request.hints.pool,
        revision=request.hints.revision,
        allowed=decision.pools,
        eval=decision.eval,
        stream=request.stream,
        prompt_tokens=request.prompt_tokens,
        longest_prompt=request.longest_prompt,
        max_tokens=request.max_tokens,
        ttft_p95=decision.ttft_p95,
        tpot_p95=decision.tpot_p95,
        prefix=request.prefix,
        run=run,
        max_wait=None if request.job else request.deadline_seconds,
        sequences=request.sequences,
        resumes_with=resumes_with,
        **of_line,  # type: ignore[arg-type]
    )
