"""The `link` task: links the object files of a build with a board's own linker command."""

from __future__ import annotations

import os
import subprocess
import tarfile
from pathlib import Path

import tvm_ffi

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.build_tasks import LinkRequest, LinkResponse
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError


def run_task(request: LinkRequest, context: TaskContext) -> LinkResponse:
    """Extract the blob `objects` to the working directory, and link its files into a shared library."""
    context.reporter.enter_phase(Phase.COMPILE)
    file_names = _extract_objects(context.blobs[blob_names.OBJECTS])
    artifact_path = context.add_output(blob_names.ARTIFACT, ".so")
    linker, *linker_flags = request.linker
    command = [linker, "-shared", "-o", artifact_path]
    if any(not name.endswith(".o") for name in file_names):
        command += _get_c_compiler_flags()
    command += file_names + linker_flags
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except (FileNotFoundError, PermissionError):
        raise TaskFailedError(
            Status.UNSCHEDULABLE, f"this machine lacks the board's linker, {linker}"
        ) from None
    if process.returncode != 0:
        raise TaskFailedError(Status.ERROR, f"linking failed: {process.stderr}")
    return LinkResponse(artifact_bytes=os.path.getsize(artifact_path))


def _extract_objects(archive_path: str) -> list[str]:
    """Extract the object files and C sources of a tar, and return their names."""
    with tarfile.open(archive_path) as archive:
        file_names = [name for name in archive.getnames() if not name.endswith(".cubin")]
        for name in file_names:
            content = archive.extractfile(name)
            assert content
            Path(name).write_bytes(content.read())
    return file_names


def _get_c_compiler_flags() -> list[str]:
    return [
        "-O2",
        "-fPIC",
        f"-I{tvm_ffi.libinfo.find_include_path()}",
        f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}",
    ]
