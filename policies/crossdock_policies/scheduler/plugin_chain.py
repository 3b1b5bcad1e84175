"""Runs a policy's plug-ins. One that raises is counted, and never takes the router down."""

from collections.abc import Sequence

from crossdock_policies.plugins import Candidate, Filter, Request, Scorer, load_plugin
from crossdock_policies.policy.schema import Plugin


class PluginChain:
    def __init__(self, settings: Sequence[Plugin]) -> None:
        loaded = [(entry, load_plugin(entry.name, entry.options)) for entry in settings]
        self.filters = [(entry, plugin) for entry, plugin in loaded if isinstance(plugin, Filter)]
        self._scorers = [(entry, plugin) for entry, plugin in loaded if isinstance(plugin, Scorer)]
        self.active = bool(loaded)
        self.errors: dict[str, str] = {}
        """Each plug-in's latest exception."""

    def allows(self, request: Request, endpoint: Candidate) -> bool:
        for entry, plugin in self.filters:
            try:
                if not plugin.allows(request, endpoint):
                    return False
            except Exception as error:
                # A filter may be what keeps data off some hardware, so a broken one says no.
                self.errors[entry.name] = repr(error)
                return False
        return True

    def score(self, request: Request, endpoint: Candidate) -> float:
        total = 0.0
        for entry, plugin in self._scorers:
            try:
                total += entry.weight * min(1.0, max(0.0, plugin.score(request, endpoint)))
            except Exception as error:
                self.errors[entry.name] = repr(error)
        return total
