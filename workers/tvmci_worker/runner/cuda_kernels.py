"""Compiles CUDA kernels during the build, so that the worker with the GPU needs no compiler.

Without a driver, TVM leaves the kernels in the artifact as source. When it loads the artifact, it asks a
callback for their cubins.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
import tarfile
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm.support import nvcc

from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import ResolvedTargetMap
from tvmci_worker.runner.compat.executables import list_cuda_modules
from tvmci_worker.runner.failures import TaskFailedError

_COMPILER_VARIABLE = "TVM_CUDA_COMPILE_MODE"
# A compiler's error line, without the directory of its temporary source file.
_ERROR_LINE_PATTERN = re.compile(
    r"^(?!Compilation error:)(?:/\S*/)?(\S.*?\b(?:error|fatal) *:.*)", re.MULTILINE
)


def select_default_compiler() -> None:
    """Use NVRTC if it is installed, or else nvcc. TVM would default to NVRTC in both cases."""
    has_nvrtc = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    os.environ.setdefault(_COMPILER_VARIABLE, "nvrtc" if has_nvrtc else "nvcc")


def require_compiler() -> None:
    """Raise TaskFailedError with `unschedulable` if the selected compiler is nvcc, and it is not on PATH."""
    if os.environ[_COMPILER_VARIABLE] == "nvcc" and not shutil.which("nvcc"):
        raise TaskFailedError(
            Status.UNSCHEDULABLE,
            "this machine lacks a CUDA compiler: put the toolkit's nvcc on PATH, "
            "or for a container pass --cuda",
        )


def compile_kernels(executable: Any, target_map: ResolvedTargetMap, output_directory: Path) -> list[str]:
    """Write a cubin for each distinct CUDA source in `executable`, and return their paths.

    Raises:
        RuntimeError: The compiler failed. The message has only its error lines.
    """
    cubins = {}
    for module in list_cuda_modules(executable):
        target_config = target_map.devices["cuda"]
        if target_config["kind"] == "cuda":  # an nvptx target has compiled its kernels already
            source = module.inspect_source("cuda")
            cubins[output_directory / _get_cubin_name(source)] = _compile_source(
                source, target_config["arch"]
            )
    for path, cubin in cubins.items():
        path.write_bytes(cubin)
    return [str(path) for path in cubins]


def _compile_source(source: str, arch: str) -> Any:
    try:
        return nvcc.compile_cuda(source, "cubin", arch, compiler=os.environ[_COMPILER_VARIABLE])
    except RuntimeError as error:
        # TVM's message starts with the whole source, and hundreds of warnings may precede the first error.
        compiler_output = str(error).removeprefix(source).strip()
        error_lines = _ERROR_LINE_PATTERN.findall(compiler_output)
        raise RuntimeError("\n".join(error_lines) or compiler_output) from None


def register_precompiled_kernels(archive_path: str) -> None:
    """Make TVM's compile callback return the cubins in the tar file `archive_path`."""

    def read_cubin(source: str, *_: object) -> bytes:
        with tarfile.open(archive_path) as archive:
            cubin_file = archive.extractfile(_get_cubin_name(source))
            assert cubin_file
            return cubin_file.read()

    tvm_ffi.register_global_func("tvm_callback_cuda_compile", read_cubin, override=True)


def _get_cubin_name(source: str) -> str:
    return f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.cubin"
