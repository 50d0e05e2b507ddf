"""Checks everything on this machine that a run depends on, for `tvmci doctor`."""

import importlib.metadata
import os
import shutil
import sys
from dataclasses import dataclass

from tvmci.common.home import get_home
from tvmci.common.units import format_bytes
from tvmci.execution.local_executor import LocalExecutor
from tvmci.model.toolchain import ToolchainSpec
from tvmci.store.database import Database
from tvmci.workflows.event_loop import run_in_private_loop
from tvmci.workflows.toolchains import install_toolchain
from tvmci_worker.host.containers import get_docker_version
from tvmci_worker.host.inventory import detect_inventory
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.resources import TOOL_LIMITS, Device, Inventory, ResourceRequest
from tvmci_worker.protocol.task import Task
from tvmci_worker.protocol.toolchain import Toolchain, ToolchainInspection
from tvmci_worker.protocol.toolchain_tasks import ProbeRequest

_MIN_FREE_DISK_BYTES = 1 << 30
_REFERENCE_PACKAGES = ("onnx", "onnxruntime")
_HOME_REMEDY = "Set TVMCI_HOME to a directory that you can write to, with 1 GiB free."


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one check."""

    name: str
    ok: bool
    detail: str  # what was found, or what the missing thing is for
    remedy: str = ""  # what to do if the check fails
    required: bool = True  # whether a failure stops every run


def run_checks(db: str | None, spec: ToolchainSpec) -> list[DoctorCheck]:
    """Check the machine, the database at `db` and the toolchain of `spec`, which is installed if necessary.

    Checks that depend on one that has failed are left out. The database and Docker are checked on the calling
    thread, so that Ctrl-C interrupts a connection that hangs.
    """
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        remedy = (
            "Use Linux with CONFIG_PROC_CHILDREN, as all distributions have; WSL 2 or a container will do."
        )
        return [
            DoctorCheck(
                "system", ok=False, detail="tvmci cannot follow a job's processes here", remedy=remedy
            )
        ]
    try:
        home = get_home()
    except InfrastructureError as error:
        return [DoctorCheck("home", ok=False, detail=str(error), remedy=_HOME_REMEDY)]

    free_bytes = shutil.disk_usage(home).free
    checks = [
        DoctorCheck(
            "home",
            ok=free_bytes > _MIN_FREE_DISK_BYTES,
            detail=f"{home}, {format_bytes(free_bytes)} free",
            remedy=_HOME_REMEDY,
        ),
        _check_database(db),
        *map(_check_package, _REFERENCE_PACKAGES),
    ]
    inventory = detect_inventory(home)
    checks.append(_describe_machine(inventory))
    checks += run_in_private_loop(lambda _: _check_toolchain(spec, inventory))
    checks.append(_check_git())
    checks.append(_check_docker(is_required=spec.install.isolation == "docker"))
    return checks


def check_toolchain_contents(inspection: ToolchainInspection, inventory: Inventory) -> list[DoctorCheck]:
    """Check for the compilers, GPUs and packages that some targets and workloads need."""
    tools = inspection.tool_digests
    gpu_names = ", ".join(f"{gpu.name} ({gpu.arch})" for gpu in inventory.gpus)
    checks = [
        DoctorCheck("TVM", ok=True, detail=f"{inspection.version} on Python {inspection.python_version}"),
        DoctorCheck(
            "linker",
            ok=bool(tools["linker"]),
            detail="ld links every artifact that runs",
            remedy="Install binutils: apt install binutils",
        ),
        DoctorCheck(
            "C compiler",
            ok=bool(tools["c_compiler"]),
            detail="for the c target only",
            remedy="Install one: apt install g++",
            required=False,
        ),
        DoctorCheck(
            "CUDA compiler",
            ok=bool(tools["nvcc"]) or "cuda-bindings" in inspection.lock,
            detail="for cuda targets only",
            remedy="Install the CUDA toolkit, and put nvcc on PATH.",
            required=False,
        ),
        DoctorCheck(
            "GPU",
            ok=bool(inventory.gpus),
            detail=gpu_names or "to run cuda targets only",
            remedy="With a GPU, install NVIDIA's driver. Without, use --build-only.",
            required=False,
        ),
    ]
    if inventory.gpus:
        checks.append(
            DoctorCheck(
                "CUDA runtime",
                ok=inspection.has_cuda_runtime,
                detail="TVM loads it to use a GPU",
                remedy="Put the CUDA toolkit's libcudart on LD_LIBRARY_PATH.",
                required=False,
            )
        )
    checks.append(
        DoctorCheck(
            "PyTorch",
            ok="torch" in inspection.lock,
            detail=inspection.lock.get("torch", "for its models only"),
            remedy="Install torch in the toolchain.",
            required=False,
        )
    )
    return checks


def _check_database(db: str | None) -> DoctorCheck:
    try:
        with Database(db) as database:
            return DoctorCheck("database", ok=True, detail=str(database.name))
    except (UsageError, InfrastructureError, OSError) as error:
        detail = " ".join(str(error).split())
        return DoctorCheck(
            "database", ok=False, detail=detail, remedy="Correct --db or TVMCI_DB, or start its server."
        )


def _check_package(name: str) -> DoctorCheck:
    remedy = _format_pip_command(name)
    try:
        return DoctorCheck(name, ok=True, detail=importlib.metadata.version(name), remedy=remedy)
    except importlib.metadata.PackageNotFoundError:
        return DoctorCheck(name, ok=False, detail="not installed", remedy=remedy)


def _describe_machine(inventory: Inventory) -> DoctorCheck:
    detail = (
        f"{inventory.hardware_class}, {len(inventory.cores)} cores, {format_bytes(inventory.memory_bytes)}"
    )
    return DoctorCheck("machine", ok=True, detail=detail)


async def _check_toolchain(spec: ToolchainSpec, inventory: Inventory) -> list[DoctorCheck]:
    try:
        installed = await install_toolchain(spec)
    except (InfrastructureError, ImportError) as error:  # a host needs the reference's packages
        is_own_environment = spec.install.name == "current" and spec.install.isolation == "process"
        remedy = (
            _format_pip_command("apache-tvm")
            if is_own_environment
            else "Fix that, or choose another toolchain."
        )
        return [DoctorCheck("toolchain", ok=False, detail=str(error).splitlines()[-1], remedy=remedy)]
    checks = check_toolchain_contents(installed.inspection, inventory)
    for device in inventory.devices:
        checks.append(await _check_device(device, installed.toolchain))
    return checks


async def _check_device(device: Device, toolchain: Toolchain) -> DoctorCheck:
    """Have `toolchain` open a device that worker.toml declares."""
    resources = ResourceRequest(devices={device.kind: device.arch})
    task = Task(ProbeRequest(device_type=device.kind), toolchain, TOOL_LIMITS, resources=resources)
    async with LocalExecutor(max_slot_count=1) as executor:
        outcome = await executor.run_task(task)
    return DoctorCheck(
        device.kind,
        ok=outcome.failure is None,
        detail=outcome.failure.message if outcome.failure else device.name,
        remedy="Check its driver and worker.toml, and that this TVM is built for it.",
        required=False,
    )


def _check_git() -> DoctorCheck:
    return DoctorCheck(
        "git",
        ok=shutil.which("git") is not None,
        detail="for git: toolchains only",
        remedy="Install it: apt install git",
        required=False,
    )


def _check_docker(*, is_required: bool) -> DoctorCheck:
    try:
        version = get_docker_version()
    except InfrastructureError as error:
        return DoctorCheck(
            "Docker",
            ok=False,
            detail="for --isolation docker only",
            remedy=f"tvmci {error}.",
            required=is_required,
        )
    return DoctorCheck("Docker", ok=True, detail=f"version {version}", required=is_required)


def _format_pip_command(package: str) -> str:
    return f"{sys.executable} -m pip install {package}"
