"""Converts between value trees and TVM's runtime objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.values import Shape, Tensor, Value, normalize_value


def to_tvm(value: Value, device: Any) -> Any:
    """Return `value` with its NumPy tensors copied to `device`. TVM's own tensors are left where they are.

    Raises:
        TaskFailedError: TVM rejected a tensor.
    """
    if isinstance(value, np.ndarray):
        return _copy_to_device(value, device)
    if isinstance(value, Shape | tvm_ffi.Shape):
        return tvm_ffi.Shape(value)
    if isinstance(value, tuple):
        return tuple(to_tvm(item, device) for item in value)
    return value


def _copy_to_device(tensor: Tensor, device: Any) -> Any:
    if tensor.dtype.kind in "biuf" or tensor.dtype.name == "bfloat16":
        attribution = blame(Status.ERROR)
    else:
        attribution = blame(Status.UNSUPPORTED, f"TVM cannot take in {tensor.dtype}: ")
    with attribution:
        return tvm.runtime.tensor(tensor, device)


def from_tvm(value: Any) -> Value:
    """Return a copy of what TVM returned, as a value tree.

    Raises:
        TypeError: `value` contains an object that a value tree cannot hold, such as a closure.
    """
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    if isinstance(value, tvm_ffi.Shape | Shape):
        return Shape(value)
    if isinstance(value, tvm_ffi.Array | tuple | list):
        return tuple(from_tvm(item) for item in value)
    return normalize_value(value)
