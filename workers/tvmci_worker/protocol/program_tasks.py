"""The tasks that run one artifact: `execute`, `measure` and `profile`.

Each reads the blobs `artifact` and `inputs`, and `kernels` if the build wrote it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.build_tasks import DevicePlacement
from tvmci_worker.protocol.checking import CheckReport, Tolerances
from tvmci_worker.protocol.string_enum import StringEnum
from tvmci_worker.protocol.task import TaskKind, TaskRequest
from tvmci_worker.protocol.timing import LatencySamples
from tvmci_worker.protocol.workload import PipelineDescription, WorkloadDescription


class EngineKind(StringEnum):
    """What runs a program. `tvmci_worker.runner.engines` has an implementation for each."""

    TVM_VM = "tvm_vm"


@dataclass(frozen=True)
class ProgramDescription:
    """How to load an artifact and which function to call.

    Attributes:
        pipeline: Its `imports` are imported before the artifact is loaded, so the task needs its blobs.
        function: The entry function; or, if the workload has `calls`, the call that this job stands for.
        threads: The size of the runtime's thread pool on a board. On a worker, the lease determines it.
        registers_functions: Whether the workload's file must run first. Then, or if the workload has
            `calls`, the task needs the workload's blobs.
        module_functions: With `calls`: `BuildResponse.functions`.
        weight_names: With `calls`: `PrepareResponse.weight_names`.
        expected_call_counts: With `calls`: the `count` of each of `PrepareResponse.expected_calls`.
    """

    workload: WorkloadDescription
    pipeline: PipelineDescription
    placement: DevicePlacement
    function: str = "main"
    threads: int = 1
    registers_functions: bool = False
    module_functions: list[str] = field(default_factory=list)
    weight_names: list[str | int] | None = None
    expected_call_counts: dict[str, int] = field(default_factory=dict)
    engine: EngineKind = EngineKind.TVM_VM

    @property
    def is_stateful(self) -> bool:
        """Whether `function` is one of a sequence of calls, and depends on the state that they leave."""
        return bool(self.workload.calls)


@dataclass(frozen=True)
class ExecuteResponse:
    """`check_report` is None without the blob `expected`. `latency` is None unless the task also measured."""

    check_report: CheckReport | None = None
    latency: LatencySamples | None = None


@dataclass(frozen=True)
class ExecuteRequest(TaskRequest[ExecuteResponse]):
    """Run a program on each data set, and compare its outputs with the blob `expected` if there is one.

    A mismatch is a failure that has a `check_report`.

    Attributes:
        job_timeout_s: The job's timeout, which bounds the time spent measuring.
        output_names: From `PrepareResponse`, as are `random_operator` and `has_generated_inputs`.
        save_outputs: Without the blob `expected`, write the outputs as that blob, to check another side.
        also_measure: Measure the latency too if the run was short, so that a job needs one board session.
    """

    kind = TaskKind.EXECUTE
    response_type = ExecuteResponse

    program: ProgramDescription
    job_timeout_s: float
    tolerances: Tolerances = field(default_factory=Tolerances)
    output_names: list[str] | None = None
    random_operator: str | None = None
    has_generated_inputs: bool = False
    save_outputs: bool = False
    also_measure: bool = False


@dataclass(frozen=True)
class MeasureRequest(TaskRequest[LatencySamples]):
    """Measure a program's latency on its first data set. The task needs an exclusive lease.

    Attributes:
        job_timeout_s: The job's timeout, which bounds the time spent measuring.
        run_s: The duration of the `execute` task's run phase, which is an upper bound for one call.
    """

    kind = TaskKind.MEASURE
    response_type = LatencySamples

    program: ProgramDescription
    job_timeout_s: float
    run_s: float


@dataclass(frozen=True)
class KernelProfile:
    """A kernel, how often one call of the program calls it, and the duration of one such call."""

    name: str
    call_count: int
    call_s: float


@dataclass(frozen=True)
class ProfileResponse:
    """The program's kernels, in the order of their first call."""

    kernels: list[KernelProfile]


@dataclass(frozen=True)
class ProfileRequest(TaskRequest[ProfileResponse]):
    """Time each kernel of a program. After a failure, `TaskProgress.kernel` names the running kernel."""

    kind = TaskKind.PROFILE
    response_type = ProfileResponse

    program: ProgramDescription
    data_set_index: int = 0
