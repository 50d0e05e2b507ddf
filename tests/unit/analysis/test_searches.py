"""Bisection of revisions, and reduction of graphs."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from tvmci.analysis.bisection import choose_next_index
from tvmci.analysis.graph_reduction import find_minimal_subgraph


@given(st.integers(1, 200), st.data())
def test_bisection_keeps_the_first_bad_revision_and_leaves_only_unbuildable_ones(last_index, data):
    first_bad = data.draw(st.integers(1, last_index))
    unbuildable = data.draw(st.sets(st.integers(1, last_index), max_size=4))
    good_index = 0
    bad_index = last_index
    skipped = set()
    step_count = 0
    while (index := choose_next_index(good_index, bad_index, skipped)) is not None:
        step_count += 1
        if index in unbuildable:
            skipped.add(index)
        elif index >= first_bad:
            bad_index = index
        else:
            good_index = index
    assert good_index < first_bad <= bad_index
    assert set(range(good_index + 1, bad_index)) <= unbuildable
    assert step_count <= 9 + 2 * len(unbuildable)


def test_bisection_avoids_the_neighbors_of_a_skipped_revision():
    assert choose_next_index(0, 100, set()) == 50
    assert choose_next_index(0, 100, {50}) == 47


def reduce_random_graph(node_count, random, faulty_count, batch_size, suspects=()):
    """Return the consecutive nodes that fail together, what the search finds, and what it tried."""
    parents = [sorted({index - 1, random.randrange(index)}) if index else [] for index in range(node_count)]
    first_faulty = random.randrange(node_count - faulty_count)
    faulty = tuple(range(first_faulty, first_faulty + faulty_count))
    tried = set()

    async def check_candidates(candidates):
        assert len(candidates) <= batch_size
        tried.update(candidates)
        return [set(faulty) <= set(candidate) for candidate in candidates]

    nodes = asyncio.run(find_minimal_subgraph(parents, suspects, check_candidates, batch_size))
    return faulty, nodes, tried


RANDOMS = st.randoms(use_true_random=True)


@given(st.integers(100, 600), RANDOMS, st.integers(1, 2), st.integers(1, 3))
def test_one_or_two_faulty_nodes_are_found_in_under_30_tries(node_count, random, faulty_count, batch_size):
    faulty, nodes, tried = reduce_random_graph(node_count, random, faulty_count, batch_size)
    assert nodes == faulty
    assert len(tried) < 30


@given(st.integers(100, 600), RANDOMS, st.integers(3, 6), st.integers(1, 3))
def test_a_reduced_graph_still_fails(node_count, random, faulty_count, batch_size):
    faulty, nodes, _ = reduce_random_graph(node_count, random, faulty_count, batch_size)
    assert set(faulty) <= set(nodes)
