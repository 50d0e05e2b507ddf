"""Copies this machine's `ld` with its shared libraries, for containers whose image has no linker."""

import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

_bundle_lock = threading.Lock()  # containers are created in threads


def ensure_linker_bundle(scratch_directory: Path, *, mount_path: str) -> Path:
    """Return a directory whose script `ld` runs in any container that mounts it at `mount_path`.

    The first call creates it under `scratch_directory`. It is empty if this machine has no `ld`.
    """
    bundle_directory = scratch_directory / "linker"
    with _bundle_lock:
        if not bundle_directory.exists():
            bundle_directory.mkdir()
            if linker_path := shutil.which("ld"):
                _copy_linker(linker_path, bundle_directory, mount_path)
    return bundle_directory


def _copy_linker(linker_path: str, bundle_directory: Path, mount_path: str) -> None:
    shutil.copy(linker_path, bundle_directory / "linker")
    ldd_output = subprocess.run(["ldd", linker_path], capture_output=True, text=True).stdout
    library_paths = re.findall(r"(/\S+) \(0x", ldd_output)
    for path in library_paths:
        shutil.copy(path, bundle_directory)

    # The image's dynamic loader may not match the copied C library. A static linker needs neither.
    loader_names = [name for name in map(os.path.basename, library_paths) if name.startswith("ld-")]
    loader_command = f"{mount_path}/{loader_names[0]} --library-path {mount_path}" if loader_names else ""

    # A toolchain's identity covers the script's contents and time, so make both follow the linker's.
    status = os.stat(linker_path)
    script_path = bundle_directory / "ld"
    script_path.write_text(
        f'#!/bin/sh\n# {status.st_size} {status.st_mtime}\nexec {loader_command} {mount_path}/linker "$@"\n'
    )
    script_path.chmod(0o755)
    os.utime(script_path, ns=(status.st_atime_ns, status.st_mtime_ns))
