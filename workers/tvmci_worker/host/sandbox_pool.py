"""Keeps idle sandboxes for reuse, since importing TVM takes seconds, and notices when a toolchain changes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from tvmci_worker.host.leases import Lease
from tvmci_worker.host.sandbox import Sandbox, SandboxConfig
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.messages import SandboxRole
from tvmci_worker.protocol.toolchain import Toolchain


def create_sandbox_config(
    toolchain: Toolchain | None, lease: Lease, *, is_bare: bool = False
) -> SandboxConfig:
    """Return the configuration of a sandbox for `toolchain` on `lease`. A bare one does not import TVM."""
    role = SandboxRole.TOOLCHAIN if toolchain else SandboxRole.REFERENCE
    if is_bare:
        role = SandboxRole.BARE
    if not toolchain:
        return SandboxConfig(None, role)
    if lease.devices:  # their drivers read the environment when the sandbox starts
        env = dict(toolchain.env)
        for device in lease.devices:
            env.update(device.env)
        toolchain = replace(toolchain, env=env, devices=lease.devices)
    return SandboxConfig(toolchain, role, gpu=lease.gpu if toolchain.image else None)


class SandboxPool:
    """Lends sandboxes. It stops the longest idle ones before starting another beyond `max_idle_count`."""

    def __init__(self, create_sandbox: Callable[[SandboxConfig], Sandbox], max_idle_count: int) -> None:
        self._create_sandbox = create_sandbox
        self._max_idle_count = max_idle_count
        self._idle_sandboxes: list[Sandbox] = []  # the longest idle first
        # Both go by a toolchain's fingerprint.
        self._stamps: dict[str, str | None] = {}
        self._changed_toolchains: set[str] = set()

    @contextlib.asynccontextmanager
    async def borrow_sandbox(
        self, config: SandboxConfig, cpus: list[int], *, restart: bool = False
    ) -> AsyncIterator[Sandbox]:
        """Lend an idle sandbox with `config`, or start one. With `restart`, always start one.

        If the block raises, the sandbox's state is unknown, so it is stopped. Raises `InfrastructureError` if
        a sandbox does not start, or finds other files in its toolchain than the first one did.
        """
        sandbox = self._take_idle_sandbox(config, cpus)
        if sandbox and restart:
            await sandbox.stop()
            sandbox = None
        if not sandbox:
            sandbox = await self._start_sandbox(config, cpus)
        try:
            yield sandbox
        except BaseException:
            await sandbox.stop()
            raise
        self._idle_sandboxes.append(sandbox)

    def get_stamp(self, toolchain: Toolchain) -> str | None:
        """Return the stamp that the first sandbox of `toolchain` reported. One must have started."""
        return self._stamps[compute_fingerprint(toolchain)]

    def has_changed(self, toolchain: Toolchain) -> bool:
        """Return whether a later sandbox of `toolchain` reported another stamp."""
        return compute_fingerprint(toolchain) in self._changed_toolchains

    async def forget_toolchain(self, toolchain: Toolchain) -> None:
        """Forget the stamp of `toolchain`, and stop the idle sandboxes that may have its old files loaded."""
        key = compute_fingerprint(toolchain)
        self._changed_toolchains.discard(key)
        self._stamps.pop(key, None)
        # A sandbox with devices has a modified toolchain, which may derive from this one.
        await self.stop_idle_sandboxes(lambda loaded: loaded == toolchain or bool(loaded and loaded.devices))

    async def stop_idle_sandboxes(self, is_selected: Callable[[Toolchain | None], bool]) -> None:
        """Stop the idle sandboxes whose toolchains satisfy `is_selected`."""
        selected = [sandbox for sandbox in self._idle_sandboxes if is_selected(sandbox.config.toolchain)]
        for sandbox in selected:
            self._idle_sandboxes.remove(sandbox)
        await asyncio.gather(*(sandbox.stop() for sandbox in selected))

    async def close(self) -> None:
        """Stop all idle sandboxes."""
        await self.stop_idle_sandboxes(lambda _: True)

    def _take_idle_sandbox(self, config: SandboxConfig, cpus: list[int]) -> Sandbox | None:
        """Prefer one that last ran on `cpus`, which saves moving it."""
        candidates = [
            sandbox for sandbox in self._idle_sandboxes if sandbox.config == config and sandbox.is_alive
        ]
        if not candidates:
            return None
        sandbox = max(candidates, key=lambda candidate: candidate.cpus == cpus)
        self._idle_sandboxes.remove(sandbox)
        return sandbox

    async def _start_sandbox(self, config: SandboxConfig, cpus: list[int]) -> Sandbox:
        while len(self._idle_sandboxes) >= self._max_idle_count:
            await self._idle_sandboxes.pop(0).stop()
        sandbox = self._create_sandbox(config)
        try:
            await sandbox.start(cpus)
            self._check_stamp(sandbox)
        except BaseException:
            await sandbox.stop()
            raise
        return sandbox

    def _check_stamp(self, sandbox: Sandbox) -> None:
        toolchain = sandbox.config.toolchain
        # A bare sandbox has no stamp, and one with devices loads other libraries.
        if not toolchain or sandbox.config.role is SandboxRole.BARE or toolchain.devices:
            return
        key = compute_fingerprint(toolchain)
        if self._stamps.setdefault(key, sandbox.stamp) != sandbox.stamp:
            self._changed_toolchains.add(key)
            raise InfrastructureError(f"the toolchain {toolchain.name} changed during the run")
