"""Imports TVM's optional Python modules. Importing this module does not import TVM."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def import_dlight() -> Any:
    """Return the package of dlight's schedule rules."""
    return importlib.import_module("tvm.s_tir.dlight")


def import_meta_schedule() -> Any:
    """Return MetaSchedule's package."""
    return importlib.import_module("tvm.s_tir.meta_schedule")


def import_onnx_frontend() -> Any:
    """Return the module of `from_onnx`. Raises ImportError if the toolchain lacks onnx."""
    return importlib.import_module("tvm.relax.frontend.onnx")


def import_torch_frontend() -> Any:
    """Return the module of `from_exported_program`. Raises ImportError if the toolchain lacks PyTorch."""
    return importlib.import_module("tvm.relax.frontend.torch")


def get_script_namespaces() -> dict[str, Any]:
    """Return the modules that printed TVMScript uses without importing them, by their names there."""
    from tvm.script import ir, relax, tirx

    return {"I": ir, "R": relax, "T": tirx}


def observe_onnx_operators(on_operator: Callable[[str], None]) -> None:
    """Make the ONNX importer call `on_operator` before each node, for the rest of this process's life."""
    importer_class = importlib.import_module("tvm.relax.frontend.onnx.onnx_frontend").ONNXGraphImporter
    convert_operator = importer_class._convert_operator

    def report_and_convert(importer: Any, operator: str, *arguments: Any) -> Any:
        on_operator(operator)
        return convert_operator(importer, operator, *arguments)

    importer_class._convert_operator = report_and_convert
