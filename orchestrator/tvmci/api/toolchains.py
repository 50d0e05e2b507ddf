"""Installs, lists, removes and checks this machine's toolchains, and opens a shell in one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.api.option_reader import OptionReader, convert_paths
from tvmci.api.options import Environment, Isolation, PathArgument, ValueOrList
from tvmci.common.errors import ExitCode
from tvmci.model.toolchain import ToolchainSpec
from tvmci.planning.request import ToolchainOptions
from tvmci.planning.toolchains import choose_local_toolchain
from tvmci.workflows import toolchains
from tvmci.workflows.event_loop import run_in_private_loop
from tvmci_worker.host.toolchains.manifest import encode_manifest
from tvmci_worker.protocol.errors import UsageError

if TYPE_CHECKING:
    from tvmci.workflows.doctor import DoctorCheck


@dataclass(frozen=True, kw_only=True)
class ToolchainDocument:
    """A toolchain that tvmci has installed. In these documents, each attribute is a key of the JSON."""

    id: str
    name: str
    version: str  # TVM's
    commit: str | None
    image: str | None  # its tag
    wheels: str | None  # the directory of the wheels that it was installed from
    installed_at: str


@dataclass(frozen=True, kw_only=True)
class _InspectionDocument:
    """What a toolchain contains."""

    version: str  # TVM's
    code: str  # a digest of the TVM that it loads
    runtime: str  # a digest of the libraries that an artifact can call
    packages: str  # a digest of all installed packages
    python: str  # the interpreter's version
    lock: dict[str, str]  # the version of each package
    tools: dict[str, str | None]  # a digest of the linker and of each compiler that is installed
    cuda_runtime: bool
    image: str | None  # its id
    commit: str | None


@dataclass(frozen=True, kw_only=True)
class InstallReport(_InspectionDocument):
    """The toolchain that `install_toolchain` has installed and verified."""

    name: str
    interpreter: str


@dataclass(frozen=True, kw_only=True)
class ImageReport(_InspectionDocument):
    """The image that `build_image` has built. The command prints `tag`, which its JSON lacks."""

    id: str | None
    tag: str


@dataclass(frozen=True, kw_only=True)
class DoctorReport:
    """What this machine has and lacks."""

    checks: list[DoctorCheck]

    @property
    def exit_code(self) -> ExitCode:
        if any(check.required and not check.ok for check in self.checks):
            return ExitCode.INFRASTRUCTURE
        return ExitCode.SUCCESS


def list_toolchains() -> list[ToolchainDocument]:
    """Return the toolchains that tvmci has installed."""
    return [ToolchainDocument(**encode_manifest(manifest)) for manifest in toolchains.list_toolchains()]


def install_toolchain(
    spec: PathArgument | None = None, *, isolation: Isolation | None = None, base_image: str | None = None
) -> InstallReport:
    """Install the toolchain `spec`, and verify it with a tiny job. A run does this by itself."""
    installed = _install_toolchain(OptionReader(toolchain=spec, isolation=isolation, base_image=base_image))
    toolchain = installed.toolchain
    return InstallReport(name=toolchain.name, interpreter=toolchain.python, **installed.inspection.to_json())


def remove_toolchains(*names: str, all: bool = False) -> list[ToolchainDocument]:
    """Remove the toolchains with the names or ids `names`, and their images, and return them.

    With `all`, remove every toolchain and the caches of source builds.
    """
    should_remove_all = OptionReader(all=all).read_flag("all")
    manifests = toolchains.remove_toolchains(convert_paths(names), remove_all=should_remove_all)
    return [ToolchainDocument(**encode_manifest(manifest)) for manifest in manifests]


def build_image(
    toolchain: PathArgument | None = None, *, base_image: str | None = None, cuda: bool = False
) -> ImageReport:
    """Build the Docker image of `toolchain`, unless it is up to date."""
    reader = OptionReader(toolchain=toolchain, isolation="docker", base_image=base_image, cuda=cuda)
    installed = _install_toolchain(reader)
    return ImageReport(
        id=installed.toolchain.image, tag=str(installed.toolchain.tag), **installed.inspection.to_json()
    )


def doctor(
    *,
    toolchain: PathArgument | None = None,
    isolation: Isolation | None = None,
    base_image: str | None = None,
    db: PathArgument | None = None,
) -> DoctorReport:
    """Check each thing that a run depends on, and say how to get what is missing."""
    from tvmci.workflows.doctor import run_checks

    reader = OptionReader(toolchain=toolchain, isolation=isolation, base_image=base_image, db=db)
    database_location = reader.read_text("db")
    spec = _choose_toolchain(reader)
    return DoctorReport(checks=run_checks(database_location, spec))


def run_shell(
    *command: PathArgument,
    toolchain: PathArgument | None = None,
    isolation: Isolation | None = None,
    base_image: str | None = None,
    env: Environment | None = None,
    mount: ValueOrList[PathArgument] | None = None,
    gpu: bool = False,
    on_start: Callable[[], None] | None = None,
) -> int:
    """Run `command`, or an interactive shell, in the environment that a job gets. Return its exit code.

    The command inherits this process's standard streams. `on_start` is called on another thread, between
    the toolchain's install and the command.
    """
    reader = OptionReader(
        toolchain=toolchain, isolation=isolation, base_image=base_image, env=env, mount=mount, gpu=gpu
    )
    arguments = convert_paths(command) or None
    shared_paths = [Path(path).absolute() for path in reader.read_texts("mount")]
    for path in shared_paths:
        if not path.exists():
            raise UsageError(f"--mount {path} does not exist")
    with_gpu = reader.read_flag("gpu")
    spec = _choose_toolchain(reader)
    return run_in_private_loop(
        lambda _: toolchains.open_shell(
            spec, arguments, shared_paths=shared_paths, with_gpu=with_gpu, on_start=on_start
        )
    )


def _install_toolchain(reader: OptionReader) -> toolchains.InstalledToolchain:
    spec = _choose_toolchain(reader)
    return run_in_private_loop(lambda _: toolchains.install_toolchain(spec))


def _choose_toolchain(reader: OptionReader) -> ToolchainSpec:
    options = ToolchainOptions(
        spec=reader.read_text("toolchain"),
        isolation=reader.read_isolation(),
        base_image=reader.read_text("base_image"),
        use_cuda=reader.read_flag("cuda"),
        env=reader.read_environment(),
    )
    return choose_local_toolchain(options)
