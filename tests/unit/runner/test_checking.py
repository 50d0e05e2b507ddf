"""Comparing outputs with expected values."""

import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from tvmci_worker.protocol.checking import MismatchKind
from tvmci_worker.runner.checking import OutputChecker, is_all_nan
from tvmci_worker.runner.values import Shape, load_value, save_value

DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "complex64"]
NARROW_DTYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]
LEAVES = st.one_of(
    numpy_strategies.arrays(
        st.sampled_from(DTYPES), numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    st.sampled_from(NARROW_DTYPES).map(np.arange(3).astype),
    st.integers(),
    st.floats(),
    st.booleans(),
    st.none(),
    st.lists(st.integers(0, 9)).map(Shape),
)
TREES = st.recursive(LEAVES, lambda items: st.lists(items, max_size=3).map(tuple), max_leaves=6)


def check_output(actual, expected, **options):
    checker = OutputChecker(**options)
    checker.compare_value("y", actual, expected)
    return checker


def list_mismatch_kinds(actual, expected, **options):
    return [mismatch.kind for mismatch in check_output(actual, expected, **options).mismatches]


@given(TREES)
def test_a_tree_matches_itself_after_a_round_trip_through_a_file(tree):
    with tempfile.NamedTemporaryFile() as file:
        save_value(tree, file.name)
        assert list_mismatch_kinds(load_value(file.name), tree, rtol=0, atol=0) == []


@given(
    numpy_strategies.arrays("float32", 5, elements=st.floats(-1e3, 1e3, width=32)),
    st.integers(0, 4),
    st.sampled_from([np.nan, np.inf, 1e4]),
)
def test_a_single_wrong_element_is_found_from_either_side(original, index, wrong_value):
    modified = original.copy()
    modified[index] = wrong_value
    for actual, expected in (modified, original), (original, modified):
        [mismatch] = check_output(actual, expected).mismatches
        assert (mismatch.elements.count, mismatch.elements.index) == (1, [index])


def test_the_worst_element_of_a_large_tensor_is_reported_by_its_index():
    expected = np.ones((3, 200_000), "float32")
    actual = expected.copy()
    actual[0, 5] = 2
    actual[2, 7] = 4

    [mismatch] = check_output(actual, expected).mismatches

    assert mismatch.message == (
        "y differs in 2 of 600,000 elements; worst at [2, 7]: 4.0, expected 1.0 (rtol 0.001, atol 1e-05)"
    )


@pytest.mark.parametrize(
    ("actual", "expected", "kind"),
    [
        ((np.ones(1),), np.ones(1), MismatchKind.STRUCTURE),
        ((1, 2), Shape((1, 2)), MismatchKind.STRUCTURE),
        (1, True, MismatchKind.STRUCTURE),
        (np.ones((1, 2)), np.ones(2), MismatchKind.SHAPE),
        (np.ones(2, "int32"), np.ones(2, "int64"), MismatchKind.DTYPE),
        (np.array([2**62 + 1]), np.array([2**62]), MismatchKind.VALUES),
        (np.array([np.inf]), np.array([-np.inf]), MismatchKind.NAN_OR_INF),
        (np.array([np.inf]), np.array([np.nan]), MismatchKind.NAN_OR_INF),
        (np.zeros(9, "float16"), np.full(9, 4e-4, "float16"), MismatchKind.VALUES),
        (Shape((1, 2)), Shape((1, 3)), MismatchKind.VALUES),
        (np.full(9, 1.5e-5, "float32"), np.full(9, 2e-5, "float32"), MismatchKind.VALUES),
        (np.array(["a"], object), np.array(["b"], object), MismatchKind.VALUES),
    ],
)
def test_a_difference_has_its_kind(actual, expected, kind):
    assert list_mismatch_kinds(actual, expected) == [kind]


def test_shapes_are_compared_even_if_values_are_not():
    assert list_mismatch_kinds(np.zeros(2), np.ones(2), should_compare_values=False) == []
    assert list_mismatch_kinds(np.zeros(3), np.ones(2), should_compare_values=False) == [MismatchKind.SHAPE]


def test_integers_are_exact_whatever_the_tolerance():
    assert list_mismatch_kinds(np.array([100]), np.array([101]), rtol=1, atol=9) == [MismatchKind.VALUES]
    assert list_mismatch_kinds(np.array([100.0]), np.array([101.0]), rtol=0.1) == []


def test_rounding_in_a_large_product_passes_and_its_size_is_recorded():
    left, right = np.random.default_rng(0).standard_normal((2, 600, 600), "float32")
    naive_product = sum(np.outer(left[:, index], right[index]) for index in range(600))
    precise_product = (left.astype(float) @ right).astype("float32")

    checker = check_output(naive_product, precise_product)

    assert checker.mismatches == []
    assert 1e-5 < checker.max_abs_error < 1e-3
    assert 0 < checker.max_rel_error < 1e-5
    assert list_mismatch_kinds(naive_product, precise_product, atol=1e-5) == [MismatchKind.VALUES]


def test_the_last_bits_of_a_sigmoid_pass_but_small_values_are_still_checked():
    expected = np.array([1.49e-7, 1.55e-6, 1e-5], "float32")
    assert list_mismatch_kinds(np.array([7.09e-8, 1.55e-6, 1e-5], "float32"), expected) == []
    assert list_mismatch_kinds(expected * np.float32(1.1), expected) == [MismatchKind.VALUES]


def test_only_a_value_with_elements_can_be_all_nan():
    nan = np.array([np.nan])
    assert is_all_nan((nan, (nan,)))
    assert not is_all_nan((nan, np.ones(1)))
    assert not is_all_nan(np.zeros(0))
    assert not is_all_nan(())
