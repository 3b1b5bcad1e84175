"""The one request path. Every edge calls `Gateway.serve`."""

from dataclasses import dataclass

from crossdock_policies.fleet.affinity import prefix_hashes
from crossdock_policies.work import Work
from crossdock_router import limits
from crossdock_router.calls.bodies import Body, read_body
from crossdock_router.calls.call import Call, EngineRequest
from crossdock_router.calls.facts import facts_of
from crossdock_router.calls.failover import answer_call
from crossdock_router.calls.recorder import Recorder
from crossdock_router.calls.relay import Relay
from crossdock_router.calls.responses.to_chat import chat_body
from crossdock_router.calls.stream import Sink
from crossdock_router.calls.traces import Traces
from crossdock_router.errors import RouterError, invalid
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.tenants import Caller


class RunInBackground(Exception):
    """The call asked for `background`, so its edge must submit it as a job."""


def _take_key(headers: dict[str, str]) -> str | None:
    authorization, key = headers.pop("authorization", None), headers.pop("x-api-key", None)
    return authorization or (key and f"Bearer {key}")


@dataclass(eq=False)
class Gateway:
    _live: LivePolicy
    _slots: Slots
    _endpoints: Endpoints
    _relay: Relay
    _traces: Traces
    _recorder: Recorder

    def identify(self, headers: dict[str, str]) -> Caller:
        """Edges call this before they read a body. It takes the key out of `headers`."""
        authorization = _take_key(headers)
        try:
            return self._live.current.keyring.identify(authorization)
        except RouterError as error:
            self._recorder.refused(error.kind)
            raise

    def knows(self, headers: dict[str, str]) -> bool:
        """Whether `identify` would succeed. It changes and records nothing."""
        try:
            self._live.current.keyring.identify(_take_key(dict(headers)))
        except RouterError:
            return False
        return True

    async def serve(self, caller: Caller, call: Call, sink: Sink) -> bytes | None:
        """Classifies, places, relays and records. A streamed answer goes to `sink`."""
        trace = self._traces.begin(call)
        try:
            body = read_body(call.body)
            work = self._classify(caller, call, body)
            if call.route == "responses":
                if body.background:
                    call.outcome = "ok"
                    raise RunInBackground
                body = self._as_chat(call, work) or body
            request = self._request(call, body, work, trace.headers if trace else "")
            if self._live.current.policy.prefix_cache == "per_tenant":
                request.cache_salt = salt = body.salt_for(work.tenant)
                work.prefix = prefix_hashes(body.prompt_json(call.route), salt)
            if work.stream or work.lane == "batch":
                request.keep_answer(work, body, call.hints.resume)
            answer = await answer_call(self._relay, work, request, sink if work.stream else None)
            call.outcome = "ok"
            return None if work.stream else answer
        except RouterError as error:
            call.outcome = error.kind
            raise
        finally:
            self._recorder.end(call, trace, self._live.current.recorded_headers)

    def models(self, tenant: str = "") -> dict[str, list[str]]:
        """Every model and alias that the tenant can name, with the pools that serve it."""
        served = self._slots.models(tenant)
        aliases = self._live.current.policy.aliases
        return served | {alias: served[name] for alias, name in aliases.items() if name in served}

    def _classify(self, caller: Caller, call: Call, body: Body) -> Work:
        live, hints = self._live.current, call.hints
        model = body.model or self._only_model(call.route)
        if len(model) > limits.NAME_CHARS:
            raise invalid(f"The model's name is over {limits.NAME_CHARS} characters.", "model")
        model = live.policy.aliases.get(model, model)
        prompt = body.prompt_json(call.route)
        call.policy_version = live.version
        call.facts = facts = facts_of(
            call.route, body, prompt, model, caller.tenant, call.headers, hints, call.path
        )
        call.decision = decision = live.classifier.classify(facts)
        needs = body.needs(call.route, prompt)
        call.asked = body.model, needs, hints.pool, hints.lane, hints.eval
        call.work = Work(
            lane=decision.lane,
            model=facts.model,
            tenant=caller.tenant,
            needs=needs | decision.needs if decision.needs else needs,
            pool=hints.pool,
            allowed=decision.pools,
            eval=decision.eval,
            stream=facts.stream,
            prompt_tokens=facts.prompt_tokens,
            longest_prompt=body.longest_prompt(call.route, prompt),
            max_tokens=facts.max_tokens,
            ttft_p95=decision.ttft_p95,
            tpot_p95=decision.tpot_p95,
            prefix=prefix_hashes(prompt),
            # An agent's side calls to a small model have a context of their own.
            run=hints.run and f"{hints.run} {facts.model}",
            max_wait=hints.deadline,
            sequences=body.sequences(call.route, prompt),
        )
        return call.work

    def _as_chat(self, call: Call, work: Work) -> Body | None:
        """Makes a chat call of it, if its pools need that. Its edge then translates the answer."""
        if (needs := self._slots.needs_as_chat(work)) is None:
            return None
        try:
            call.body = chat_body(call.body)
        except RouterError as error:
            if error.kind == "missing_feature" and self._slots.has_pool_for(work):
                return None
            raise
        call.route, body = "chat", read_body(call.body)
        prompt = body.prompt_json("chat")
        work.needs, work.prefix = needs | body.needs("chat", prompt), prefix_hashes(prompt)
        work.prompt_tokens = body.prompt_tokens("chat", prompt)
        return body

    def _only_model(self, route: str) -> str:
        statuses = [endpoint.status(False) for endpoint in self._endpoints.all()]
        pools = self._live.current.policy.pools
        routes = {route, "chat"} if route == "responses" else {route}
        models = {
            model
            for status in statuses
            if not routes.isdisjoint(status.features) and status.pool in pools
            for model in pools[status.pool].models or status.models or ()
        }
        if len(models) == 1:
            return models.pop()
        if not models and not any(status.healthy for status in statuses):
            raise RouterError("unavailable", "No endpoint is healthy, so no model is known yet.")
        raise invalid(f"Name a model. The fleet has: {', '.join(sorted(models)[:20])}.", "model")

    @staticmethod
    def _request(call: Call, body: Body, work: Work, trace_headers: str) -> EngineRequest:
        assert call.facts is not None
        edits: dict[str, object] = {} if body.model == work.model else {"model": work.model}
        options = body.stream_options or {}
        wants_usage = call.route == "responses" or bool(options.get("include_usage"))
        additions: dict[str, object] = {}
        if work.stream and not wants_usage:
            additions["stream_options"] = {**options, "include_usage": True}
        labels = call.facts.labels
        return EngineRequest(
            call.id,
            call.route,
            call.body,
            labels,
            body.model,
            body.per_prompt if work.sequences > 1 else 1,
            wants_usage,
            edits,
            additions,
            trace_headers,
            call.attempts,
        )
