"""The public API for placement plug-ins.

A plug-in is an entry point in the group `crossdock.plugins`. It names a callable, usually a class,
that takes the policy's `options` and returns a `Filter`, a `Scorer` or an object that is both.
Its methods run on the request path: they must be quick and must not block.
"""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Protocol, runtime_checkable

from crossdock_policies.suggest import list_names

__all__ = ["Candidate", "Filter", "Request", "Scorer"]

ENTRY_POINT_GROUP = "crossdock.plugins"


class Request(Protocol):
    """The call or job line that is being placed."""

    @property
    def lane(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def tenant(self) -> str: ...
    @property
    def eval(self) -> bool: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def max_tokens(self) -> int | None: ...
    @property
    def job(self) -> str | None: ...


class Candidate(Protocol):
    """A healthy endpoint that serves the request's model and has the features that it needs."""

    @property
    def pool(self) -> str: ...
    @property
    def url(self) -> str: ...
    @property
    def features(self) -> frozenset[str]: ...
    @property
    def running(self) -> int:
        """The calls and lines that this replica has on it."""

    @property
    def limit(self) -> int:
        """The slots that this replica may use on it."""


@runtime_checkable
class Filter(Protocol):
    """A plug-in that keeps requests away from some endpoints."""

    def allows(self, request: Request, endpoint: Candidate) -> bool:
        """Whether the request may run there."""


@runtime_checkable
class Scorer(Protocol):
    """A plug-in that prefers some endpoints to others."""

    def score(self, request: Request, endpoint: Candidate) -> float:
        """From 0 to 1, where higher is better."""


class PluginError(ValueError):
    """A plug-in is not installed, or failed to start."""


def load_plugin(name: str, options: Mapping[str, str]) -> Filter | Scorer:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise PluginError(
            f"no plug-in named {name!r} is installed; installed: {list_names(installed.names)}"
        )
    try:
        plugin = installed[name].load()(options)
    except Exception as error:  # other people's code
        raise PluginError(f"plug-in {name!r} failed to start: {error!r}") from error
    if not isinstance(plugin, Filter | Scorer):
        raise PluginError(f"plug-in {name!r} has neither an `allows` nor a `score` method")
    return plugin
