"""The tasks that compile a workload: `build`, `link` and `trace`."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.failure import PassReport
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskRequest
from tvmci_worker.protocol.workload import PipelineDescription, ResolvedTargetMap, WorkloadDescription


@dataclass(frozen=True)
class DeviceId:
    """A device as TVM addresses it, such as `cuda:0`."""

    device_type: str
    index: int = 0

    def __str__(self) -> str:
        return f"{self.device_type}:{self.index}"


@dataclass(frozen=True)
class DevicePlacement:
    """The devices that an artifact runs on.

    Attributes:
        argument_device_indexes: For each argument of the entry function, its index in `devices`. If it is
            empty, every argument is on the first device.
    """

    devices: list[DeviceId] = field(default_factory=lambda: [DeviceId("cpu")])
    argument_device_indexes: list[int] = field(default_factory=list)

    @property
    def is_cpu_only(self) -> bool:
        return all(device.device_type == "cpu" for device in self.devices)


@dataclass(frozen=True)
class BuildResponse:
    """What a build reports about its artifact.

    Attributes:
        functions: Only for a workload with `calls`: the module's Relax functions.
        registers_functions: Only for a workload with `calls`; for others see `PrepareResponse`.
    """

    artifact_bytes: int
    placement: DevicePlacement = field(default_factory=DevicePlacement)
    pass_report: PassReport = field(default_factory=PassReport)
    functions: list[str] = field(default_factory=list)
    registers_functions: bool = False


@dataclass(frozen=True)
class BuildRequest(TaskRequest[BuildResponse]):
    """Import and compile a workload. Write the blobs `artifact` and, for CUDA code that will run, `kernels`.

    Attributes:
        build_only: The artifact will not run, so it is not linked.
        links_later: A `link` task follows, so the artifact is a tar of object files.
    """

    kind = TaskKind.BUILD
    response_type = BuildResponse

    workload: WorkloadDescription
    target_map: ResolvedTargetMap
    pipeline: PipelineDescription
    build_only: bool = False
    links_later: bool = False


@dataclass(frozen=True)
class LinkResponse:
    """The size of the linked library."""

    artifact_bytes: int


@dataclass(frozen=True)
class LinkRequest(TaskRequest[LinkResponse]):
    """Link the blob `objects` into the blob `artifact` with a board's `linker` command.

    Never cache it: no cache key covers the linker.
    """

    kind = TaskKind.LINK
    response_type = LinkResponse

    linker: list[str]


@dataclass(frozen=True)
class TraceStep:
    """One step of a traced build.

    Attributes:
        name: The name of a pass, `IMPORTER_STAGE` or `CODE_GENERATION_STAGE`.
        duration_s: Its CPU time; 0 for a pass that only runs other passes.
        functions: By name, the TVMScript of each function that it changed.
    """

    name: str
    duration_s: float
    functions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TraceRequest(TaskRequest[EmptyResponse]):
    """Repeat `build` while reporting each stage as progress, and write the blob `steps`.

    Attributes:
        record_ir: Whether to fill `TraceStep.functions`, which is slow.
    """

    kind = TaskKind.TRACE
    response_type = EmptyResponse

    build: BuildRequest
    record_ir: bool
