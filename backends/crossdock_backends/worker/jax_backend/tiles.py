"""Cuts a step's attention into equal tiles: a few queries of one chunk against a few pages.

The device loops over as many tiles as there are, so sequence lengths are data and not shapes. Only
a step's token count needs buckets, and a short sequence never pays for a long one beside it.
"""

from dataclasses import dataclass

import numpy as np

from crossdock_backends.worker.runner import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    Chunk,
    Ints,
    Limits,
    pages_for,
)

# The columns of a tile. Its pages follow them.
FIRST_TOKEN, QUERY_COUNT, QUERY_POSITION, KEY_POSITION, PAGES = range(5)


@dataclass(frozen=True)
class TileShape:
    """The size of an attention tile, and how many run at once."""

    queries: int
    pages: int
    per_round: int  # Tiles that one turn of the loop works on together.

    def cut(
        self, placed: list[tuple[int, Chunk]], count: int, limits: Limits
    ) -> tuple[Ints, np.int32]:
        """Tiles for chunks at their places among `count` tokens, as [rounds, per_round, columns].

        The array always has room for the worst case; the number says how many rounds are real.
        """
        tiles = []
        for place, chunk in placed:
            pages = chunk.pages + [SCRATCH_PAGE] * self.pages
            for position in range(chunk.start, chunk.end, self.queries):
                size = min(self.queries, chunk.end - position)
                queries = [place + position - chunk.start, size, position]
                tiles += [
                    [*queries, page * PAGE_TOKENS, *pages[page : page + self.pages]]
                    for page in range(0, pages_for(position + size), self.pages)
                ]
        columns = PAGES + self.pages
        table = np.zeros((self._most_rounds(count, limits) * self.per_round, columns), np.int32)
        if tiles:
            table[: len(tiles)] = tiles
        rounds = np.int32(-(-len(tiles) // self.per_round))
        return table.reshape(-1, self.per_round, columns), rounds

    def _most_rounds(self, count: int, limits: Limits) -> int:
        runs = min(count, limits.max_batch) + (count // self.queries if self.queries > 1 else 0)
        spans = -(-pages_for(limits.max_model_len) // self.pages)
        return -(-runs * spans // self.per_round)
