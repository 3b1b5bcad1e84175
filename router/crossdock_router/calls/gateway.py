"""The path of a call. Every edge goes through `Gateway.serve`."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from crossdock_policies.claim import Claim
from crossdock_policies.classify import Decision
from crossdock_router.calls.hints import Hints, read_hints
from crossdock_router.calls.history import History
from crossdock_router.calls.recorder import Recorder
from crossdock_router.calls.relay import Relay, Reply
from crossdock_router.calls.request import Request, Sender, claim_for, parse_request
from crossdock_router.calls.responses.fields import read_request
from crossdock_router.calls.responses.to_chat import to_chat
from crossdock_router.calls.resuming.eligibility import ways_to_keep
from crossdock_router.calls.retries import CALL_LIMITS
from crossdock_router.calls.running import RunningCalls
from crossdock_router.calls.traces import Traces
from crossdock_router.calls.upstream import Sink
from crossdock_router.errors import RouterError, invalid
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.tenants import Caller

_NEVER_PREEMPTED = frozenset[str]()


@dataclass(eq=False)
class RunInBackground(Exception):
    """The call asked for `background`, so its edge must submit it as a job."""

    request: Request
    decision: Decision


class Abilities(NamedTuple):
    """The features of a model's endpoints, and their largest context length if that is known."""

    features: frozenset[str]
    context: int | None


def _take_key(headers: dict[str, str]) -> str | None:
    authorization, key = headers.pop("authorization", None), headers.pop("x-api-key", None)
    return authorization or (key and f"Bearer {key}")


def _claim_for(request: Request, decision: Decision) -> Claim:
    ways = ways_to_keep(request) if decision.lane == "batch" else _NEVER_PREEMPTED
    # An agent's side calls to a small model have a context of their own.
    run = request.hints.run and f"{request.hints.run} {request.model}"
    return claim_for(request, decision, ways, run)


@dataclass(eq=False)
class Gateway:
    """What the edges call."""

    _live: LivePolicy
    _slots: Slots
    _endpoints: Endpoints
    _relay: Relay
    _traces: Traces
    _recorder: Recorder
    _running: RunningCalls

    def identify(self, headers: dict[str, str]) -> Caller:
        """Edges call this before they read a body. It takes the key out of `headers`."""
        authorization = _take_key(headers)
        try:
            return self._live.current.keyring.identify(authorization)
        except RouterError as error:
            self._recorder.refused("", error.kind)
            raise

    def knows(self, headers: dict[str, str]) -> bool:
        """Whether `identify` would succeed. It changes and records nothing."""
        try:
            self._live.current.keyring.identify(_take_key(dict(headers)))
        except RouterError:
            return False
        return True

    async def serve(
        self,
        caller: Caller,
        request_id: str,
        route: str,
        body: bytes,
        headers: dict[str, str],
        sink: Sink | None,
        hints: Hints | None = None,
        path: str = "",
    ) -> Reply:
        """A call's whole path: parse, classify, place, relay and record.

        A streamed answer goes to `sink`. A call that cannot be classified raises its error, and any
        later error is in the reply. `path` is the caller's, if the edge has translated the call.
        """
        try:
            sender = self._sender(caller, headers, hints, path)
            request = parse_request(request_id, route, body, sender)
            decision = self._live.current.classifier.classify(request)
            claim = _claim_for(request, decision)
            if route == "responses":
                if request.background:
                    raise RunInBackground(request, decision)
                request, claim = self._as_chat(request, claim, sender, decision)
        except RouterError as error:
            self._recorder.refused(request_id, error.kind)
            raise
        history, reply = History(), None
        span = self._traces.begin(request, history)
        self._running[claim] = request, history, self._live.current
        try:
            sink_if_streamed = sink if request.stream else None
            reply = await self._relay.run(request, claim, CALL_LIMITS, history, sink_if_streamed)
        finally:
            del self._running[claim]
            if span is not None:
                outcome = reply.completion.outcome if reply else "cancelled"
                self._traces.end(span, request, claim, history, outcome)
        return reply

    def is_at_limit(self, tenant: str) -> bool:
        return self._slots.limit_error(tenant) is not None

    def check_limits(
        self,
        caller: Caller,
        request_id: str,
        route: str,
        body: bytes,
        headers: dict[str, str],
        path: str,
    ) -> None:
        """Refuses a call whose tenant is at a limit, before its edge spends time translating it."""
        if self.is_at_limit(caller.tenant):
            request = parse_request(
                request_id, route, body, self._sender(caller, headers, None, path)
            )
            decision = self._live.current.classifier.classify(request)
            if not request.background:
                self._relay.refuse_at_limit(request, _claim_for(request, decision))

    def models(self, tenant: str = "") -> dict[str, list[str]]:
        """Every model and alias that the tenant can name, with the pools that serve it."""
        served = self._slots.models(tenant)
        aliases = self._live.current.policy.aliases
        return served | {alias: served[name] for alias, name in aliases.items() if name in served}

    def abilities(self, tenant: str, model: str) -> Abilities:
        """What the best of the tenant's endpoints for a model, or an alias, can do."""
        model = self._live.current.policy.aliases.get(model, model)
        pools = self._slots.models(tenant).get(model, ())
        serving = [e for e in self._endpoints.all() if e.pool in pools and model in e.models]
        lengths = [e.config.context or e.contexts.get(model) for e in serving]
        features = frozenset[str]().union(*(endpoint.features for endpoint in serving))
        return Abilities(features, max(filter(None, lengths), default=None))

    def _sender(
        self, caller: Caller, headers: dict[str, str], hints: Hints | None, path: str
    ) -> Sender:
        policy = self._live.current.policy
        return Sender(
            caller.tenant,
            headers,
            hints or read_hints(headers),
            policy.aliases,
            policy.has_private_caches,
            partial(self._only_model, caller.tenant),
            path,
        )

    def _as_chat(
        self, request: Request, claim: Claim, sender: Sender, decision: Decision
    ) -> tuple[Request, Claim]:
        """Turns a Responses call into chat, if its pools need that. Its edge translates back."""
        if (needs := self._slots.needs_as_chat(claim)) is None:
            return request, claim
        try:
            fields, omitted_tools = to_chat(read_request(request.body))
        except RouterError as error:
            if error.kind == "missing_feature" and self._slots.has_pool_for(claim):
                return request, claim
            raise
        if omitted_tools and self._slots.has_own_pool_for(claim):
            return request, claim  # that pool may be able to run them
        sender = msgspec.structs.replace(
            sender,
            path=request.path,
            hints=msgspec.structs.replace(sender.hints, labels=dict(request.labels)),
            default_model=lambda _: request.model,
        )
        chat = parse_request(request.id, "chat", msgspec.json.encode(fields), sender)
        return chat, _claim_for(chat, msgspec.structs.replace(decision, needs=needs))

    def _only_model(self, tenant: str, route: str) -> str:
        endpoints, usable = self._endpoints.all(), self._slots.models(tenant)
        routes = {route, "chat"} if route == "responses" else {route}
        models = {
            model
            for endpoint in endpoints
            if not routes.isdisjoint(endpoint.features)
            for model in endpoint.models
            if endpoint.pool in usable.get(model, ())
        }
        if len(models) == 1:
            return models.pop()
        if not models and not any(endpoint.healthy for endpoint in endpoints):
            raise RouterError("unavailable", "No endpoint is healthy, so no model is known yet.")
        raise invalid(f"Name a model. You can use: {', '.join(sorted(models)[:20])}.", "model")
