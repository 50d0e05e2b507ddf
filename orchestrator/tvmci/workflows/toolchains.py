"""Installs, lists and removes this machine's toolchains, and opens a shell in one.

The executor and the planner are imported late, so that listing and removing start quickly.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvmci.common.home import get_home
from tvmci.model.toolchain import ToolchainSpec
from tvmci_worker.host.leases import Lease
from tvmci_worker.host.toolchains.manifest import ToolchainManifest
from tvmci_worker.host.toolchains.store import ToolchainStore
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.toolchain import Toolchain, ToolchainInspection

_INTERACTIVE_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')


@dataclass(frozen=True)
class InstalledToolchain:
    """How to start a verified toolchain, and what it contains."""

    toolchain: Toolchain
    inspection: ToolchainInspection


async def install_toolchain(spec: ToolchainSpec) -> InstalledToolchain:
    """Install the toolchain of `spec` or build its image, unless that is done, and verify it with a tiny job.

    Raises `UsageError` if `spec` names something that does not exist, and `InfrastructureError` if the
    install or the job fails.
    """
    from tvmci.execution.local_executor import LocalExecutor
    from tvmci.planning.toolchains import create_source

    # Installing needs none of the jobs' secrets, so one that is unset is no error.
    spec = replace(spec, pass_env=[name for name in spec.pass_env if name in os.environ])
    async with LocalExecutor(max_slot_count=1) as executor:
        toolchain = await executor.install_toolchain(spec.install, create_source(spec).initial)
        return InstalledToolchain(toolchain, await executor.inspect_toolchain(toolchain))


def list_toolchains() -> list[ToolchainManifest]:
    """Return the toolchains that tvmci has installed, the oldest first."""
    return ToolchainStore(get_home()).list_manifests()


def remove_toolchains(names: Sequence[str], *, remove_all: bool) -> list[ToolchainManifest]:
    """Remove the toolchains with the names or ids in `names`, with their images, and return their manifests.

    `remove_all` removes every toolchain, and the caches of source builds. Raises `UsageError` if nothing is
    named, a name is unknown, or a run is using one of the toolchains.
    """
    store = ToolchainStore(get_home())
    manifests = store.list_manifests()
    requested_names = set(map(strip_credentials, names))
    known_names = {name for manifest in manifests for name in (manifest.id, manifest.name)}
    if unknown_names := requested_names - known_names:
        raise UsageError(f"{min(unknown_names)!r} is no name or id in `tvmci toolchain list`")
    if not (requested_names or remove_all):
        raise UsageError("name a toolchain from `tvmci toolchain list`, or pass --all")

    selected_manifests = [
        manifest
        for manifest in manifests
        if remove_all or manifest.id in requested_names or manifest.name in requested_names
    ]
    for manifest in selected_manifests:
        store.remove_toolchain(manifest)
    if remove_all:
        store.remove_sources()
    return selected_manifests


async def open_shell(
    spec: ToolchainSpec,
    command: Sequence[str] | None,
    *,
    shared_paths: Sequence[Path],
    with_gpu: bool,
    on_start: Callable[[], None] | None = None,
) -> int:
    """Run `command`, or an interactive shell, in the environment that a job gets. Return its exit code.

    A container also gets the absolute `shared_paths`, and the first GPU if `with_gpu` is set. `on_start` is
    called after the install, when the terminal passes to the command. Cancellation kills the command.
    Raises `InfrastructureError` if the install fails, or `with_gpu` is set and there is no GPU.
    """
    from tvmci.execution.local_executor import LocalExecutor
    from tvmci.planning.limits import get_default_limits
    from tvmci.planning.toolchains import create_source

    async with LocalExecutor(max_slot_count=1) as executor:
        inventory = executor.inventory
        if with_gpu and not inventory.gpus:
            raise InfrastructureError("this machine has no GPU")
        toolchain = await executor.install_toolchain(spec.install, create_source(spec).initial)
        first_cpu = inventory.cores[0][0]
        lease = Lease(cpus=[first_cpu], gpu=inventory.gpus[0] if with_gpu else None)
        if on_start:
            on_start()
        return await executor.host.run_shell(
            toolchain,
            command or _INTERACTIVE_SHELL,
            lease=lease,
            limits=get_default_limits(inventory.memory_bytes),
            shared_paths=shared_paths,
        )
