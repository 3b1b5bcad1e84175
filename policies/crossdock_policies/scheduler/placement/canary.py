"""Which work tries a lane's canary pool."""

import hashlib

from crossdock_policies.policy.schema import Canary
from crossdock_policies.work import Work

# Steps of the golden ratio spread evenly, and follow no rhythm that traffic may have.
_STEP = 0.6180339887498949


class CanaryDraw:
    def __init__(self, canary: Canary) -> None:
        self.pool, self._share = canary.pool, canary.share
        self._position = 0.0

    def picks(self, work: Work) -> bool:
        """A run's name decides for all of its calls, alike on every replica."""
        if work.eval or work.pool is not None or work.has_started or work.kept_tokens:
            return False
        if work.run:
            name = f"{work.tenant} {work.run}".encode(errors="replace")
            return (
                int.from_bytes(hashlib.blake2b(name, digest_size=4).digest()) < self._share * 2**32
            )
        self._position = (self._position + _STEP) % 1
        return self._position < self._share
