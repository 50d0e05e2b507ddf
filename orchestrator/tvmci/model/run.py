"""A run: its plan before it is stored, and its record afterwards."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from tvmci.model.comparison import ComparisonSpec
from tvmci.model.job import Job
from tvmci.model.pytest_project import PytestProject
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo


class RunKind(StrEnum):
    """Who asked for a run."""

    MANUAL = "manual"  # a user's `run`, `compare` or `test`
    NIGHT = "night"  # a night's run of the whole suite
    FOLLOW_UP = "follow_up"  # a night's run of a few jobs, to confirm or recheck a change


class RunState(StrEnum):
    RUNNING = "running"  # a live driver holds it
    FINISHED = "finished"
    INTERRUPTED = "interrupted"  # it has no driver, and jobs without a result


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is needed to store a new run. The driver may add more jobs while the run is going."""

    title: str
    jobs: list[BySide[Job]]  # each item is one job, or the two sides of a comparison
    target_names: dict[str, str]  # what the user called each target, by its canonical text
    known_failures_path: str
    kind: RunKind = RunKind.MANUAL
    request_key: str | None = None  # by which a night finds this run again after an interruption
    label: str | None = None
    comparison: ComparisonSpec | None = None
    repeat_command: list[str] = field(default_factory=list)  # lacks only the choice of a job
    project: PytestProject | None = None
    is_partial: bool = False  # it has only some of the jobs that its paths define


@dataclass(frozen=True, kw_only=True)
class Run:
    """A stored run, without its results. The fields that it shares with `Plan` mean the same."""

    id: int
    state: RunState
    title: str
    started_at: datetime
    duration_s: float  # under a driver, summed over resumptions
    job_count: int  # each side of a comparison counts
    toolchains: BySide[ToolchainInfo]
    target_names: dict[str, str]
    known_failures_path: str
    kind: RunKind = RunKind.MANUAL
    label: str | None = None
    comparison: ComparisonSpec | None = None
    repeat_command: list[str] = field(default_factory=list)
    project: PytestProject | None = None


@dataclass(frozen=True)
class CountedRun:
    """A run with the number of its stored results by status or, in a comparison, of its pairs by verdict."""

    run: Run
    counts: dict[str, int]
