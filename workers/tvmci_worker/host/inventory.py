"""Detects this machine's CPUs, memory and GPUs."""

import os
import platform
import socket
from pathlib import Path

import psutil
import pynvml

from tvmci_worker.host.worker_config import read_worker_config
from tvmci_worker.protocol.resources import Gpu, Inventory

_CPU_MODEL_NUMBER_KEYS = ("cpu family", "model", "CPU implementer", "CPU part")  # x86's, then Arm's


def detect_inventory(home: Path) -> Inventory:
    """Return what this machine offers, with the devices that worker.toml in `home` declares.

    Only the CPUs in the calling thread's affinity mask count. Raises `UsageError` if worker.toml is invalid.
    """
    cpu_info = parse_cpu_info(Path("/proc/cpuinfo").read_text())
    cpu_features = cpu_info.get("flags") or cpu_info.get("Features", "")
    labels = os.environ.get("TVMCI_LABELS", "").replace(",", " ").split()
    return Inventory(
        name=socket.gethostname(),
        arch=platform.machine(),
        cpu_model=format_cpu_model(cpu_info),
        cpu_features=sorted(cpu_features.split()),
        cores=_detect_cores(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=select_visible_gpus(_detect_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")),
        labels=sorted(set(labels)),
        devices=read_worker_config(home).devices,
    )


def parse_cpu_info(text: str) -> dict[str, str]:
    """Return the fields of the first CPU in `text`, the contents of /proc/cpuinfo."""
    fields = {}
    for line in text.split("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    return fields


def format_cpu_model(cpu_info: dict[str, str]) -> str:
    """Return the CPU's name with its model numbers, since clouds give several generations one name."""
    numbers = "/".join(cpu_info[key] for key in _CPU_MODEL_NUMBER_KEYS if key in cpu_info)
    return f"{cpu_info.get('model name', 'CPU')} ({numbers})"


def select_visible_gpus(gpus: list[Gpu], visible_devices: str | None) -> list[Gpu]:
    """Filter `gpus` by `visible_devices`, the value of CUDA_VISIBLE_DEVICES: indices or prefixes of UUIDs."""
    if visible_devices is None:
        return gpus
    selectors = tuple(selector.strip() for selector in visible_devices.split(",") if selector.strip())
    return [
        gpu for index, gpu in enumerate(gpus) if str(index) in selectors or gpu.uuid.startswith(selectors)
    ]


def _detect_cores() -> list[list[int]]:
    """Group the usable logical CPUs by physical core."""
    cpus_by_core: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings_path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = siblings_path.read_text() if siblings_path.exists() else cpu
        cpus_by_core.setdefault(core, []).append(cpu)
    return list(cpus_by_core.values())


def _detect_gpus() -> list[Gpu]:
    """Return every NVIDIA GPU, or none if the driver is missing."""
    try:
        pynvml.nvmlInit()
        gpus = [_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return gpus


def _read_gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        arch=f"sm_{major}{minor}",
    )
