"""A plug-in as a link of the chain. One that raises never takes the router down."""

from crossdock_policies.fleet.pools import EndpointState
from crossdock_policies.plugins import Filter, Scorer
from crossdock_policies.policy.schema import Plugin
from crossdock_policies.scheduler.placement.filters import Check
from crossdock_policies.scheduler.placement.scorers import Preference
from crossdock_policies.work import Work


class PluggedFilter(Check):
    about, reads = "a plug-in allows it", "work"

    def __init__(self, entry: Plugin, plugin: Filter, errors: dict[str, str]) -> None:
        self.name, self._plugin, self._errors = entry.name, plugin, errors

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        try:
            return self._plugin.allows(work, endpoint)
        except Exception as error:
            # A filter may be what keeps data off some hardware, so a broken one says no.
            self._errors[self.name] = repr(error)
            return False


class PluggedScorer(Preference):
    about = "a plug-in prefers it"

    def __init__(self, entry: Plugin, plugin: Scorer, errors: dict[str, str]) -> None:
        self.name, self.weight = entry.name, entry.weight
        self._plugin, self._errors = plugin, errors

    def score(self, work: Work, endpoint: EndpointState) -> float:
        try:
            return min(1.0, max(0.0, self._plugin.score(work, endpoint)))
        except Exception as error:
            self._errors[self.name] = repr(error)
            return 0.0
