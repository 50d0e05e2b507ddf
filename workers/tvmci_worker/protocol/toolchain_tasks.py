"""The tasks that query a toolchain before any job runs: `inspect`, `resolve` and `probe`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskRequest
from tvmci_worker.protocol.toolchain import ToolchainInspection
from tvmci_worker.protocol.workload import PipelineDescription, ResolvedTargetMap


@dataclass(frozen=True)
class InspectResponse:
    """`location` is the directory of the `tvm` package. It is no part of the toolchain's identity."""

    inspection: ToolchainInspection
    location: str


@dataclass(frozen=True)
class InspectRequest(TaskRequest[InspectResponse]):
    """Verify that the toolchain compiles and runs a trivial program, and report what it contains."""

    kind = TaskKind.INSPECT
    response_type = InspectResponse


@dataclass(frozen=True)
class TargetRequirements:
    """What a machine needs in order to run a target's code. The fields are those of `ResourceRequest`.

    Attributes:
        requires_same_cpu_model: The code uses a CPU feature that Linux does not list, so only the CPU model
            of the worker that resolved the target is known to have it.
    """

    arch: str | None = None
    cpu_features: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)
    requires_same_cpu_model: bool = False


@dataclass(frozen=True)
class TargetResolution:
    """A target's map and requirements; or `error`, if the toolchain rejects the target."""

    target_map: ResolvedTargetMap | None = None
    requirements: TargetRequirements = field(default_factory=TargetRequirements)
    error: str | None = None


@dataclass(frozen=True)
class PassContextOptions:
    """The arguments of `tvm.transform.PassContext`. `config` has each option under its full dotted name."""

    opt_level: int
    config: JsonObject


@dataclass(frozen=True)
class PipelineResolution:
    """A pipeline's options; or `error`, if the toolchain rejects the pipeline."""

    options: PassContextOptions | None = None
    error: str | None = None


@dataclass(frozen=True)
class ResolveResponse:
    """One resolution for each target and each pipeline of the request, in order."""

    targets: list[TargetResolution]
    pipelines: list[PipelineResolution]


@dataclass(frozen=True)
class ResolveRequest(TaskRequest[ResolveResponse]):
    """Check targets and pipelines against the toolchain. `targets` are trees from `target_parser`."""

    kind = TaskKind.RESOLVE
    response_type = ResolveResponse

    targets: list[Any]
    pipelines: list[PipelineDescription]


@dataclass(frozen=True)
class ProbeRequest(TaskRequest[EmptyResponse]):
    """Fail unless the toolchain can open a device of `device_type`."""

    kind = TaskKind.PROBE
    response_type = EmptyResponse

    device_type: str
