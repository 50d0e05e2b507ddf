"""Chooses the revision that a bisection tries next."""

from collections.abc import Container

_NEIGHBOR_DISTANCES = (1, 2)


def choose_next_index(good_index: int, bad_index: int, skipped_indices: Container[int]) -> int | None:
    """Return an untried index between `good_index` and `bad_index`, or None if none is left.

    The middle is preferred. The neighbors of a revision that does not build often do not build either, so
    those of `skipped_indices` count as further from the middle.
    """
    open_indices = range(good_index + 1, bad_index)
    skipped = {index for index in open_indices if index in skipped_indices}
    middle = (good_index + bad_index) / 2

    def compute_cost(index: int) -> float:
        cost = abs(index - middle)
        for distance in _NEIGHBOR_DISTANCES:
            if index - distance in skipped or index + distance in skipped:
                cost += (bad_index - good_index) / 4 / distance
        return cost

    candidates = [index for index in open_indices if index not in skipped]
    return min(candidates, key=compute_cost, default=None)
