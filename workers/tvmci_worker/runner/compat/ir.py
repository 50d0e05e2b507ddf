"""Reads the expressions, types and modules of TVM's IR."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax

_HAS_STRUCT_INFO = hasattr(relax, "StructInfo")  # TVM 0.26 merged struct info into types


def get_type(expression: Any) -> Any:
    """Return the type of a Relax expression."""
    return expression.struct_info if _HAS_STRUCT_INFO else expression.ty


def get_type_arguments(call: Any) -> Any:
    """Return the type arguments of a Relax call."""
    return call.sinfo_args if _HAS_STRUCT_INFO else call.ty_args


def get_type_kind(relax_type: Any) -> str:
    """Return the type's class name without its suffix, such as `Tensor`, `Shape`, `Tuple` or `Prim`."""
    return type(relax_type).__name__.removesuffix("StructInfo").removesuffix("Type")


def get_dtype_name(tensor_type: Any) -> str:
    """Return the dtype of a tensor type; empty if it is unknown. TVM 0.26 wrapped it in a PrimType."""
    dtype = getattr(tensor_type.dtype, "dtype", tensor_type.dtype)
    return str(dtype or "")


def get_variable_name(variable: Any) -> str | None:
    """Return the name of a global, Relax or TIR variable."""
    return getattr(variable, "name_hint", None) or getattr(variable, "name", None)


def is_symbolic_variable(dimension: Any) -> bool:
    """Return whether a dimension of a shape is a single variable, and not a constant or an expression."""
    return type(dimension).__name__ in ("Var", "SizeVar")


def get_constant_tensor(expression: Any) -> Any:
    """Return the tensor of a constant, or None for any other expression. TVM 0.27 renamed the field."""
    for field_name in "data", "value":
        content = getattr(expression, field_name, None)
        if isinstance(content, tvm.runtime.Tensor):
            return content
    return None


def is_prim_func(function: Any) -> bool:
    """Return whether a function of a module is a TIR kernel."""
    return isinstance(function, tvm.tirx.PrimFunc)


def is_scheduled(function: Any) -> bool:
    """Return whether a schedule has been applied to a TIR kernel."""
    return bool(function.attrs and function.attrs.get("tirx.is_scheduled"))


def list_virtual_devices(module: Any) -> list[Any]:
    """Return the virtual devices that an IRModule declares."""
    return list(module.global_infos.get("vdevice", []))


def retarget_virtual_device(virtual_device: Any, target: Any) -> Any:
    """Return a copy of `virtual_device` that has `target`."""
    return type(virtual_device)(target, virtual_device.vdevice_id, virtual_device.memory_scope)
