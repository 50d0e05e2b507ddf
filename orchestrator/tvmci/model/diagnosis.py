"""What `bisect`, `explain`, `reduce` and `repro` find out about one result."""

from dataclasses import dataclass, field
from enum import StrEnum

from tvmci.model.result import ResultId


class DiagnosisCommand(StrEnum):
    BISECT = "bisect"
    EXPLAIN = "explain"
    REDUCE = "reduce"
    REPRO = "repro"


@dataclass(frozen=True)
class DiagnosisRequest:
    """One command for one result. Without a `result_id`, a run of one job makes the result first."""

    command: DiagnosisCommand
    result_id: ResultId | None


class StepVerdict(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class BisectionStep:
    """The judgement of one revision."""

    revision: str
    verdict: StepVerdict
    reason: str


@dataclass(frozen=True, kw_only=True)
class Bisection:
    """The state of a search for the first bad revision."""

    last_good: str | None = None
    first_bad: str | None = None
    subject: str = ""  # of the first bad commit
    remaining: list[str] = field(default_factory=list)  # the revisions that may be the first bad one
    steps: list[BisectionStep] = field(default_factory=list)
    problem: str = ""  # why there is no `first_bad`
    is_finished: bool = True  # if not, the next `bisect` continues from `steps`


@dataclass(frozen=True, kw_only=True)
class KernelTiming:
    """The time of all a kernel's calls in one call of the workload. A side that lacks the kernel has None."""

    name: str
    call_count: int
    head_s: float | None
    base_s: float | None = None
    interval: tuple[float, float] | None = None  # of head over base
    is_suspect: bool = False

    @property
    def added_s(self) -> float:
        return (self.head_s or 0) - (self.base_s or 0)


@dataclass(frozen=True, kw_only=True)
class IrDiff:
    """The difference in one function's IR, after the first pass that makes the sides differ."""

    function: str
    after_pass: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The operator, stage and kernel behind a failure or a change in time."""

    toolchains: list[str]
    summary: str = ""
    operator: str | None = None
    stage: str | None = None  # the importer, a pass, code generation, the linker or the runtime
    kernel: str | None = None
    kernels: list[KernelTiming] = field(default_factory=list)
    pass_times_s: dict[str, float] = field(default_factory=dict)
    diffs: list[IrDiff] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """The fewest nodes of an ONNX model that still fail, and how they fail."""

    original_node_count: int
    nodes: list[str]
    compilation_count: int
    status: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    """How a generated script behaved when it was tried."""

    outcomes: dict[str, str]  # by toolchain
    is_faithful: bool  # it fails as the job did
    variables: list[str]  # the names of those that the job was given, which the script may need


@dataclass(frozen=True)
class Diagnosis:
    """All that has been found about one result."""

    result_id: ResultId
    bisection: Bisection | None = None
    explanation: Explanation | None = None
    reduction: Reduction | None = None
    reproducer: Reproducer | None = None


@dataclass(frozen=True)
class OutputFiles:
    """The directory that `reduce` or `repro` produces. Both mappings go by relative path."""

    blob_digests: dict[str, str]
    texts: dict[str, str]


@dataclass(frozen=True)
class DiagnosisResponse:
    diagnosis: Diagnosis
    files: OutputFiles | None = None
