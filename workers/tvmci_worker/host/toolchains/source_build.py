"""Builds the wheels of a git revision, on this machine or in a container, and keeps them for reuse."""

import asyncio
import logging
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from tvmci_worker.host.commands import run_command
from tvmci_worker.host.toolchains.install_keys import compute_short_key
from tvmci_worker.host.toolchains.packages import PackageManager, find_uv_executable, parse_package_name
from tvmci_worker.host.toolchains.repository import FFI_SUBMODULE, Repository, create_git_env
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.toolchain import InstallSpec

_DEFAULT_SCRIPT_PATH = Path(__file__).with_name("default_build.sh")
_TAIL_SCRIPT = 'tail -40 "$1" | cut -c -300'
# Its arguments are the log, a prefix for PATH, the build script, and the file that marks success.
_WRAPPER_SCRIPT = 'exec >>"$1" 2>&1; PATH=$2:$PATH; sh -ec "$3" && touch "$4" || echo "exit code $?"'
_logger = logging.getLogger(__name__)


class SourceBuild:
    """The build of the commit `spec.revision`. With an `image`, it runs in a container."""

    def __init__(
        self, repository: Repository, spec: InstallSpec, image: str | None, packages: PackageManager
    ) -> None:
        self._repository = repository
        self._spec = spec
        self._image = image
        self._packages = packages
        self._script = spec.build or _DEFAULT_SCRIPT_PATH.read_text()
        # All commits that are built in one way share a directory, so caches and the paths in them stay valid.
        configuration_key = compute_short_key(image, packages.python_version, spec.build, spec.build_env)
        self._root = repository.directory / configuration_key
        self._cache_directory = self._root / "cache"
        self._tools_directory = self._root / "tools"
        self._log_path = self._root / f"{spec.revision[:12]}.log"
        # This one is created anew for each commit.
        self._build_directory = self._root / "build"
        self._source_directory = self._build_directory / "source"
        self._output_directory = self._build_directory / "wheels"
        self._success_marker = self._build_directory / "done"

    async def build_wheels(self) -> Path:
        """Build the wheels, unless an earlier build has, and return their directory.

        Raises `InfrastructureError` if the build fails or produces no wheel.
        """
        spec = self._spec
        wheels_directory = self._root / "wheels" / compute_short_key(spec.revision, self._script)
        async with self._repository.hold_lock():
            if wheels_directory.exists():
                return wheels_directory
            await self._repository.check_out_commit(spec.revision, with_all_submodules=spec.build is not None)
            await asyncio.to_thread(self._prepare_directories)
            # Installed ahead, so that the build needs no network and sees them at the same paths each time.
            if requirements := read_build_requirements(self._repository.checkout):
                await self._packages.install_packages(self._tools_directory, requirements)
            self._log_path.write_bytes(b"")
            _logger.warning(
                "Building %s at %s. The log is %s", self._repository.url, spec.revision[:12], self._log_path
            )
            await self._run_script()
            wheel_paths = await self._list_built_wheels()
            wheels_directory.parent.mkdir(exist_ok=True)
            partial_directory = Path(tempfile.mkdtemp(dir=self._build_directory))
            for path in wheel_paths:
                shutil.move(path, partial_directory)
            return partial_directory.rename(wheels_directory)

    def _prepare_directories(self) -> None:
        """Copy the checkout. Git touches only changed files, and the copy keeps their times for ninja."""
        checkout = self._repository.checkout

        def list_ignored_names(directory: str, _: list[str]) -> list[str]:
            return [".git"] if directory == str(checkout) else []

        self._cache_directory.mkdir(parents=True, exist_ok=True)
        self._tools_directory.mkdir(exist_ok=True)
        shutil.rmtree(self._build_directory, ignore_errors=True)
        shutil.copytree(checkout, self._source_directory, symlinks=True, ignore=list_ignored_names)
        (self._source_directory / ".git").symlink_to(checkout / ".git")
        self._output_directory.mkdir()

    async def _run_script(self) -> None:
        env = {
            "TVMCI_WHEELS": str(self._output_directory),
            "TVMCI_BUILD_CACHE": str(self._cache_directory),
            "TVMCI_PYTHON": "python3" if self._image else sys.executable,
            "PYTHONPATH": str(self._tools_directory),
            "UV_CACHE_DIR": f"{self._cache_directory}/uv",
            **self._spec.build_env,
        }
        uv_executable = find_uv_executable()
        path_prefix = f"{self._tools_directory}/bin:{os.path.dirname(uv_executable)}"
        arguments = [str(self._log_path), path_prefix, self._script, str(self._success_marker)]
        command = ["sh", "-c", _WRAPPER_SCRIPT, "build", *arguments]
        if self._image:
            from tvmci_worker.host.containers import run_in_container

            await run_in_container(
                self._image,
                command,
                env=env,
                cwd=self._source_directory,
                writable_paths=[self._build_directory, self._cache_directory, self._log_path],
                readonly_paths=[self._tools_directory, self._repository.checkout, Path(uv_executable)],
            )
        else:
            await run_command(
                command,
                error_message="the build was stopped",
                env=create_git_env() | env,
                cwd=self._source_directory,
            )

    async def _list_built_wheels(self) -> list[Path]:
        """The build is not trusted, so links, which could lead to this machine's files, do not count."""
        if not self._success_marker.exists():
            raise await self._create_build_error("failed")
        paths = [path for path in self._output_directory.glob("*.whl") if path.is_file(follow_symlinks=False)]
        if not paths or self._output_directory.is_symlink():
            raise await self._create_build_error("left no wheel in $TVMCI_WHEELS")
        return paths

    async def _create_build_error(self, problem: str) -> InfrastructureError:
        log_tail = await run_command(
            ["sh", "-c", _TAIL_SCRIPT, "tail", self._log_path], error_message="cannot read the log"
        )
        lines = [
            f"the build of {self._spec.name} {problem}. From {self._log_path}:",
            strip_credentials(log_tail),
        ]
        if not self._spec.build:
            lines.append(
                "For another way to build, name a toolchain with a `build` in the suite, and use NAME@REV."
            )
        return InfrastructureError("\n".join(lines))


def read_build_requirements(checkout: Path) -> list[str]:
    """Return the packages that building `checkout` and its FFI needs.

    Raises `InfrastructureError` if a pyproject.toml is malformed.
    """
    requirements: list[str] = []
    for project_directory in checkout, checkout / FFI_SUBMODULE:
        pyproject_path = project_directory / "pyproject.toml"
        if pyproject_path.is_file():
            try:
                build_system = tomllib.loads(pyproject_path.read_text()).get("build-system", {})
            except ValueError as error:
                raise InfrastructureError(f"cannot read the revision's pyproject.toml: {error}") from None
            declared = build_system.get("requires", ["setuptools"])
            # uv would take what starts with a dash for an option.
            requirements += [requirement for requirement in declared if not requirement.startswith("-")]
        elif (project_directory / "setup.py").is_file():
            requirements.append("setuptools")
    if "scikit-build-core" in map(parse_package_name, requirements):
        requirements += ["cmake", "ninja"]
    return requirements
