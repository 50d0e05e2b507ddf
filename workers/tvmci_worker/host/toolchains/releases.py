"""Finds which release of TVM an interpreter loads, so that the same one can be installed elsewhere."""

from dataclasses import replace
from pathlib import Path

from tvmci_worker.host.commands import CommandError, run_command
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec

# Fails unless `import tvm` would load an unmodified package from an index.
_PRINT_VERSIONS_SCRIPT = """
import importlib.metadata, importlib.util, os
tvm = importlib.metadata.distribution("apache-tvm")
assert not (tvm.read_text("direct_url.json") or os.environ.get("TVM_LIBRARY_PATH"))
assert os.path.samefile(importlib.util.find_spec("tvm").origin, tvm.locate_file("tvm/__init__.py"))
print(tvm.version, importlib.metadata.version("apache-tvm-ffi"))
"""


async def convert_to_release(spec: InstallSpec) -> InstallSpec:
    """Convert `spec`, which names an interpreter, to a spec of the TVM and FFI releases that it loads.

    Raises `UsageError` if the interpreter's TVM is not a release.
    """
    command = [spec.source, "-c", _PRINT_VERSIONS_SCRIPT]
    try:
        output = await run_command(command, env=spec.build_env, cwd=Path("/"))
    except CommandError:
        raise UsageError(
            f"the TVM of {spec.name} is not a release, so it cannot go into an image or to a cluster; "
            "name it as a wheel, as git:URL@REV or as docker:IMAGE"
        ) from None
    tvm_version, ffi_version = output.split()
    packages = [f"apache-tvm-ffi=={ffi_version}", *spec.packages]
    return replace(spec, kind="release", source=tvm_version, packages=packages, build_env={})
