"""Describes a task that failed because of TVM or the user's input."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.checking import CheckReport
from tvmci_worker.protocol.status import Phase, Status

# The values of `TaskProgress.stage` and `TraceStep.name` that are not the name of a pass.
IMPORTER_STAGE = "importer"
PIPELINE_STAGE = "the pipeline"
CODE_GENERATION_STAGE = "code generation"


@dataclass(frozen=True)
class TaskProgress:
    """What a task is working on. The task reports it in advance, so it is known even after a crash.

    Attributes:
        data_set_index: `execute`: the data set being run or checked; after a check, the first that differs.
        stage: `trace`: the name of the running pass, or one of the `*_STAGE` constants.
        operator: `trace`: the ONNX operator that the importer is converting.
        kernel: `profile`: the function that the VM is calling.
        side_index: `measure_pairs` on a board: the side being loaded or timed.
    """

    data_set_index: int = 0
    stage: str | None = None
    operator: str | None = None
    kernel: str | None = None
    side_index: int | None = None


@dataclass(frozen=True)
class PassReport:
    """What the passes of a build did.

    Attributes:
        passes: The name of each Relax pass that started, in order.
        kernels: Kernel names under `tuned`, `untuned` and `offloaded`; a key is absent if no pass set it.
    """

    passes: list[str] = field(default_factory=list)
    kernels: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskFailure:
    """Why a task has no response.

    Attributes:
        phase: The last phase that the task entered.
        signal: The name of the signal that killed its process.
        progress: The last progress that the task reported.
        pass_report: `build`: the passes up to the one that raised an exception.
        check_report: `execute`: the mismatches.
        inputs_rejected: `reference`: onnxruntime loaded the model and raised an error about the inputs.
    """

    status: Status
    message: str = ""
    phase: Phase | None = None
    signal: str | None = None
    traceback: str = ""
    progress: TaskProgress = TaskProgress()
    pass_report: PassReport | None = None
    check_report: CheckReport | None = None
    inputs_rejected: bool = False

    @property
    def data_set_index(self) -> int:
        """The data set on which an `execute` task failed."""
        return self.progress.data_set_index
