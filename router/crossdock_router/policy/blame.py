"""Which calls the guard may judge a policy by. No caller must be able to steer it at will."""

from collections.abc import Hashable

from crossdock_router.telemetry.completion import Completion

_FLEET_FAILURES = frozenset(
    {"cancelled", "engine_failed", "unavailable", "overloaded", "queue_timeout", "internal"}
)
_NOT_FOUND = ("model_not_found", "missing_feature", "unknown_pool")
_MAX_REMEMBERED = 4096


class Blame:
    """Decides which outcomes count for a rollback. Errors that a caller causes do not."""

    def __init__(self) -> None:
        self._first_served: dict[Hashable, int] = {}

    def counts_toward_rollback(self, row: Completion) -> bool:
        outcome, version = row.outcome, row.policy_version
        if row.job is not None:
            return outcome == "ok" or outcome in _FLEET_FAILURES
        asked = row.named_model, row.needs, row.pool_pin, row.lane_hint, row.eval_hint
        if outcome == "ok":
            if asked not in self._first_served:
                if len(self._first_served) >= _MAX_REMEMBERED:
                    del self._first_served[next(iter(self._first_served))]
                self._first_served[asked] = version
            return True
        if outcome in _NOT_FOUND:  # these count only if an earlier policy served the same request
            return self._first_served.get(asked, version) < version
        return outcome in _FLEET_FAILURES
