"""The public form of runs, results and alerts: what the Python API returns, and what `--json` writes.

Each attribute is a key of the JSON, in the same order, so renaming or moving one changes a public format.
docs/reports.md describes them. `document_builder` creates the documents from the model, and `json_report`
encodes them.
"""

from dataclasses import dataclass
from datetime import datetime

from tvmci.common.errors import ExitCode
from tvmci.model.alert import AlertKind, AlertMark, AlertState
from tvmci.model.comparison import ComparisonKind, Verdict
from tvmci.model.run import RunState
from tvmci.model.side import Side
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Phase, Status

# The `format` key of every command's JSON.
REPORT_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class InstallationDocument:
    """What an installed toolchain contains."""

    name: str
    version: str  # TVM's
    code: str  # a digest of the TVM that it loads
    python: str  # the interpreter's version
    lock: dict[str, str]  # the version of each package
    commit: str | None
    image: str | None


@dataclass(frozen=True, kw_only=True)
class ContrastDocument:
    """What a comparison's sides are, and how it judges them."""

    kind: ComparisonKind
    base: str
    head: str
    threshold: float
    budget_s: float | None
    builds: bool  # whether compile time and peak memory are compared


@dataclass(frozen=True, kw_only=True)
class RunDocument:
    """A run, without its results."""

    run: int  # its id
    state: RunState
    title: str
    started_at: datetime
    seconds: float
    jobs: int
    toolchain: str
    label: str | None
    contrast: ContrastDocument | None
    base: InstallationDocument | None  # in a comparison; `installation` is then the head's
    tvm_version: str
    installation: InstallationDocument


@dataclass(frozen=True, kw_only=True)
class CountedRunDocument(RunDocument):
    """A run in the list of runs."""

    counts: dict[str, int]  # by status or, in a comparison, by verdict


@dataclass(frozen=True, kw_only=True)
class LatencyDocument:
    """The seconds that one call took, and the conditions of the timing."""

    median_s: float
    samples_s: list[float]
    circumstances: JsonObject


@dataclass(frozen=True, kw_only=True)
class ResultDocument:
    """The result of one job."""

    id: str  # the run and the job, as in `12-3`
    workload: str
    target: str
    pipeline: str
    toolchain: str
    status: Status
    known: Status | None  # the failure that the known-failures file expects
    worker: str | None
    phase: Phase | None  # that failed
    message: str
    cause: str | None
    signal: str | None
    attempts: int
    build_cached: bool
    reference: str | None
    max_abs_error: float | None
    max_rel_error: float | None
    phases_s: dict[str, float]
    peak_bytes: int | None
    artifact: str | None
    artifact_bytes: int | None
    latency: LatencyDocument | None
    passes: list[str]
    kernels: dict[str, list[str]]
    operators: list[str]
    mismatches: list[JsonObject]
    traceback: str
    log: str
    side: Side | None
    target_name: str
    command: str  # repeats the job
    repro: str | None  # writes a reproducer of its failure


@dataclass(frozen=True, kw_only=True)
class ChangeDocument:
    """How one build metric differs between the sides. Every ratio is head over base."""

    verdict: Verdict
    ratio: float | None
    interval: tuple[float, float] | None
    confidence: float | None
    ratios: list[float]


@dataclass(frozen=True, kw_only=True)
class ComparisonDocument:
    """The verdict on one job of a comparison, with the results of both sides."""

    id: str  # this and the three names are the head's
    workload: str
    target: str
    pipeline: str
    verdict: Verdict
    ratio: float | None  # of the latencies, head over base
    interval: tuple[float, float] | None
    confidence: float | None
    ratios: list[float]
    same_code: bool
    size_ratio: float | None
    error_grew: bool
    dropped: list[str]  # the kernels that are no longer tuned or offloaded
    builds: dict[str, ChangeDocument]  # by `compile_time`, `peak_memory` and `tuning`
    command: str
    base: ResultDocument
    head: ResultDocument


@dataclass(frozen=True, kw_only=True)
class GeometricMeanDocument:
    """The mean latency ratio of the jobs that passed, and were timed, on both sides."""

    ratio: float | None
    included: int
    left_out: int


@dataclass(frozen=True, kw_only=True)
class _Versioned:
    """As the last base class of a document, this puts `format` first among its keys."""

    format: int = REPORT_FORMAT


@dataclass(frozen=True, kw_only=True)
class RunReport(RunDocument, _Versioned):
    """A run or a comparison, with all its results.

    The JSON omits what does not apply. Without tests it lacks the four keys from `against` to `gone`, which
    are None here. A comparison lacks `results`, and any other run lacks `geometric_mean` and `comparisons`;
    here the lists are empty.
    """

    exit_code: ExitCode
    counts: dict[str, int]  # by status or, in a comparison, by verdict
    unexpected_passes: list[str]  # the ids of results
    against: int | None  # the run that `newly_skipped` and `gone` refer to
    flaky: list[str] | None  # these three have the ids of tests
    newly_skipped: list[str] | None
    gone: list[str] | None
    geometric_mean: GeometricMeanDocument | None
    results: list[ResultDocument]
    comparisons: list[ComparisonDocument]


@dataclass(frozen=True, kw_only=True)
class AlertDocument:
    """An alert about a change that came after the revision `base`, and no later than `revision`."""

    id: int
    track: str
    kind: AlertKind
    state: AlertState
    title: str
    cause: str
    workloads: str  # the names of the first few
    size: int  # its number of findings
    base: str | None
    revision: str | None
    closed_by: str | None  # a revision
    raised_at: datetime
    mark: AlertMark | None
    note: str | None
    link: str | None
    marked_at: datetime | None
    diagnosed: str | None  # the id of the result that was diagnosed
    diagnosis: str | None  # its revision, pass and kernel


@dataclass(frozen=True, kw_only=True)
class NightlyDocument:
    """What one call of the nightly did."""

    track: str
    is_busy: bool  # another call holds the track, so this one did nothing
    nights: list[tuple[str, int]]  # each revision that ran, and the id of its run
    newest: str | None  # the track's newest revision
    raised: list[AlertDocument]
    active: list[AlertDocument]
    undecided: int  # the number of jobs whose comparison carries over to the next night
    problems: list[str]
    exit_code: ExitCode
