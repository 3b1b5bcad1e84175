"""The few sizes that inputs are padded to where every new shape costs a compilation."""

from bisect import bisect_left


def geometric(smallest: int, largest: int, factor: int) -> list[int]:
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= factor
    return [*sizes, largest]


def fit(sizes: list[int], needed: int) -> int:
    """The smallest of the ascending `sizes` that holds `needed`."""
    return sizes[bisect_left(sizes, needed)]
