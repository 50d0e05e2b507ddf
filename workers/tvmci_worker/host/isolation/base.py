"""What process and container isolation share: their interface, and how they start the runner.

A sandbox's directory holds its socket, its log, the current task's inputs, and a work directory.
"""

import asyncio
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tvmci_worker.protocol.messages import SandboxRole
from tvmci_worker.protocol.resources import Limits

LOG_NAME = "log"
SANDBOX_ENV = {
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TVM_BIND_THREADS": "0",
    # A thread pool would not survive a fork.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # Nor would CUDA. Importing TVM imports any PyTorch, and asks it whether there is a GPU.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


class Isolation(Protocol):
    """Starts, limits and kills the runner of one sandbox."""

    async def start_runner(self, cpus: list[int], role: SandboxRole) -> None:
        """Start the runner on `cpus`, without waiting for it to connect."""

    async def is_running(self) -> bool:
        """Return whether the runner has started and not ended."""

    async def apply_limits(self, cpus: list[int], limits: Limits) -> None:
        """Confine the sandbox for its next task."""

    async def kill_runner(self) -> None:
        """Kill the runner and its descendants, if it was started."""

    async def run_shell(
        self, command: Sequence[str], *, cpus: list[int], limits: Limits, shared_paths: Sequence[Path]
    ) -> int:
        """Run `command` in place of the runner, on tvmci's terminal, and return its exit code."""


def create_runner_command(python: str, package_directory: Path, role: SandboxRole) -> list[str]:
    """Return the runner's command line. `package_directory` is `tvmci_worker`, as the sandbox sees it."""
    main_path = str(package_directory / "runner/__main__.py")
    return [python, "-c", f"import runpy; runpy.run_path({main_path!r})", role.value]


async def wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    """Wait for `process`, and return its return code. Cancellation kills it."""
    try:
        return await asyncio.to_thread(process.wait)
    finally:
        process.kill()  # does nothing once it has ended
        process.wait()
