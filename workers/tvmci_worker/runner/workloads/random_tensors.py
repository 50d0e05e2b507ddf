"""Generates seeded random tensors of any dtype."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tvmci_worker.runner.failures import InvalidInputError
from tvmci_worker.runner.values import Tensor, is_integer_dtype, is_text_dtype


class ValueRange(NamedTuple):
    """The half-open interval from `low` to `high`."""

    low: float
    high: float


_DEFAULT_INTEGER_RANGE = ValueRange(-100, 100)
_DEFAULT_DIM_SIZE = 32  # leaves room for strides and pooling
_MAX_ELEMENT_COUNT = 1 << 36
_TEXT_VALUES = ("one", "two", "three")


def get_default_dim_size(axis: int, rank: int) -> int:
    """Return the size of a symbolic dimension that the user did not size. A batch dimension gets 1."""
    return 1 if axis == 0 and rank > 1 else _DEFAULT_DIM_SIZE


def generate_tensor(
    name: str, shape: Sequence[int], dtype: np.dtype[Any], seed: int, value_range: ValueRange | None = None
) -> Tensor:
    """Generate the input `name`, uniformly in `value_range`. Floats without a range are standard normal.

    Each name has its own random stream, so resizing one input leaves the others unchanged. Raises
    `InvalidInputError` if `shape` is too large.
    """
    if math.prod(shape) > _MAX_ELEMENT_COUNT:
        raise InvalidInputError(f"input {name!r} has shape {list(shape)}, which is too large to make up")
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if is_text_dtype(dtype):
        return np.array(generator.choice(_TEXT_VALUES, shape), object)
    samples: Tensor
    if is_integer_dtype(dtype):
        requested_range = value_range or _DEFAULT_INTEGER_RANGE
        dtype_range = _get_integer_range(dtype)
        low = int(max(requested_range.low, dtype_range.low))
        high = int(min(requested_range.high, dtype_range.high))
        samples = generator.integers(low, high, size=shape)
    elif value_range:
        samples = generator.uniform(value_range.low, value_range.high, size=shape)
    else:
        samples = generator.standard_normal(shape, np.float64 if dtype == np.float64 else np.float32)
    return np.asarray(samples).astype(dtype, copy=False)


def _get_integer_range(dtype: np.dtype[Any]) -> ValueRange:
    if dtype == np.bool_:
        return ValueRange(0, 2)
    get_limits: Any = ml_dtypes.iinfo  # unlike NumPy's, it knows the narrow integers
    limits = get_limits(dtype)
    return ValueRange(limits.min, limits.max + 1)
