"""Which calls the guard may judge a policy by. No caller must be able to steer it at will."""

from collections.abc import Callable, Hashable, Sequence

from crossdock_router.policy.comparison import Comparison
from crossdock_router.policy.live import CompiledPolicy
from crossdock_router.store import clock
from crossdock_router.telemetry.completion import Completion

_FLEET_FAILURES = frozenset(
    {"cancelled", "engine_failed", "unavailable", "overloaded", "queue_timeout", "internal"}
)
_NOT_FOUND = ("model_not_found", "missing_feature", "unknown_pool")
_MAX_REMEMBERED = 4096


class Blame:
    """Decides which outcomes count for a rollback. Errors that a caller causes do not."""

    def __init__(self, live: Callable[[], CompiledPolicy]) -> None:
        self._live = live
        self._comparison: Comparison | None = None
        self._first_served: dict[Hashable, int] = {}

    def counted_toward_rollback(self, rows: Sequence[Completion]) -> list[Completion]:
        """Returns a guarded version's rows, without failures that its predecessor would give."""
        live = self._live()
        guard = live.record.guard if live.record else None
        if guard is None or clock.now() > guard.until:
            return []
        rows = [row for row in rows if row.policy_version == live.version]
        if guard.previous is None:
            return rows
        if self._comparison is None or self._comparison.version != live.version:
            self._comparison = Comparison(guard.previous, live)
        would_fail = self._comparison.would_have_failed
        return [
            row
            for row in rows
            if not row.failed or row.outcome in _NOT_FOUND or not would_fail(row)
        ]

    def reflects_on_the_fleet(self, row: Completion) -> bool:
        """False for an error that is the caller's own, such as a bad request or a spent budget."""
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
