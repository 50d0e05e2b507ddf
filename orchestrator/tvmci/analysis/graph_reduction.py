"""Searches for the smallest part of a graph that still fails.

Nodes go by their index in topological order, so a node comes after its parents.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

type NodeIndices = tuple[int, ...]
# Tries several subgraphs at once, and says of each whether it fails.
type CandidateCheck = Callable[[list[NodeIndices]], Awaitable[list[bool]]]

_SMALL_SUBGRAPH_SIZES = (1, 2, 3)
_MAX_NODES_FOR_SINGLE_REMOVAL = 8


async def find_minimal_subgraph(
    parents: Sequence[Sequence[int]],
    suspects: Sequence[int],
    check_candidates: CandidateCheck,
    batch_size: int,
) -> NodeIndices:
    """Return few nodes that fail together, given that the whole graph fails.

    `parents` lists each node's parents. Each of `suspects` is first tried alone. `check_candidates` is given
    at most `batch_size` subgraphs at a time.
    """
    search = _Search(check_candidates, batch_size)
    single_node = await search.find_first_failing([(index,) for index in suspects])
    if single_node:
        return single_node

    # The last node of the shortest failing prefix is part of the failure, so the rest lies near it.
    prefix = await search.find_shortest_failing_prefix(range(len(parents)))
    ancestors = _list_ancestors_by_distance(parents, prefix[-1])
    sizes = [size for size in _SMALL_SUBGRAPH_SIZES if size <= len(ancestors)]
    nodes = await search.find_first_failing([_sort_nodes(ancestors[:size]) for size in sizes])
    if not nodes:
        do_ancestors_fail = await search.find_first_failing([_sort_nodes(ancestors)])
        nodes = await search.find_shortest_failing_prefix(ancestors if do_ancestors_fail else prefix[::-1])
    return await search.remove_single_nodes(nodes)


@dataclass(frozen=True)
class _Search:
    check_candidates: CandidateCheck
    batch_size: int

    async def find_first_failing(self, candidates: list[NodeIndices]) -> NodeIndices | None:
        for start in range(0, len(candidates), self.batch_size):
            batch = candidates[start : start + self.batch_size]
            failures = await self.check_candidates(batch)
            if True in failures:
                return batch[failures.index(True)]
        return None

    async def find_shortest_failing_prefix(self, order: Sequence[int]) -> NodeIndices:
        """Search, at `batch_size` evenly spaced lengths a step, given that all of `order` fails."""
        passing_size = 0
        failing_size = len(order)
        while failing_size - passing_size > 1:
            gap = failing_size - passing_size
            offsets = {gap * step // (self.batch_size + 1) for step in range(1, self.batch_size + 1)}
            sizes = sorted({passing_size + max(offset, 1) for offset in offsets})
            failures = await self.check_candidates([_sort_nodes(order[:size]) for size in sizes])
            for size, has_failed in zip(sizes, failures, strict=True):
                if has_failed:
                    failing_size = size
                    break
                passing_size = size
        return _sort_nodes(order[:failing_size])

    async def remove_single_nodes(self, nodes: NodeIndices) -> NodeIndices:
        """Remove one node at a time from a small subgraph, for as long as the rest fails."""
        while 1 < len(nodes) <= _MAX_NODES_FOR_SINGLE_REMOVAL:
            candidates = [nodes[:index] + nodes[index + 1 :] for index in range(len(nodes))]
            smaller = await self.find_first_failing(candidates)
            if smaller is None:
                break
            nodes = smaller
        return nodes


def _sort_nodes(nodes: Sequence[int]) -> NodeIndices:
    return tuple(sorted(nodes))


def _list_ancestors_by_distance(parents: Sequence[Sequence[int]], start: int) -> list[int]:
    """Return `start` and its ancestors, in breadth-first order."""
    ancestors = [start]
    visited = {start}
    queue = deque([start])
    while queue:
        for parent in reversed(parents[queue.popleft()]):
            if parent not in visited:
                visited.add(parent)
                ancestors.append(parent)
                queue.append(parent)
    return ancestors
