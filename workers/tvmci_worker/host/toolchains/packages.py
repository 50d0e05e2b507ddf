"""Resolves and installs Python packages, with uv."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmci_worker.host.commands import CommandError, run_command
from tvmci_worker.protocol.errors import UsageError

OWN_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_TVM_PACKAGE = "apache-tvm"
_FFI_PACKAGE = "apache-tvm-ffi"
_UV_UNSATISFIABLE_TEXT = "No solution found"


def find_uv_executable() -> str:
    """Return the path of the uv that tvmci depends on."""
    import uv

    return uv.find_uv_bin()


def is_wheel_file(requirement: str) -> bool:
    """Return whether `requirement` is the absolute path of a wheel."""
    return requirement.startswith("/") and requirement.endswith(".whl")


def parse_package_name(requirement: str) -> str:
    """Return the normalized package name in `requirement`, which may also be a wheel's path or URL."""
    if re.fullmatch(r"(?:/|\w+:).*\.whl", requirement):
        requirement = os.path.basename(requirement).split("-")[0]
    name = re.split(r"[^\w.-]", requirement.strip())[0]
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class PackageManager:
    """Runs uv for one Python version and one list of package indexes.

    Its methods raise `UsageError` if the requirements cannot be satisfied, and `CommandError` if uv fails.
    """

    python_version: str
    indexes: list[str]
    wheels_only: bool  # for untrusted toolchains: building a source package runs its code on this machine

    async def resolve_lock(
        self, tvm_requirements: Sequence[str], extra_requirements: Sequence[str], work_directory: Path
    ) -> str:
        """Pin every package of a toolchain, and return the pins as the text of a requirements file."""
        named_packages = set(map(parse_package_name, [*tvm_requirements, *extra_requirements]))
        requirements = _convert_wheel_paths(tvm_requirements)
        extras = _convert_wheel_paths(extra_requirements)
        if _FFI_PACKAGE not in named_packages:
            tvm_extras = [extra for extra in extras if parse_package_name(extra) == _TVM_PACKAGE]
            requirements += await self._pin_oldest_ffi(requirements + tvm_extras, work_directory)
        if "onnx" not in named_packages:  # no later than the one that reads the models for the reference
            requirements.append(f"onnx<={importlib.metadata.version('onnx')}")
        if "numpy" not in named_packages:  # 2.6's scalars have __dlpack__, so the FFI takes them for tensors
            requirements.append("numpy<2.6")
        if "ml-dtypes" not in named_packages:  # 0.7.0 takes 0.7 s to import
            requirements.append("ml-dtypes!=0.7.0")
        return (
            await self._compile_requirements([*requirements, "pytest-xdist", *extras], work_directory) + "\n"
        )

    async def find_newest_release(self, bound: str, work_directory: Path) -> str:
        """Return TVM's newest version within `bound`, such as `<0.26`. Release candidates do not count."""
        options = ["--no-deps", "--prerelease=disallow", f"--refresh-package={_TVM_PACKAGE}"]
        pin = await self._compile_requirements([f"{_TVM_PACKAGE}{bound}"], work_directory, options)
        return pin.rpartition("==")[2]

    async def create_venv(self, venv_directory: Path, lock_path: Path) -> Path:
        """Create a virtual environment with the packages in `lock_path`, and return its interpreter."""
        python = sys.executable if self.python_version == OWN_PYTHON_VERSION else self.python_version
        await self._run_uv(["venv", "--python", python, venv_directory], "cannot make a virtual environment")
        await self._run_uv(
            ["pip", "sync", "--python", venv_directory, lock_path], "cannot install the toolchain's packages"
        )
        return venv_directory / "bin/python"

    async def install_packages(self, target_directory: Path, arguments: Sequence[str | Path]) -> None:
        """Install into the plain directory `target_directory`. `arguments` are for `uv pip install`."""
        options = ["--target", str(target_directory), *self._get_target_options()]
        await self._run_uv(["pip", "install", *options, *arguments], "cannot install packages")

    async def _pin_oldest_ffi(self, tvm_requirements: list[str], work_directory: Path) -> list[str]:
        """Later FFIs break TVM although it admits them. One without a wheel would take minutes to compile."""
        options = ["--resolution=lowest-direct", f"--only-binary={_FFI_PACKAGE}"]
        lock = await self._compile_requirements([*tvm_requirements, _FFI_PACKAGE], work_directory, options)
        return [pin for pin in lock.splitlines() if parse_package_name(pin) == _FFI_PACKAGE]

    async def _compile_requirements(
        self, requirements: list[str], work_directory: Path, options: Sequence[str] = ()
    ) -> str:
        input_path = work_directory / "requirements.in"
        input_path.write_text("\n".join(requirements))
        command = ["pip", "compile", "--no-header", "--no-annotate", *self._get_target_options(), *options]
        try:
            return await self._run_uv([*command, input_path], "cannot resolve the toolchain's packages")
        finally:
            input_path.unlink()

    def _get_target_options(self) -> list[str]:
        options = ["--python", sys.executable, "--python-version", self.python_version]
        if self.wheels_only:
            options.append("--only-binary=:all:")
        return options

    async def _run_uv(self, arguments: Sequence[str | Path], error_message: str) -> str:
        env = dict(os.environ)
        # In the environment, where `ps` does not show an index's password.
        if indexes := " ".join([*self.indexes, env.get("UV_INDEX", "")]).strip():
            env["UV_INDEX"] = indexes
        command = [find_uv_executable(), "--quiet", "--color=never", *arguments]
        try:
            # Not in the caller's directory, whose pyproject.toml could change the resolution.
            return await run_command(command, error_message=error_message, env=env, cwd=Path("/"))
        except CommandError as error:
            if _UV_UNSATISFIABLE_TEXT in str(error):
                raise UsageError(str(error)) from None
            raise


def _convert_wheel_paths(requirements: Sequence[str]) -> list[str]:
    """Write wheels' paths as file URLs, which a requirements file can hold whatever characters they have."""
    return [
        Path(requirement).as_uri() if is_wheel_file(requirement) else requirement
        for requirement in requirements
    ]
