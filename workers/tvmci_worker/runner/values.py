"""The value tree, in which all engines and references exchange inputs and outputs, and its file format.

A value is a tensor (a NumPy array), a scalar (bool, int, float or str), a `Shape`, None, or a tuple of
values. A value file has one line of JSON that describes the tree, followed by the bytes of its tensors.
"""

from __future__ import annotations

import json
import math
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Value = Any


class Shape(tuple[int, ...]):
    """A Relax shape value, as distinct from a tuple of integers."""

    __slots__ = ()


def get_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype of NumPy or ml_dtypes that has this name."""
    return np.dtype(getattr(ml_dtypes, name, name))


def is_text_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` holds strings. A normalized tensor of strings has the dtype `object`."""
    return dtype.kind in "OUS"


def is_integer_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is bool, one of NumPy's integers, or a narrow integer of ml_dtypes."""
    return dtype.kind in "biu" or (dtype.kind != "f" and dtype.name.startswith(("int", "uint")))


def normalize_value(value: object) -> Value:
    """Convert what NumPy, onnx or a workload returned to a value tree, with tensors in native byte order.

    Raises:
        TypeError: `value` contains an object that a value tree cannot hold.
    """
    if isinstance(value, np.ndarray | np.generic):
        tensor = np.asarray(value)
        dtype = np.dtype(object) if is_text_dtype(tensor.dtype) else tensor.dtype.newbyteorder("=")
        return tensor.astype(dtype, copy=False)
    if value is None or isinstance(value, Shape | bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return tuple(normalize_value(item) for item in value)
    raise TypeError(f"a {type(value).__name__} is not a tensor, scalar, shape or tuple")


def save_value(value: Value, path: str) -> None:
    """Write `value` to a value file. Equal values give equal bytes."""
    tensors: list[Tensor] = []
    with open(path, "wb") as file:
        header = _describe_value(value, tensors)
        file.write(json.dumps(header).encode() + b"\n")
        for tensor in tensors:
            file.write(tensor.ravel().view(np.uint8).data)


def load_value(path: str) -> Value:
    """Read a value file. Its numeric tensors are read-only."""
    with open(path, "rb") as file:
        header = json.loads(file.readline())
        return _read_value(header, file)


def _describe_value(value: Value, tensors: list[Tensor]) -> object:
    """Return the header for `value`, and append its numeric tensors to `tensors`."""
    if isinstance(value, np.ndarray):
        if is_text_dtype(value.dtype):
            texts = [
                text.decode(errors="replace") if isinstance(text, bytes) else text for text in value.flat
            ]
            return {"texts": texts, "dims": value.shape}
        tensors.append(value)
        return {"dtype": value.dtype.name, "dims": value.shape}
    if isinstance(value, Shape):
        return {"shape": value}
    if isinstance(value, tuple):
        return [_describe_value(item, tensors) for item in value]
    return value


def _read_value(header: Any, file: BinaryIO) -> Value:
    """Return the value that `header` describes, reading its numeric tensors from `file`."""
    if isinstance(header, list):
        return tuple(_read_value(item, file) for item in header)
    if not isinstance(header, dict):
        return header
    if "shape" in header:
        return Shape(header["shape"])
    if "texts" in header:
        return np.array(header["texts"], object).reshape(header["dims"])
    dtype = get_dtype(header["dtype"])
    content = file.read(math.prod(header["dims"]) * dtype.itemsize)
    return np.ndarray(header["dims"], dtype, content)
