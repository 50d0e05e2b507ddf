"""Generating inputs for ONNX models."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import create_model
from tvmci_worker.runner.failures import InvalidInputError
from tvmci_worker.runner.workloads.onnx_inputs import generate_inputs
from tvmci_worker.runner.workloads.random_tensors import generate_tensor


@given(st.integers(1, 50), st.integers(0, 99))
def test_indices_stay_in_range_through_a_cast_and_for_a_computed_table(row_count, seed):
    graph = "(int32[200] i) => (float[200, 2] y) { t = Neg(w)  j = Cast<to = 7>(i)  y = Gather(t, j) }"
    model = create_model(graph, w=np.ones((row_count, 2), "float32"))

    [indices] = generate_inputs(model, {}, {}, seed)

    assert indices.min() >= 0
    assert row_count // 2 <= indices.max() < row_count


def test_indices_that_pass_through_arithmetic_are_zero_or_one():
    graph = "(int64[99] i) => (float[99] y) { j = Add(i, i)  y = Gather(w, j) }"
    [indices] = generate_inputs(create_model(graph, w=np.ones(9, "float32")), {}, {}, seed=0)
    assert set(indices) == {0, 1}


def test_inputs_are_in_the_domains_of_their_operators():
    graph = """(int8[99] a, int8[99] b, float[99] x, int64[2, 9] attention_mask)
        => (int8[99] q, float[99] y) { q = Div(a, b)  y = Log(x) }"""

    dividend, divisor, log_argument, mask = generate_inputs(create_model(graph), {}, {}, seed=0)

    assert dividend.min() < 0
    assert divisor.min() > 0
    assert log_argument.min() > 0
    assert mask.all()


def test_given_inputs_size_the_others_and_a_seed_repeats():
    model = create_model("(float[n, 2] a, float[n, m] b) => (float[n, 2] y) { y = Neg(a) }")
    given_inputs = {"a": np.ones((5, 2), "float32")}

    first, repeated, reseeded = (generate_inputs(model, given_inputs, {}, seed)[1] for seed in (0, 0, 1))

    assert first.shape == (5, 32)
    assert (first == repeated).all()
    assert (first != reseeded).any()


@pytest.mark.parametrize(
    ("declaration", "message"),
    [("float[] x", "not a tensor of known rank"), ("float[1000000, 1000000] x", "too large")],
)
def test_an_input_that_cannot_be_generated_is_invalid(declaration, message):
    model = create_model(f"({declaration}) => (float[] y) {{ y = Neg(x) }}")
    with pytest.raises(InvalidInputError, match=message):
        generate_inputs(model, {}, {}, seed=0)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", ml_dtypes.bfloat16, ml_dtypes.int4, object]
)
def test_every_dtype_gets_varied_values(dtype):
    tensor = generate_tensor("x", (50,), np.dtype(dtype), seed=0)
    assert tensor.dtype == dtype
    assert len(set(tensor.tolist())) > 1
    assert generate_tensor("x", (), np.dtype(dtype), seed=0).shape == ()
