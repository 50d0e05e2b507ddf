"""Verifies toolchains, finds what they contain, and derives the identities that outcomes are cached by."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tvmci_worker.host.toolchains.repository import find_checkout_commit
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.resources import TOOL_LIMITS, ResourceRequest
from tvmci_worker.protocol.task import CachePolicy, Task, TaskOutcome
from tvmci_worker.protocol.toolchain import Toolchain, ToolchainInspection
from tvmci_worker.protocol.toolchain_tasks import InspectRequest, InspectResponse

# Starts a sandbox of the toolchain, and returns the stamp of its files.
type ReadStamp = Callable[[Toolchain], Awaitable[str | None]]
# Runs the task, unless it has a cached outcome under the identity.
type RunMemoized = Callable[[Task[InspectResponse], str], Awaitable[TaskOutcome[InspectResponse]]]


@dataclass(frozen=True)
class InspectedToolchain:
    """`identity` is equal on all hosts where the toolchain's tasks give equal outcomes."""

    inspection: ToolchainInspection
    identity: str


class ToolchainInspector:
    """Inspects each toolchain once. Hashing one is slow, so the outcome is also cached under its stamp."""

    def __init__(self, *, runner_digest: str, read_stamp: ReadStamp, run_memoized: RunMemoized) -> None:
        self._runner_digest = runner_digest
        self._read_stamp = read_stamp
        self._run_memoized = run_memoized
        # Both go by a toolchain's fingerprint.
        self._toolchains: dict[str, Toolchain] = {}
        self._inspections: dict[str, asyncio.Task[InspectedToolchain]] = {}

    async def inspect_toolchain(self, toolchain: Toolchain) -> InspectedToolchain:
        """Inspect `toolchain`, unless an earlier call has succeeded.

        Raises `InfrastructureError` if it does not start, or fails a tiny job.
        """
        key = compute_fingerprint(toolchain)
        inspecting = self._inspections.get(key)
        if inspecting is None or _has_failed(inspecting):
            inspecting = asyncio.create_task(self._run_inspection(toolchain))
            self._inspections[key] = inspecting
            self._toolchains[key] = toolchain
        return await asyncio.shield(inspecting)

    def list_toolchains(self) -> list[Toolchain]:
        """Return the toolchains that have been inspected and not forgotten."""
        return list(self._toolchains.values())

    def forget_toolchain(self, toolchain: Toolchain) -> None:
        """Make the next call inspect `toolchain` again."""
        key = compute_fingerprint(toolchain)
        self._inspections.pop(key, None)
        self._toolchains.pop(key, None)

    async def cancel_inspections(self) -> None:
        """Cancel the inspections in progress, and wait for them to end."""
        inspections = list(self._inspections.values())
        for inspecting in inspections:
            inspecting.cancel()
        await asyncio.gather(*inspections, return_exceptions=True)

    async def _run_inspection(self, toolchain: Toolchain) -> InspectedToolchain:
        stamp = await self._read_stamp(toolchain)
        # PATH differs from shell to shell. The tools that it leads to are in the stamp and in the inspection.
        environment = (toolchain.image, {**toolchain.env, "PATH": ""}, self._runner_digest)
        task = Task(
            InspectRequest(),
            toolchain,
            TOOL_LIMITS,
            resources=ResourceRequest(is_lightweight=True),
            cache_policy=CachePolicy.REUSE,
        )
        outcome = await self._run_memoized(task, compute_fingerprint(stamp, environment))
        if outcome.failure:
            raise InfrastructureError(
                f"the toolchain {toolchain.name} fails a tiny job: {outcome.failure.message}"
            )
        response = outcome.get_response()
        commit = await _find_commit(toolchain, response.location)
        return InspectedToolchain(
            inspection=replace(response.inspection, image=toolchain.image, commit=commit),
            identity=compute_fingerprint(response.inspection, environment),
        )


def _has_failed(task: asyncio.Task[InspectedToolchain]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


async def _find_commit(toolchain: Toolchain, package_location: str) -> str | None:
    """A TVM that is not built by tvmci, in an image or in site-packages may be a developer's checkout."""
    if toolchain.commit or toolchain.image or "-packages/" in package_location:
        return toolchain.commit
    return await find_checkout_commit(Path(package_location))
