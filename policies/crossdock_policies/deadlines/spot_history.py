"""How often a spot pool has had capacity when it was asked, and how long its endpoints lived."""

import math

import msgspec

from crossdock_policies import tuning


class SpotHistory(msgspec.Struct):
    """Decaying sums, in which all of a pool's endpoints together count as one."""

    asked_seconds: float = 0.0
    held_seconds: float = 0.0
    reclaims: float = 0.0

    def add(self, seconds: float, share_held: float, share_lost: float) -> None:
        keep = math.exp(-seconds / tuning.SPOT_MEMORY_SECONDS)
        self.asked_seconds = self.asked_seconds * keep + seconds
        self.held_seconds = self.held_seconds * keep + seconds * share_held
        self.reclaims = self.reclaims * keep + share_lost

    @property
    def availability(self) -> float:
        """The assumed figures count as much as one endpoint's life."""
        assumed, life = tuning.ASSUMED_SPOT
        return (self.held_seconds + life) / (self.asked_seconds + life / assumed)

    @property
    def lifetime_seconds(self) -> float:
        return (self.held_seconds + tuning.ASSUMED_SPOT[1]) / (self.reclaims + 1)

    def useful_share(self, start_seconds: float) -> float:
        """Returns the share of an endpoint's paid time that is left after its start."""
        return math.exp(-start_seconds / self.lifetime_seconds)
