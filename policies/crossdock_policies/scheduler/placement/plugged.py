"""Plug-ins in the placement chain. A plug-in that raises never takes the router down."""

from collections import Counter

from crossdock_policies.claim import Claim, Reason
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.plugins import Filter, Scorer
from crossdock_policies.policy.schema import Plugin
from crossdock_policies.scheduler.placement.filters import Check, Dropped
from crossdock_policies.scheduler.placement.scorers import Preference

_MAX_ERROR_CHARS = 300


class PluginErrors:
    """The latest error of each plug-in, and the number of its errors."""

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.missing: list[str] = []

    def add(self, name: str, error: str) -> None:
        # Protobuf cannot carry a lone surrogate.
        self.latest[name] = error[:_MAX_ERROR_CHARS].encode(errors="replace").decode()
        self.counts[name] += 1


class MissingPlugin(Check):
    """Replaces a plug-in that cannot be loaded. It allows nothing, since it may be a filter."""

    about, reads = "none: the plug-in cannot be loaded", "work"

    def __init__(self, entry: Plugin, cause: str, errors: PluginErrors) -> None:
        self.name = entry.name
        errors.add(self.name, f"cannot be loaded, so no work may run: {cause}")
        errors.missing.append(self.name)

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return False

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return f"the policy's plug-in {self.name} cannot be loaded"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        return "unavailable", f"the policy's plug-in {self.name} cannot be loaded"


class PluggedFilter(Check):
    """Adapts a plug-in's filter to the chain."""

    about, reads = "a plug-in allows it", "work"

    def __init__(self, entry: Plugin, plugin: Filter, errors: PluginErrors) -> None:
        self.name, self._plugin, self._errors = entry.name, plugin, errors

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        try:
            return self._plugin.allows(claim, endpoint)
        except Exception as error:
            # A filter may be what keeps data off some hardware, so a broken one says no.
            self._errors.add(self.name, f"raised {error!r}")
            return False


class PluggedScorer(Preference):
    """Adapts a plug-in's scorer to the chain."""

    about = "a plug-in prefers it"

    def __init__(self, entry: Plugin, plugin: Scorer, errors: PluginErrors) -> None:
        self.name, self.weight = entry.name, entry.weight
        self._plugin, self._errors = plugin, errors

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        try:
            return min(1.0, max(0.0, self._plugin.score(claim, endpoint)))
        except Exception as error:
            self._errors.add(self.name, f"raised {error!r}")
            return 0.0
