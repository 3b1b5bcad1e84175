"""Fields that the router adds to a request must never cost the caller its answer."""

import re
from collections.abc import Collection, Mapping

from crossdock_backends.failures import EngineError, EngineFailure
from crossdock_router.fleet.failures import REJECTS, row_of


class AddedFields:
    """Which of them one engine takes, by route."""

    def __init__(self) -> None:
        self._taken: dict[tuple[str, str], bool] = {}

    def wanted(
        self, route: str, fields: Mapping[str, object], left_out: Collection[str]
    ) -> dict[str, object]:
        return {
            name: value
            for name, value in fields.items()
            if self._taken.get((route, name), True) and name not in left_out
        }

    def taken(self, route: str, fields: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in fields.items() if self._taken.get((route, name))}

    def to_blame(self, route: str, sent: Collection[str], failure: EngineFailure) -> list[str]:
        """The fields without which the request is worth another try."""
        if not isinstance(failure, EngineError):
            return []
        named = [
            name
            for name in sent
            if re.search(rf"\b{name}\b", str(failure)) or name == failure.param
        ]
        if named or row_of(failure) is not REJECTS or failure.param or failure.says_too_long:
            return named
        return [name for name in sent if (route, name) not in self._taken]

    def answered(self, route: str, sent: Collection[str], left_out: Collection[str]) -> None:
        for name in sent:
            self._taken[route, name] = True
        for name in left_out:  # one odd request does not outweigh those that the engine has taken
            self._taken.setdefault((route, name), False)
