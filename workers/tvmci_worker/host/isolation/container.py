"""Runs a sandbox in a container with no network, a read-only root, and only its own directory to write in."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from tvmci_worker.host.containers import (
    BindMount,
    Container,
    create_bind_mount,
    create_container,
    kill_container,
    translate_docker_errors,
)
from tvmci_worker.host.isolation.base import LOG_NAME, SANDBOX_ENV, create_runner_command, wait_for_exit
from tvmci_worker.host.isolation.linker_bundle import ensure_linker_bundle
from tvmci_worker.host.runner_digest import WORKER_PACKAGE_DIRECTORY
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.messages import INPUT_DIRECTORY_NAME, SOCKET_NAME, WORK_DIRECTORY_NAME, SandboxRole
from tvmci_worker.protocol.resources import TOOL_LIMITS, Gpu, Limits
from tvmci_worker.protocol.toolchain import Toolchain

# Paths inside the container.
_SANDBOX_PATH = "/tvmci"
_WORK_PATH = f"{_SANDBOX_PATH}/{WORK_DIRECTORY_NAME}"
_WORKER_PACKAGE_PATH = "/opt/tvmci-host/tvmci_worker"
_LINKER_PATH = "/opt/tvmci-host/linker"

# For the warm toolchain, and so that the runner's own memory check fires before the kernel's.
_MEMORY_HEADROOM_BYTES = 768 << 20
_MAX_PROCESS_COUNT = 1_024


class _CgroupLimits(TypedDict):
    """Keyword arguments of the Docker SDK's `create` and `update`."""

    cpuset_cpus: str
    mem_limit: int
    memswap_limit: int


class ContainerIsolation:
    """Implements `Isolation`, in the image of `toolchain`. The container gets `gpu` and no other."""

    def __init__(self, toolchain: Toolchain, directory: Path, gpu: Gpu | None) -> None:
        self._toolchain = toolchain
        self._directory = directory
        self._gpu = gpu
        self._container: Container = None
        self._cgroup_limits: _CgroupLimits | None = None

    async def start_runner(self, cpus: list[int], role: SandboxRole) -> None:
        starting = asyncio.ensure_future(asyncio.to_thread(self._start_container, cpus, role))
        try:
            await asyncio.shield(starting)
        finally:  # even after a cancellation, `kill_runner` must find the container
            await asyncio.wait([starting])

    async def is_running(self) -> bool:
        with contextlib.suppress(Exception):  # a container that has stopped no longer exists
            await asyncio.to_thread(self._container.reload)
            return bool(self._container.status == "running")
        return False

    async def apply_limits(self, cpus: list[int], limits: Limits) -> None:
        cgroup_limits = _create_cgroup_limits(cpus, limits)
        if cgroup_limits != self._cgroup_limits:
            with translate_docker_errors("limit a container"):
                await asyncio.to_thread(lambda: self._container.update(**cgroup_limits))
            self._cgroup_limits = cgroup_limits

    async def kill_runner(self) -> None:
        if self._container:
            await asyncio.to_thread(kill_container, self._container)

    async def run_shell(
        self, command: Sequence[str], *, cpus: list[int], limits: Limits, shared_paths: Sequence[Path]
    ) -> int:
        """Raises `UsageError` without the `docker` command, which connects the terminal."""
        if not shutil.which("docker"):
            raise UsageError("a shell in a container needs the docker command")
        container = self._create_container(
            ["sh", "-c", 'PATH=$PATH:$TVMCI_SPARE_TOOLS; exec "$@"', "tvmci", *command],
            extra_env={},
            extra_mounts=[create_bind_mount(path, path, writable=True) for path in shared_paths],
            working_dir=_WORK_PATH,
            stdin_open=True,
            tty=os.isatty(0) and os.isatty(1),
            **_create_cgroup_limits(cpus, limits),
        )
        try:
            client = subprocess.Popen(["docker", "start", "--attach", "--interactive", container.id])
            return await wait_for_exit(client)
        finally:
            kill_container(container)

    def _start_container(self, cpus: list[int], role: SandboxRole) -> None:
        runner_command = create_runner_command(self._toolchain.python, Path(_WORKER_PACKAGE_PATH), role)
        self._cgroup_limits = _create_cgroup_limits(cpus, TOOL_LIMITS)
        self._container = self._create_container(
            ["sh", "-c", f'exec "$@" >>{LOG_NAME} 2>&1', "tvmci", *runner_command],
            # As process 1, the runner cannot be killed by its jobs, and the container ends with it.
            extra_env={"TVMCI_IS_INIT": "1"},
            extra_mounts=[
                create_bind_mount(self._directory / name, f"{_SANDBOX_PATH}/{name}", writable=True)
                for name in (SOCKET_NAME, LOG_NAME)
            ],
            working_dir=_SANDBOX_PATH,
            **self._cgroup_limits,
        )
        with translate_docker_errors("start a container"):
            self._container.start()

    def _create_container(
        self,
        command: list[str],
        *,
        extra_env: dict[str, str],
        extra_mounts: list[BindMount],
        **docker_options: Any,
    ) -> Container:
        env = {
            **SANDBOX_ENV,
            "TMPDIR": _WORK_PATH,
            "TVMCI_SPARE_TOOLS": _LINKER_PATH,
            # NVIDIA's images ask for every GPU, and get them where its runtime is Docker's default.
            "NVIDIA_VISIBLE_DEVICES": self._gpu.uuid if self._gpu else "void",
            **extra_env,
            **self._toolchain.env,
        }
        if self._toolchain.devices:
            nodes = [node for device in self._toolchain.devices for node in device.nodes]
            docker_options["devices"] = [f"{node}:{node}:rw" for node in nodes]
        if self._gpu:
            docker_options["device_requests"] = [{"DeviceIDs": [self._gpu.uuid], "Capabilities": [["gpu"]]}]
        return create_container(
            str(self._toolchain.image),
            command,
            env=env,
            mounts=[*extra_mounts, *self._create_mounts()],
            state_directory=self._directory,
            user_home=_WORK_PATH,
            network_mode="none",
            read_only=True,
            pids_limit=_MAX_PROCESS_COUNT,
            **docker_options,
        )

    def _create_mounts(self) -> list[BindMount]:
        linker_directory = ensure_linker_bundle(self._directory.parent, mount_path=_LINKER_PATH)
        mounts = [
            create_bind_mount(
                self._directory / INPUT_DIRECTORY_NAME, f"{_SANDBOX_PATH}/{INPUT_DIRECTORY_NAME}"
            ),
            create_bind_mount(WORKER_PACKAGE_DIRECTORY, _WORKER_PACKAGE_PATH),
            create_bind_mount(linker_directory, _LINKER_PATH),
        ]
        # One directory backs every writable path, so emptying it leaves nothing for the next task.
        for path in _WORK_PATH, "/tmp", "/dev/shm":
            mounts.append(create_bind_mount(self._directory / WORK_DIRECTORY_NAME, path, writable=True))
        for device in self._toolchain.devices:
            mounts += [create_bind_mount(path, path) for path in device.mounts]
        return mounts


def _create_cgroup_limits(cpus: list[int], limits: Limits) -> _CgroupLimits:
    memory_bytes = limits.memory_bytes + _MEMORY_HEADROOM_BYTES
    return _CgroupLimits(
        cpuset_cpus=",".join(map(str, cpus)), mem_limit=memory_bytes, memswap_limit=memory_bytes
    )
