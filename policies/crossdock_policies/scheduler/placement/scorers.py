"""Which endpoint is best. A new scorer is a class here, and an entry in `built_in_scorers`."""

from abc import ABC, abstractmethod

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.pools import Group
from crossdock_policies.policy.schema import Policy

_PREFILL_CHUNK_TOKENS = 2048  # what an engine usually prefills in one step


class Preference(ABC):
    """A scorer, with the words that explain it. `score` has the signature of a plug-in's."""

    name: str
    about: str
    weight = 1.0

    @abstractmethod
    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        """From 0 to 1, where higher is better."""


class Favouring(Preference):
    """A scorer that gives 1 to one endpoint of a group, which is scored however loaded it is."""

    @abstractmethod
    def favourite(self, claim: Claim, group: Group) -> EndpointState | None: ...

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        return self.favourite(claim, endpoint.group) is endpoint


class LowLoad(Preference):
    """Prefers the endpoint with the most free slots."""

    name, about = "load", "few of its slots are in use"

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        return 1 - endpoint.running / endpoint.group.pool.settings.max_concurrency


class PrefillBacklog(Preference):
    """Prefers the endpoint with the fewest prompt tokens waiting for prefill."""

    name, about = "prefill", "it has few prompt tokens waiting for prefill"
    weight = 0.25  # a backlog delays a first token more than a few running answers do

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        return 1 / (1 + endpoint.load.prefill_tokens / _PREFILL_CHUNK_TOKENS)


class NotSuspect(Preference):
    """Avoids an endpoint while it is being probed after a failure, or is stalled."""

    name, about = "trust", "it is not stalled, or being probed after a failure"
    weight = 4.0  # more than the others together, because failing fast looks like low load

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        return not endpoint.suspect


class CachedPrefix(Favouring):
    """Prefers the endpoint that probably has the prompt's prefix in its KV cache."""

    name, about = "prefix", "it has seen the prompt's prefix, and is within affinity.max_load"

    def __init__(self, max_load: float) -> None:
        self._max_load = max_load

    def favourite(self, claim: Claim, group: Group) -> EndpointState | None:
        if not claim.prefix or group.up < 2:
            return None
        endpoint, matched = group.prefixes.find(claim.prefix)
        if endpoint is None or endpoint.group is not group:
            return None
        if endpoint.load.prefill_tokens:
            behind = (
                endpoint.load.prefill_tokens - group.with_free_slots.first().load.prefill_tokens
            )
            if behind > matched * claim.prompt_tokens * tuning.QUEUED_TOKENS_PER_CACHED:
                return None
        mean = (group.slots - group.with_free_slots.free) / group.up
        bound = min(self._max_load * (mean + 1), endpoint.limit)
        return endpoint if endpoint.running < bound else None


class ServedItLast(Favouring):
    """Prefers the endpoint that last served this answer or this run."""

    name, about = "resume", "it wrote the partial answer, or served the run's last call"

    def favourite(self, claim: Claim, group: Group) -> EndpointState | None:
        endpoint = group.members.get(claim.last_url) if claim.last_url else None
        return endpoint if endpoint and endpoint.running < endpoint.limit else None


def built_in_scorers(policy: Policy) -> list[Preference]:
    """Load comes first: endpoints are scored in its order."""
    prefix = [CachedPrefix(policy.affinity.max_load)] if policy.affinity.enabled else []
    return [LowLoad(), PrefillBacklog(), NotSuspect(), ServedItLast(), *prefix]
