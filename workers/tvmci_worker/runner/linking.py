"""Writes a compiled executable to a file: a shared library, or a tar of object files."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.support import cc
from tvm.target import codegen

from tvmci_worker.protocol.build_tasks import BuildRequest
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.compat import executables
from tvmci_worker.runner.failures import TaskFailedError

_IMPORTS_FILE_NAME = "imports"
_SYSTEM_LIBRARY_PATTERN = re.compile(r"/\S*/lib(?:m|c|gcc_s)(?:-[\d.]+)?\.so[.\d]*$", re.MULTILINE)
# The libraries whose functions generated code calls, at the paths from which this process loaded them.
_SYSTEM_LIBRARIES = sorted(set(_SYSTEM_LIBRARY_PATTERN.findall(Path("/proc/self/maps").read_text())))


def find_build_tools() -> dict[str, str | None]:
    """Return the path of each external program that a build may run; None for one that is not installed."""
    return {
        "linker": shutil.which("ld"),
        "c_compiler": _find_c_compiler(),
        "nvcc": shutil.which("nvcc"),
    }


def _find_c_compiler() -> str | None:
    return shutil.which(cc.get_cc() or "cc")


def export_artifact(executable: Any, path: str, request: BuildRequest, cubin_paths: list[str]) -> None:
    """Write a shared library to `path`; or a tar, if the artifact will not run or a `link` task follows.

    Raises:
        TaskFailedError: The linker or the C compiler is not installed.
        RuntimeError: Linking failed.
        InfrastructureError: The linker was killed.
    """
    host_config = request.target_map.host
    workspace = os.path.join(os.path.dirname(path), "objects")
    os.mkdir(workspace)
    modules = executables.list_linkable_modules(executable)
    has_c_source = any(module.kind == "c" and len(module.inspect_source()) > 1 for module in modules)
    writer = _ArtifactWriter(
        request=request,
        workspace=workspace,
        has_c_source=has_c_source,
        cubin_paths=cubin_paths,
        triple=host_config.get("mtriple") or str(codegen.llvm_get_system_triple()),
    )
    # ld takes the library's format from an object file, so raw data needs at least one beside it.
    has_object_file = any(module.kind == "llvm" for module in modules)
    embeds_raw_imports = writer.runs_ld and has_object_file and "system-lib" not in host_config
    executable.export_library(
        path,
        fcompile=writer,
        workspace_dir=workspace,
        fpack_imports=_write_raw_imports if embeds_raw_imports else None,
    )


@dataclass(frozen=True)
class _ArtifactWriter:
    """The `fcompile` callback of TVM's `export_library`, which combines the exported files into one."""

    request: BuildRequest
    workspace: str
    has_c_source: bool
    cubin_paths: list[str]
    triple: str

    @property
    def runs_ld(self) -> bool:
        return not (self.request.links_later or self.has_c_source or self.request.build_only)

    def get_target_triple(self) -> str:
        """Tell TVM the triple for the object file that holds the serialized imports."""
        return self.triple

    def __call__(self, output_path: str, paths: list[str], options: list[str] | None = None) -> None:
        paths = [path for path in paths if not _is_placeholder(path)]
        if self.runs_ld:
            _run_ld(output_path, paths)
        elif self.request.links_later:
            create_archive(output_path, paths)
        elif self.has_c_source:
            self._run_c_compiler(output_path, paths, options)
        else:
            create_archive(output_path, paths + self.cubin_paths)

    def _run_c_compiler(self, output_path: str, paths: list[str], options: list[str] | None) -> None:
        if not _find_c_compiler():
            message = "this machine lacks a C compiler: install g++ or clang"
            raise TaskFailedError(Status.UNSCHEDULABLE, message)
        # Relative names keep the sandbox's path out of the library.
        file_names = [os.path.basename(path) for path in paths]
        cc.create_shared(output_path, file_names, options, cwd=self.workspace)


def _write_raw_imports(module: Any, is_system_lib: bool, symbol_prefix: str, workspace: str) -> str:
    """Write the bytecode and the weights as raw data. LLVM takes seconds to make an object file of them."""
    path = f"{workspace}/{_IMPORTS_FILE_NAME}"
    executables.write_packed_imports(module, path)
    return path


def _is_placeholder(path: str) -> bool:
    """Return whether `path` is the C file, of one semicolon, that TVM writes for a module without kernels."""
    return path.endswith(".c") and os.path.getsize(path) <= 1


def _run_ld(output_path: str, paths: list[str]) -> None:
    """Link with ld directly. Through g++, as TVM does it, a small library takes three times as long."""
    file_names = [os.path.basename(path) for path in paths]
    command = ["ld", "-shared", "--eh-frame-hdr", "-z", "noexecstack", "-o", output_path]
    command += [name for name in file_names if name != _IMPORTS_FILE_NAME]
    if _IMPORTS_FILE_NAME in file_names:
        command += ["--format=binary", _IMPORTS_FILE_NAME, "--format=default"]
        command.append(
            f"--defsym={executables.get_packed_imports_symbol()}=_binary_{_IMPORTS_FILE_NAME}_start"
        )
    command += ["--as-needed", *_SYSTEM_LIBRARIES]
    try:
        process = subprocess.run(command, cwd=os.path.dirname(paths[0]), capture_output=True, text=True)
    except FileNotFoundError:
        raise TaskFailedError(Status.UNSCHEDULABLE, "this machine lacks a linker: install binutils") from None
    if process.returncode < 0:
        raise InfrastructureError(f"the linker was killed by signal {-process.returncode}")
    if process.returncode > 0:
        raise RuntimeError(f"linking failed: {process.stderr}")


def create_archive(output_path: str, paths: list[str]) -> None:
    """Write a flat tar of `paths`, without owners and times, so that equal builds give equal bytes."""
    with tarfile.open(output_path, "w") as archive:
        for path in paths:
            member = tarfile.TarInfo(os.path.basename(path))
            member.size = os.path.getsize(path)
            with open(path, "rb") as content:
                archive.addfile(member, content)
