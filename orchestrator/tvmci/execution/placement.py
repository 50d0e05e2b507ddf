"""Decides whether a worker satisfies a resource request, and explains a mismatch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto

from tvmci.common.text import join_names
from tvmci.common.units import format_bytes
from tvmci_worker.protocol.resources import ANY_GPU, Inventory, ResourceRequest

_MAX_LISTED_WORKERS = 3


class PlacementMismatchKind(IntEnum):
    """The part of a request that a worker does not satisfy. Where workers differ, the lowest is reported."""

    ARCHITECTURE = auto()
    CPU_FEATURES = auto()
    CPU_MODEL = auto()
    DEVICE = auto()  # a device type, or a GPU architecture
    GPU = auto()  # any GPU at all, which is what a test asks for
    CORE_COUNT = auto()
    MEMORY = auto()
    LABELS = auto()
    WORKER_NAME = auto()


_TARGET_HARDWARE_KINDS = (
    PlacementMismatchKind.ARCHITECTURE,
    PlacementMismatchKind.CPU_FEATURES,
    PlacementMismatchKind.CPU_MODEL,
    PlacementMismatchKind.DEVICE,
)


@dataclass(frozen=True)
class PlacementMismatch:
    """Why a request cannot be placed. Code reads `kind`, and users read `message`."""

    kind: PlacementMismatchKind
    message: str

    @property
    def is_missing_hardware(self) -> bool:
        """Whether the CPU or device that the job's target names is missing."""
        return self.kind in _TARGET_HARDWARE_KINDS


def check_worker(resources: ResourceRequest, worker: Inventory) -> PlacementMismatch | None:
    """Return the first part of `resources` that `worker` does not satisfy, or None if it matches."""
    if resources.worker not in (None, worker.name):
        return PlacementMismatch(PlacementMismatchKind.WORKER_NAME, f"the task is for {resources.worker}")
    return (
        _check_cpu(resources, worker)
        or _check_devices(resources, worker)
        or _check_capacity(resources, worker)
        or _check_labels(resources, worker)
    )


def check_workers(resources: ResourceRequest, workers: Iterable[Inventory]) -> PlacementMismatch | None:
    """Return why none of `workers` satisfies `resources`. Return None if one does, or if there are none."""
    mismatches: dict[str, PlacementMismatch] = {}
    for worker in workers:
        mismatch = check_worker(resources, worker)
        if mismatch is None:
            return None
        mismatches[worker.name] = mismatch
    if not mismatches:
        return None
    kind = min(mismatch.kind for mismatch in mismatches.values())
    messages = {name: mismatch.message for name, mismatch in mismatches.items()}
    return PlacementMismatch(kind, format_worker_reasons(messages))


def format_worker_reasons(reasons: Mapping[str, object]) -> str:
    """Format `reasons`, which are by worker name, listing each distinct reason once with its workers."""
    names_by_reason = defaultdict(list)
    for name in sorted(reasons):
        names_by_reason[str(reasons[name])].append(name)
    is_multiline = any("\n" in reason for reason in names_by_reason)
    separator = "\n" if is_multiline else "; "
    return separator.join(
        f"on {join_names(names, _MAX_LISTED_WORKERS)}, {reason}" for reason, names in names_by_reason.items()
    )


def _check_cpu(resources: ResourceRequest, worker: Inventory) -> PlacementMismatch | None:
    if resources.arch and resources.arch != worker.arch:
        message = f"the target is {resources.arch}, and the machine is {worker.arch} Linux"
        return PlacementMismatch(PlacementMismatchKind.ARCHITECTURE, message)
    missing_features = [feature for feature in resources.cpu_features if feature not in worker.cpu_features]
    if missing_features:
        return PlacementMismatch(
            PlacementMismatchKind.CPU_FEATURES, f"the CPU lacks {', '.join(missing_features)}"
        )
    if resources.cpu_model not in (None, worker.cpu_model):
        message = f"the target has features that only the CPU {resources.cpu_model} is known to have"
        return PlacementMismatch(PlacementMismatchKind.CPU_MODEL, message)
    return None


def _check_devices(resources: ResourceRequest, worker: Inventory) -> PlacementMismatch | None:
    for device_type, arch in resources.devices.items():
        if device_type == "cuda":
            mismatch = _check_gpus(arch, worker)
        else:
            mismatch = _check_declared_devices(device_type, arch, worker)
        if mismatch:
            return mismatch
    return None


def _check_gpus(arch: str, worker: Inventory) -> PlacementMismatch | None:
    if any(gpu.supports_arch(arch) for gpu in worker.gpus):
        return None
    if arch == ANY_GPU:
        return PlacementMismatch(PlacementMismatchKind.GPU, "there is no GPU")
    available = ", ".join(sorted({gpu.arch for gpu in worker.gpus})) or "none"
    message = f"the target needs a cuda GPU that runs {arch}, and the machine has {available}"
    return PlacementMismatch(PlacementMismatchKind.DEVICE, message)


def _check_declared_devices(device_type: str, arch: str, worker: Inventory) -> PlacementMismatch | None:
    if any(device.kind == device_type and device.supports_arch(arch) for device in worker.devices):
        return None
    qualifier = f" for {arch}" if arch else ""
    return PlacementMismatch(
        PlacementMismatchKind.DEVICE, f"there is no {device_type} device{qualifier} in worker.toml"
    )


def _check_capacity(resources: ResourceRequest, worker: Inventory) -> PlacementMismatch | None:
    core_count = len(worker.cores)
    if resources.threads > core_count:
        message = f"{resources.threads} threads need as many cores, and the machine offers {core_count}"
        return PlacementMismatch(PlacementMismatchKind.CORE_COUNT, message)
    if resources.memory_bytes > worker.memory_bytes:
        required = format_bytes(resources.memory_bytes)
        available = format_bytes(worker.memory_bytes)
        message = f"the job needs {required} of memory, and the machine has {available}"
        return PlacementMismatch(PlacementMismatchKind.MEMORY, message)
    return None


def _check_labels(resources: ResourceRequest, worker: Inventory) -> PlacementMismatch | None:
    missing_labels = [label for label in resources.labels if label not in worker.labels]
    if missing_labels:
        message = f"the machine lacks the label {', '.join(missing_labels)}"
        return PlacementMismatch(PlacementMismatchKind.LABELS, message)
    return None
