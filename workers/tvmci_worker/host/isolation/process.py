"""Runs a sandbox as a child process, with a clean environment and its own session."""

import asyncio
import contextlib
import os
import signal
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvmci_worker.host.isolation.base import LOG_NAME, SANDBOX_ENV, create_runner_command, wait_for_exit
from tvmci_worker.host.runner_digest import WORKER_PACKAGE_DIRECTORY
from tvmci_worker.protocol.messages import WORK_DIRECTORY_NAME, SandboxRole
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.toolchain import Toolchain

_OWN_ENVIRONMENT_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")  # what tvmci's own packages may depend on
_SIGNAL_EXIT_CODE_BASE = 128


class ProcessIsolation:
    """Implements `Isolation`. Without a `toolchain`, the runner uses tvmci's own interpreter."""

    def __init__(self, toolchain: Toolchain | None, directory: Path) -> None:
        self._python = toolchain.python if toolchain else sys.executable
        self._directory = directory
        self._work_directory = directory / WORK_DIRECTORY_NAME
        self._process: subprocess.Popen[bytes] | None = None
        self._env = {
            **SANDBOX_ENV,
            "HOME": str(self._work_directory),
            "TMPDIR": str(self._work_directory),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        if toolchain:
            self._env.update(toolchain.env)
        else:
            self._env.update(
                {name: os.environ[name] for name in _OWN_ENVIRONMENT_VARIABLES if name in os.environ}
            )

    async def start_runner(self, cpus: list[int], role: SandboxRole) -> None:
        # The runner asks for a signal at its parent's death, and to Linux its parent is the thread that
        # started it. So start it on the event loop's thread, which outlives it, and not in a thread pool.
        with open(self._directory / LOG_NAME, "ab") as log:
            self._process = subprocess.Popen(
                create_runner_command(self._python, WORKER_PACKAGE_DIRECTORY, role),
                cwd=self._directory,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the driver
            )
        os.sched_setaffinity(self._process.pid, cpus)

    async def is_running(self) -> bool:
        if not self._process:
            return False
        # WNOWAIT leaves a dead runner unreaped, so that its pid still names its process group.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    async def apply_limits(self, cpus: list[int], limits: Limits) -> None:
        """Do nothing: the runner pins and monitors its own forks."""

    async def kill_runner(self) -> None:
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            await asyncio.to_thread(self._process.wait)

    async def run_shell(
        self, command: Sequence[str], *, cpus: list[int], limits: Limits, shared_paths: Sequence[Path]
    ) -> int:
        """`limits` are not enforced, and every path is shared."""
        env = {
            **self._env,
            "PATH": f"{os.path.dirname(self._python)}:{self._env.get('PATH', os.defpath)}",
            "TERM": os.environ.get("TERM", "dumb"),
        }
        with _pin_current_thread(cpus):  # the child inherits the affinity
            process = subprocess.Popen(
                ["sh", "-c", 'exec "$@"', "tvmci", *command], cwd=self._work_directory, env=env
            )
        return_code = await wait_for_exit(process)
        return return_code if return_code >= 0 else _SIGNAL_EXIT_CODE_BASE - return_code


@contextlib.contextmanager
def _pin_current_thread(cpus: list[int]) -> Iterator[None]:
    previous_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cpus)
