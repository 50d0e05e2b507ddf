"""The hardware that a worker offers, and the hardware that a task requests."""

from __future__ import annotations

from dataclasses import dataclass, field

ANY_GPU = "any"  # as a CUDA architecture in `ResourceRequest.devices`, matches every GPU


@dataclass(frozen=True)
class Gpu:
    """A CUDA GPU. `arch` is its compute capability, such as `sm_90`."""

    uuid: str
    name: str
    arch: str

    def supports_arch(self, arch: str) -> bool:
        """Return whether machine code for `arch` runs on this GPU.

        It runs on later minor versions of its generation, except that `sm_90a` runs only on `sm_90`.
        """
        if arch == ANY_GPU:
            return True
        required = int(arch.removeprefix("sm_").rstrip("af"))
        actual = int(self.arch.removeprefix("sm_"))
        if actual == required:
            return True
        is_same_generation = actual // 10 == required // 10
        return is_same_generation and actual > required and not arch.endswith("a")


@dataclass(frozen=True)
class Device:
    """A device other than a CUDA GPU, as declared in a worker's worker.toml.

    Attributes:
        kind: TVM's name for the device type, such as `vulkan`.
        arch: Its architecture; empty if code for any architecture runs on it.
        nodes: The device files that a container needs.
        mounts: The other paths that a container needs.
        env: The environment variables of the tasks that use it.
    """

    kind: str
    name: str
    arch: str = ""
    nodes: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def supports_arch(self, arch: str) -> bool:
        """Return whether code for `arch` runs on this device. An empty architecture matches any."""
        return not arch or not self.arch or arch == self.arch


@dataclass(frozen=True)
class Board:
    """Any of the machines that an RPC tracker lists under `key`.

    Attributes:
        tracker: The tracker's HOST:PORT.
        linker: The command that links object files for the board.
        deploy: The command that installs a toolchain's runtime on the board and starts its RPC server.
    """

    tracker: str
    key: str
    linker: list[str] = field(default_factory=list)
    deploy: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Inventory:
    """What a worker offers.

    Attributes:
        cores: The logical CPUs of each physical core.
        docker: The Docker engine's version. Only a cluster's workers query it.
    """

    name: str
    arch: str
    cpu_model: str
    cpu_features: list[str]
    cores: list[list[int]]
    memory_bytes: int
    gpus: list[Gpu]
    labels: list[str] = field(default_factory=list)
    docker: str | None = None
    devices: list[Device] = field(default_factory=list)

    @property
    def hardware_class(self) -> str:
        """The text that is equal for workers whose timings are comparable."""
        gpu_names = sorted({gpu.name for gpu in self.gpus})
        return ", ".join([self.arch, self.cpu_model, *gpu_names])

    def get_hardware_class(self, resources: ResourceRequest) -> str:
        """Return `hardware_class`, extended by the declared devices that `resources` requests."""
        device_names = sorted({device.name for device in self.devices if device.kind in resources.devices})
        return ", ".join([self.hardware_class, *device_names])


@dataclass(frozen=True)
class ResourceRequest:
    """What a task requires of a worker.

    Attributes:
        threads: The number of CPUs to lease.
        exclusive: Whether to lease whole physical cores, for timing.
        devices: The architecture of each required device type other than the CPU.
        memory_bytes: The minimum memory of the worker.
        worker: The name of the only worker that may run the task.
        avoid_gpu_workers: Use a worker that has a GPU or a declared device only if no other matches.
        avoided_workers: Use these workers only if no other matches.
        max_cpus: If not 0, lease the free CPUs up to this number. Each counts as one task.
        is_lightweight: The task neither waits for a task with `max_cpus` nor delays one.
    """

    threads: int = 1
    exclusive: bool = False
    arch: str | None = None
    cpu_features: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)
    cpu_model: str | None = None
    memory_bytes: int = 0
    labels: list[str] = field(default_factory=list)
    worker: str | None = None
    avoid_gpu_workers: bool = False
    avoided_workers: list[str] = field(default_factory=list)
    max_cpus: int = 0
    is_lightweight: bool = False


@dataclass(frozen=True)
class Limits:
    """The wall-clock time and resident memory after which a task is killed."""

    timeout_s: float
    memory_bytes: int


TOOL_LIMITS = Limits(timeout_s=300, memory_bytes=4 << 30)  # for tasks that belong to no job
