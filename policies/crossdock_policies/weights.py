"""Whether two endpoints run the same model, so that one may finish the other's answer."""

from typing import NamedTuple

from crossdock_backends.dialects import DEFAULT_VERSION


class Weights(NamedTuple):
    """The model that an endpoint runs under one name, as far as can be told from outside."""

    pool: str
    revision: str | None
    """The pool's `revision`."""
    source: str
    """Where the engine loaded the model from: its `root`, or else its id."""
    version: str
    """The engine's weight version."""
    fingerprint: str
    """It covers the engine's whole configuration, so it differs between a GPU and a TPU."""

    @property
    def named_version(self) -> str | None:
        """The engine's weight version, unless it has none or the pool states a `revision`."""
        return None if self.revision or self.version == DEFAULT_VERSION else self.version

    def same_model(self, other: "Weights | None") -> bool:
        if other is None or self.revision != other.revision:
            return False
        return self.revision is not None or (
            (self.source, self.version) == (other.source, other.version)
            and (self.pool != other.pool or self.fingerprint == other.fingerprint)
        )
