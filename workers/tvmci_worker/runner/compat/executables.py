"""Reads the runtime modules inside a compiled executable, through TVM's private interfaces."""

from __future__ import annotations

from typing import Any

import tvm_ffi


def list_linkable_modules(executable: Any) -> list[Any]:
    """Return the modules that export as an object file or as C source."""
    return list(executable.mod._collect_dso_modules())


def list_cuda_modules(executable: Any) -> list[Any]:
    """Return the modules that hold CUDA kernels."""
    return list(executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda"))


def write_packed_imports(module: Any, path: str) -> None:
    """Write the serialized imports of `module`, such as the VM's bytecode and constants, to `path`."""
    tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tofile(path)


def get_packed_imports_symbol() -> str:
    """Return the symbol at which TVM's loader expects a library's serialized imports."""
    return str(tvm_ffi.get_global_func("runtime.ModuleImportsBlobName")())
