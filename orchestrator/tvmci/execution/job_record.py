"""The values that a workload job's stages return, and the record that collects them."""

from dataclasses import dataclass, field

from tvmci.execution.job_tasks import TaskFactory
from tvmci.model.comparison import Comparison
from tvmci.model.job import WorkloadJob
from tvmci.model.result import FailureReason, Latency
from tvmci_worker.protocol.build_tasks import BuildResponse, LinkResponse
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.protocol.program_tasks import ExecuteRequest, ExecuteResponse, ProgramDescription
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.task import Task, TaskOutcome


@dataclass(frozen=True, slots=True)
class Rejection:
    """Why a job cannot start: its files are unreadable, or no worker matches."""

    failure: TaskFailure
    reason: FailureReason | None = None


@dataclass(frozen=True, slots=True)
class PrepareOutput:
    """`value_blobs` has the blob `inputs` and, if the workload's own files define it, `expected`."""

    outcome: TaskOutcome[PrepareResponse]
    value_blobs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class BuildOutput:
    """The build's task is kept so that a comparison or a diagnosis can repeat it."""

    task: Task[BuildResponse]
    outcome: TaskOutcome[BuildResponse]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReferenceOutput:
    """The values that a job runs on and is checked against.

    Attributes:
        value_blobs: The blob `inputs` and, if there is a reference, `expected`.
        name: The source of `expected`, as the result reports it.
        missing_reason: Why there is no `expected`.
        rejection_message: onnxruntime's error, if it rejected the inputs or crashed on them.
    """

    value_blobs: dict[str, str]
    name: str | None = None
    missing_reason: str = ""
    rejection_message: str = ""


@dataclass(frozen=True, slots=True)
class CheckOutput:
    """`outputs_digest` is a base side's outputs, if they are repeatable and the job has no reference."""

    task: Task[ExecuteResponse]
    outcome: TaskOutcome[ExecuteResponse]
    outputs_digest: str | None = None

    @property
    def program(self) -> ProgramDescription:
        return self.task.get_request(ExecuteRequest).program

    @property
    def run_s(self) -> float:
        """The duration of the run phase, which is an upper bound for one call. 0 if it was not reached."""
        return self.outcome.phases_s.get(Phase.RUN, 0.0)


@dataclass(frozen=True, slots=True)
class MeasureOutput:
    """A measurement of the job, alone or paired. `latency` is None if it failed or measured the build."""

    outcome: TaskOutcome[object]
    latency: Latency | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRecord:
    """What each stage of one attempt at a job returned. A stage that did not run is None."""

    tasks: TaskFactory
    rejection: Rejection | None = None
    prepare: PrepareOutput | None = None
    build: BuildOutput | None = None
    link: TaskOutcome[LinkResponse] | None = None
    reference: ReferenceOutput | None = None
    check: CheckOutput | None = None
    measurements: tuple[MeasureOutput, ...] = ()  # in the order in which they ran
    comparison: Comparison | None = None  # on the head side only

    @property
    def job(self) -> WorkloadJob:
        return self.tasks.job

    @property
    def prepared(self) -> PrepareResponse | None:
        """The response of `prepare`, if it succeeded."""
        return self.prepare.outcome.response if self.prepare else None

    @property
    def artifact_blobs(self) -> dict[str, str]:
        """The blobs that make up the compiled program. Empty unless the build, and any link, succeeded."""
        if self.link:
            return self.link.blobs
        return self.build.outcome.blobs if self.build else {}

    @property
    def successful_check(self) -> CheckOutput | None:
        """`check`, if the artifact ran without a failure or a mismatch."""
        return self.check if self.check and not self.check.outcome.failure else None

    @property
    def latency(self) -> Latency | None:
        """The latest latency that was measured. On a board, `check` may have measured it."""
        for measurement in reversed(self.measurements):
            if measurement.latency:
                return measurement.latency
        response = self.check.outcome.response if self.check else None
        if response and response.latency:
            return Latency(response.latency.samples_s, response.latency.metadata.to_json())
        return None

    def list_outcomes(self) -> list[TaskOutcome[object]]:
        """Return the outcomes that count toward the job's result, in the order in which they ran.

        Other jobs share a successful `prepare` and every `reference`, so those do not count.
        """
        outcomes: list[TaskOutcome[object]] = []
        if self.prepare and self.prepare.outcome.failure:
            outcomes.append(self.prepare.outcome)
        if self.build:
            outcomes.append(self.build.outcome)
        if self.link:
            outcomes.append(self.link)
        if self.check:
            outcomes.append(self.check.outcome)
        outcomes.extend(measurement.outcome for measurement in self.measurements)
        return outcomes

    def get_worker(self) -> str | None:
        """Return the worker of the latest outcome that names one."""
        return next((outcome.worker for outcome in reversed(self.list_outcomes()) if outcome.worker), None)
