"""Value trees survive their file format."""

import ml_dtypes
import numpy as np
import pytest

from tvmci_worker.runner.values import Shape, is_integer_dtype, load_value, normalize_value, save_value


def save_and_load(value):
    save_value(normalize_value(value), "value")
    return load_value("value")


@pytest.mark.parametrize(
    "tensor",
    [
        np.arange(6, dtype="float32").reshape(2, 3).T,
        np.array(True),
        np.zeros((0, 3), "int64"),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([-8, 7], ml_dtypes.int4),
        np.array([["a", "\u00e9\n"]], object),
    ],
    ids=["transposed", "rank_zero", "empty", "bfloat16", "int4", "text"],
)
def test_a_tensor_keeps_its_dtype_shape_and_elements(tensor):
    np.testing.assert_array_equal(save_and_load(tensor), tensor, strict=True)


def test_a_tree_keeps_its_structure_and_the_types_of_its_leaves():
    scalars, shape, tensors = save_and_load(
        [(None, True, 1, 2.0, "a"), Shape([2, 3]), [np.int8(1), np.int16(2)]]
    )
    assert repr(scalars) == "(None, True, 1, 2.0, 'a')"
    assert type(shape) is Shape
    assert shape == (2, 3)
    assert [(tensor.dtype.name, tensor.item()) for tensor in tensors] == [("int8", 1), ("int16", 2)]


def test_a_big_endian_tensor_is_converted():
    assert save_and_load(np.array([1, 256], ">i4")).tolist() == [1, 256]


def test_an_object_that_is_no_value_is_rejected():
    with pytest.raises(TypeError, match="a dict is not a tensor"):
        normalize_value([{}])


def test_narrow_integers_count_as_integers_and_narrow_floats_do_not():
    assert is_integer_dtype(np.dtype(ml_dtypes.uint4))
    assert not is_integer_dtype(np.dtype(ml_dtypes.float8_e4m3fn))
