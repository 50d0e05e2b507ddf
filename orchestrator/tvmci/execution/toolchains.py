"""Installs and inspects the toolchains of a run's sides."""

import asyncio

from tvmci.execution.executor import Executor
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo, ToolchainSource
from tvmci_worker.protocol.toolchain import Toolchain


async def install_toolchains(executor: Executor, sources: BySide[ToolchainSource]) -> BySide[Toolchain]:
    """Install each distinct source, sequentially, since two revisions of a repository share a build tree."""
    sources_by_name = {source.spec.install.name: source for source in sources}
    installed = {}
    for name, source in sources_by_name.items():
        installed[name] = await executor.install_toolchain(source.spec.install, source.initial)
    return sources.map_values(lambda source: installed[source.spec.install.name])


async def get_toolchain_info(
    executor: Executor, toolchain: Toolchain, worker: str | None = None
) -> ToolchainInfo:
    """Return what is stored about `toolchain` as installed on `worker`, or on the one that installed it."""
    inspection = await executor.inspect_toolchain(toolchain, worker)
    return ToolchainInfo(
        name=toolchain.name,
        version=inspection.version,
        code_digest=inspection.code_digest,
        python_version=inspection.python_version,
        lock=inspection.lock,
        commit=inspection.commit,
        image=inspection.image,
    )


async def get_toolchain_infos(executor: Executor, toolchains: BySide[Toolchain]) -> BySide[ToolchainInfo]:
    """Inspect the toolchains of all sides concurrently."""
    infos = await asyncio.gather(*(get_toolchain_info(executor, toolchain) for toolchain in toolchains))
    return BySide.from_sequence(infos)


async def have_same_runtime(executor: Executor, base: Toolchain, head: Toolchain) -> bool:
    """Return whether an artifact finds the same libraries and environment in both toolchains."""
    base_inspection = await executor.inspect_toolchain(base)
    head_inspection = await executor.inspect_toolchain(head)
    return base_inspection.runtime_digest == head_inspection.runtime_digest and base.env == head.env
