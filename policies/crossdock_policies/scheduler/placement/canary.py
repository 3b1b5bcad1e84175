"""Which work tries a lane's canary pool."""

import hashlib

from crossdock_policies.claim import Claim
from crossdock_policies.policy.schema import Canary

# Steps of the golden ratio spread evenly, and follow no rhythm that traffic may have.
_STEP = 0.6180339887498949


class CanaryDraw:
    """Picks a lane's share of work for its canary pool."""

    def __init__(self, canary: Canary) -> None:
        self.pool, self._share = canary.pool, canary.share
        self._position = 0.0

    def picks(self, claim: Claim) -> bool:
        """Whether the claim goes to the canary. A run's name decides for all its calls."""
        if claim.eval or claim.pool is not None or claim.has_started or claim.kept_tokens:
            return False
        if claim.run:
            name = f"{claim.tenant} {claim.run}".encode(errors="replace")
            return (
                int.from_bytes(hashlib.blake2b(name, digest_size=4).digest()) < self._share * 2**32
            )
        self._position = (self._position + _STEP) % 1
        return self._position < self._share
