"""Paired measurement: the `measure_pairs` task, and the two such tasks that make up a `PairTask`.

A *pair* is a new process for each side of a comparison. In a *round*, both processes take one sample.

On a worker, the two tasks run at the same time on one lease, in a sandbox each, and synchronize through named
pipes. A board's RPC server accepts one client, so there the host merges them into one task that times both.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from tvmci_worker.protocol.build_tasks import BuildRequest
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.protocol.string_enum import StringEnum
from tvmci_worker.protocol.task import Task, TaskKind, TaskOutcome, TaskRequest
from tvmci_worker.protocol.timing import TimingMetadata

BASE_INDEX = 0
HEAD_INDEX = 1

# By side index, the blob name of the named pipe that the side writes to. The host gives both to both tasks.
BARRIER_PIPE_NAMES = ("barrier0", "barrier1")


class PairSubject(StringEnum):
    """What a paired measurement times."""

    RUN = "run"  # a call of the program: Metric.LATENCY
    BUILD = "build"  # Metric.COMPILE_TIME and Metric.PEAK_MEMORY
    KERNELS = "kernels"  # each kernel of the program by itself


@dataclass(frozen=True)
class PairOptions:
    """The settings of a paired measurement. Both sides must have the same.

    Attributes:
        max_pair_count: At least one pair is measured, and at most this many. A board measures exactly one.
        budget_s: No further pair starts after this time.
        seed: Determines the order of the sides in each round, and the padding of their memory.
        max_ratio_spread: A pair ends once the interquartile range of its rounds' log ratios, divided by the
            square root of their number, is below this.
        round_limit_divisor: Divides the limits on the number and total duration of a pair's rounds.
    """

    subject: PairSubject
    max_pair_count: int
    budget_s: float
    seed: int
    max_ratio_spread: float
    round_limit_divisor: int = 1


@dataclass(frozen=True)
class KernelSamples:
    """A kernel, how often one call of the program calls it, and the duration of one call in each round."""

    name: str
    call_count: int
    samples_s: list[float]


@dataclass(frozen=True)
class ProcessSamples:
    """What one side's process of one pair measured.

    Attributes:
        metrics: The value of each metric in each round. A build has one round.
        kernels: For `PairSubject.KERNELS`, by a key that equal kernels of the two sides share.
    """

    metrics: dict[Metric, list[float]] = field(default_factory=dict)
    kernels: dict[str, KernelSamples] = field(default_factory=dict)


@dataclass(frozen=True)
class MeasurePairsResponse:
    """One side's samples for each pair. If the other side failed, there may be no pair and no metadata.

    Attributes:
        base: In the response to a merged request, the base's response; the other fields are the head's.
    """

    pairs: list[ProcessSamples] = field(default_factory=list)
    metadata: TimingMetadata | None = None
    base: MeasurePairsResponse | None = None


@dataclass(frozen=True)
class MeasurePairsRequest(TaskRequest[MeasurePairsResponse]):
    """Measure one side of a comparison, alternating with the other side.

    Attributes:
        side_index: `BASE_INDEX` or `HEAD_INDEX`.
        job_timeout_s: The timeout for each call or build of this side's process.
        program: What to run, unless the subject is `PairSubject.BUILD`.
        build: What to build, if it is.
        run_s: The duration of the `execute` task's run phase. It sizes a board session.
        base_program: Set by `PairTask.merge`: the task also times this program, as the base side.
    """

    kind = TaskKind.MEASURE_PAIRS
    response_type = MeasurePairsResponse

    options: PairOptions
    side_index: int
    job_timeout_s: float
    program: ProgramDescription | None = None
    build: BuildRequest | None = None
    run_s: float = 0.0
    base_program: ProgramDescription | None = None


def get_side_blob_prefix(side_index: int) -> str:
    """Return the prefix of one side's blob names in a merged task."""
    return f"{side_index}/"


@dataclass(frozen=True)
class PairTask:
    """The two `measure_pairs` tasks of a comparison. They have equal `resources`, and share one lease."""

    base: Task[MeasurePairsResponse]
    head: Task[MeasurePairsResponse]

    @property
    def sides(self) -> tuple[Task[MeasurePairsResponse], Task[MeasurePairsResponse]]:
        """The tasks by side index."""
        return self.base, self.head

    def merge(self) -> Task[MeasurePairsResponse]:
        """Return one task, in the head's toolchain, that times both sides. See `PairOutcome.from_merged`."""
        base_program = self.base.get_request(MeasurePairsRequest).program
        request = replace(self.head.get_request(MeasurePairsRequest), base_program=base_program)
        blobs = {
            get_side_blob_prefix(side_index) + name: digest
            for side_index, task in enumerate(self.sides)
            for name, digest in task.blobs.items()
        }
        return replace(self.head, request=request, blobs=blobs)


@dataclass(frozen=True)
class PairOutcome:
    """The outcome of each side of a `PairTask`.

    Attributes:
        is_failure_shared: Both outcomes are the same failure, which cannot be attributed to one side: no
            worker or board matched, or the board's process died.
    """

    base: TaskOutcome[MeasurePairsResponse]
    head: TaskOutcome[MeasurePairsResponse]
    is_failure_shared: bool = False

    @property
    def sides(self) -> tuple[TaskOutcome[MeasurePairsResponse], TaskOutcome[MeasurePairsResponse]]:
        """The outcomes by side index."""
        return self.base, self.head

    @classmethod
    def from_shared_failure(cls, outcome: TaskOutcome[Any]) -> PairOutcome:
        """Return the outcome of a pair whose sides both ended with the failed `outcome`."""
        return cls(base=outcome, head=outcome, is_failure_shared=True)

    @classmethod
    def from_merged(cls, outcome: TaskOutcome[MeasurePairsResponse]) -> PairOutcome:
        """Split the outcome of `PairTask.merge`. A failure belongs to the side that was running."""
        if outcome.failure:
            interrupted = TaskOutcome(response=MeasurePairsResponse())
            if outcome.failure.progress.side_index == BASE_INDEX:
                return cls(base=outcome, head=interrupted)
            return cls(base=interrupted, head=outcome)
        response = outcome.get_response()
        return cls(
            base=replace(outcome, response=response.base or MeasurePairsResponse()),
            head=replace(outcome, response=replace(response, base=None)),
        )

    def with_worker(self, worker: str) -> PairOutcome:
        """Return a copy in which both outcomes name `worker`."""
        return replace(self, base=replace(self.base, worker=worker), head=replace(self.head, worker=worker))
