"""Endpoints by their load, so that finding the least loaded costs the same among 10 or 1,000."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class LoadIndex(Generic[_Item]):
    """The items that have free slots, by load. Within a load, the longest unchanged is first."""

    __slots__ = ("_by_load", "_least", "free")

    def __init__(self) -> None:
        self.free = 0
        self._by_load: list[OrderedDict[_Item, None]] = []
        self._least = 0

    def first(self) -> _Item:
        """Returns the least loaded item. Call it only when `free` is not zero."""
        while not self._by_load[self._least]:
            self._least += 1
        return next(iter(self._by_load[self._least]))

    def __iter__(self) -> Iterator[_Item]:
        """Least loaded first."""
        self.first()
        return chain.from_iterable(islice(self._by_load, self._least, None))

    def add(self, item: _Item, load: int, limit: int) -> None:
        if load < limit:
            while len(self._by_load) <= load:
                self._by_load.append(OrderedDict())
            self._by_load[load][item] = None
            self.free += limit - load
            if load < self._least:
                self._least = load

    def move(self, item: _Item, before: int, load: int, limit: int) -> None:
        """Does `remove` and `add` in one step, because every request causes two such moves."""
        by_load = self._by_load
        if before < limit and load < limit and load < len(by_load):
            del by_load[before][item]
            by_load[load][item] = None
            self.free += before - load
            if load < self._least:
                self._least = load
        else:
            self.remove(item, before, limit)
            self.add(item, load, limit)

    def remove(self, item: _Item, load: int, limit: int) -> None:
        if load < limit:
            del self._by_load[load][item]
            self.free -= limit - load
