"""Generates and checks the arguments of a Relax function, by the types of its parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmci_worker.runner.compat import ir
from tvmci_worker.runner.failures import InvalidInputError
from tvmci_worker.runner.values import Shape, Value, get_dtype, is_integer_dtype
from tvmci_worker.runner.workloads.random_tensors import generate_tensor, get_default_dim_size


def generate_argument(name: str, relax_type: Any, dim_sizes: dict[str, int], seed: int) -> Value:
    """Generate a value of `relax_type`. Default sizes are added to `dim_sizes`, for other arguments to use.

    Raises `InvalidInputError` if the type does not determine a value that is safe to pass.
    """
    kind = ir.get_type_kind(relax_type)
    if kind == "Tuple":
        return tuple(
            generate_argument(f"{name}[{index}]", field_type, dim_sizes, seed)
            for index, field_type in enumerate(relax_type.fields)
        )
    if kind == "Shape" and relax_type.values is not None:
        return Shape(_choose_sizes(name, relax_type.values, dim_sizes))
    if kind == "Tensor" and _has_known_dims(relax_type) and ir.get_dtype_name(relax_type):
        dtype = get_dtype(ir.get_dtype_name(relax_type))
        if dtype == np.bool_ or not is_integer_dtype(dtype):  # an integer may be an index or a divisor
            shape = _choose_sizes(name, relax_type.shape.values, dim_sizes)
            return generate_tensor(name, shape, dtype, seed)
    raise InvalidInputError(f"cannot safely make up {name!r}, of type {relax_type}; define `inputs`")


def check_argument(name: str, relax_type: Any, argument: Value) -> None:
    """Raise `InvalidInputError` unless `argument` has `relax_type`.

    The VM would reject a wrong dtype or size too, but that would be reported as TVM's error.
    """
    if not _matches_type(argument, relax_type):
        if isinstance(argument, np.ndarray):
            description = f"{argument.dtype}{list(argument.shape)}"
        else:
            description = f"a {type(argument).__name__}"
        raise InvalidInputError(f"the file gives {description} for {name!r}, which is {relax_type}")
    if ir.get_type_kind(relax_type) == "Tuple":
        for index, (field_type, item) in enumerate(zip(relax_type.fields, argument, strict=True)):
            check_argument(f"{name}[{index}]", field_type, item)


def _has_known_dims(tensor_type: Any) -> bool:
    return hasattr(tensor_type.shape, "values")


def _get_constant_size(dim: Any) -> int | None:
    size = getattr(dim, "value", None)
    return int(size) if isinstance(size, int) else None


def _choose_sizes(name: str, dims: Any, dim_sizes: dict[str, int]) -> list[int]:
    sizes = []
    for axis, dim in enumerate(dims):
        size = _get_constant_size(dim)
        if size is None:
            if not ir.is_symbolic_variable(dim):
                raise InvalidInputError(f"cannot make up {name!r}, whose size is {dim}; define `inputs`")
            default_size = get_default_dim_size(axis, len(dims))
            size = dim_sizes.setdefault(str(ir.get_variable_name(dim)), default_size)
        sizes.append(size)
    return sizes


def _matches_type(argument: Value, relax_type: Any) -> bool:
    """Compare the outermost level only. A kind of type that tvmci does not model accepts anything."""
    kind = ir.get_type_kind(relax_type)
    if kind == "Tensor":
        return isinstance(argument, np.ndarray) and _matches_tensor_type(argument, relax_type)
    if kind == "Tuple":
        return type(argument) is tuple and len(argument) == len(relax_type.fields)
    if kind == "Shape":
        return isinstance(argument, Shape)
    return True


def _matches_tensor_type(tensor: Value, tensor_type: Any) -> bool:
    if ir.get_dtype_name(tensor_type) not in ("", "void", tensor.dtype.name):
        return False
    if not _has_known_dims(tensor_type):
        return True
    declared_sizes = [_get_constant_size(dim) for dim in tensor_type.shape.values]
    if len(declared_sizes) != tensor.ndim:
        return False
    return all(
        declared in (None, actual) for declared, actual in zip(declared_sizes, tensor.shape, strict=True)
    )
