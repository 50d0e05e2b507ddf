"""The `inspect` task: verifies a toolchain, and identifies everything in it that can change a build."""

from __future__ import annotations

import glob
import hashlib
import importlib.metadata
import os
import platform
import re
import site
import sys
import sysconfig
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.script import relax as R

from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain import ToolchainInspection
from tvmci_worker.protocol.toolchain_tasks import InspectRequest, InspectResponse
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.linking import find_build_tools

_WORKER_PACKAGE_DIRECTORY = str(Path(__file__).parents[2])
_IGNORED_DIRECTORY_NAMES = {"__pycache__", "3rdparty", "include", "src"}
_TVM_LIBRARY_PATTERN = r"(?:libtvm|libLLVM|tvm_ffi/)"
_RUNTIME_LIBRARY_PATTERN = r"lib(?!tvm_compiler|LLVM|python)"  # all but the compiler's and Python's
_READ_BYTES = 1 << 20


def run_task(request: InspectRequest, context: TaskContext) -> InspectResponse:
    """Run a trivial program, then hash the toolchain's files."""
    context.is_reusable = False  # a toolchain that fails is verified again next time
    with blame(Status.ERROR):
        _run_trivial_program()
    context.is_reusable = True
    tool_digests = {name: _hash_files([path]) if path else None for name, path in find_build_tools().items()}
    inspection = ToolchainInspection(
        version=tvm.__version__,
        code_digest=_hash_files(_list_code_files()),
        runtime_digest=_hash_files(_list_runtime_libraries()),
        packages_digest=_hash_files(_list_package_records()),
        python_version=platform.python_version(),
        lock=_get_package_versions(),
        tool_digests=tool_digests,
        has_cuda_runtime=tvm.get_global_func("device_api.cuda", allow_missing=True) is not None,
    )
    return InspectResponse(inspection, location=os.path.dirname(tvm.__file__))


def compute_stamp() -> str:
    """Return a digest of file metadata, which is cheap and changes whenever the inspection would."""
    tool_paths = [path for path in find_build_tools().values() if path]
    file_states = []
    for path in _list_code_files() + _list_package_records() + tool_paths:
        status = os.stat(path)
        # Not st_ctime, which changes whenever uv hard-links the file into another environment.
        file_states.append((path, status.st_size, status.st_mtime_ns))
    return compute_fingerprint(file_states, sys.version)


def _run_trivial_program() -> None:
    """Compile and run `x + x` in memory. An installation can import successfully and still fail at this."""
    parameter = relax.Var("x", R.Tensor((2,), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [parameter]):
        builder.emit_func_output(builder.emit(relax.op.add(parameter, parameter)))
    executable = tvm.compile(builder.get(), "llvm" if tvm.runtime.enabled("llvm") else "c")
    vm = relax.VirtualMachine(executable, tvm.cpu())
    doubled = vm["main"](tvm.runtime.tensor(np.array([1, 2], "float32"))).numpy()
    assert doubled.tolist() == [2, 4], f"[1, 2] doubled gives {doubled}"


def _list_code_files() -> list[str]:
    """Return TVM's Python files, the modules that it loaded from elsewhere, and its libraries."""
    package_files = _list_python_files(tvm.__file__) + _list_python_files(tvm_ffi.__file__)
    external_files = sorted(_find_uninstalled_module_files() - set(package_files))
    return package_files + external_files + sorted(_find_mapped_libraries(_TVM_LIBRARY_PATTERN))


def _list_python_files(package_init_path: str) -> list[str]:
    paths = []
    for directory, subdirectories, file_names in os.walk(os.path.dirname(package_init_path)):
        subdirectories[:] = sorted(set(subdirectories) - _IGNORED_DIRECTORY_NAMES)
        paths += [f"{directory}/{name}" for name in sorted(file_names) if name.endswith(".py")]
    return paths


def _find_uninstalled_module_files() -> set[str]:
    """Return the files of the loaded modules that no package record covers, such as a backend's checkout."""
    covered_directories = (sysconfig.get_path("stdlib"), *site.getsitepackages(), _WORKER_PACKAGE_DIRECTORY)
    # Through __dict__, because a lazy module's __getattr__ would import more.
    paths = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
    return {path for path in paths if not path.startswith(covered_directories) and os.path.isfile(path)}


def _list_runtime_libraries() -> list[str]:
    """Return the libraries that a running artifact can call, ordered independently of their location."""
    return sorted(_find_mapped_libraries(_RUNTIME_LIBRARY_PATTERN), key=os.path.basename)


def _find_mapped_libraries(name_pattern: str) -> set[str]:
    """Return the paths of the loaded shared libraries whose file names start with `name_pattern`."""
    mappings = Path("/proc/self/maps").read_text()
    return set(re.findall(rf" (/.*/{name_pattern}[^/]*\.so[.\d]*)$", mappings, re.MULTILINE))


def _list_package_records() -> list[str]:
    """Return each package's RECORD, which has its files' hashes. A rebuilt package may keep its version."""
    return [path for entry in sys.path for path in sorted(glob.glob(f"{glob.escape(entry)}/*-info/RECORD"))]


def _get_package_versions() -> dict[str, str]:
    """Return the version of each installed package by normalized name. The first on `sys.path` counts."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if name := distribution.name:
            versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), distribution.version)
    return dict(sorted(versions.items()))


def _hash_files(paths: list[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(_READ_BYTES):
                digest.update(chunk)
    return digest.hexdigest()
