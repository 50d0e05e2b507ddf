"""What one call of the nightly is asked to do, and what it reports."""

from dataclasses import dataclass, field

from tvmci.common.errors import ExitCode
from tvmci.model.alert import Alert


@dataclass(frozen=True)
class Webhook:
    """Where new alerts are announced."""

    url: str  # a secret
    dashboard_url: str  # for links to the alerts; may be empty


@dataclass(frozen=True, kw_only=True)
class NightlyOptions:
    """The flags of `tvmci nightly`, validated, apart from those that choose the jobs and the toolchain."""

    track: str
    backfill_count: int  # of earlier releases, or days of commits
    revisions: list[str]  # to run in place of the newest
    interval_s: float  # between calls; 0 if they are made by hand
    threshold: float
    budget_s: float | None
    measures_all_builds: bool
    repeat_args: list[str]  # the paths and flags that a command needs to repeat one job
    timing_args: list[str]  # and those that repeat `threshold` and `budget_s`
    webhook: Webhook | None
    diagnosis_budget_s: float = 0


@dataclass(frozen=True)
class NightRun:
    """A revision that this call ran, and its run of the whole suite."""

    revision: str
    run_id: int


@dataclass(frozen=True, kw_only=True)
class NightlyReport:
    """What one call did."""

    track: str
    is_busy: bool = False  # another call holds the track, so this one did nothing
    nights: list[NightRun] = field(default_factory=list)
    newest_revision: str | None = None
    raised_alerts: list[Alert] = field(default_factory=list)
    active_alerts: list[Alert] = field(default_factory=list)
    undecided_count: int = 0  # of the jobs whose comparison carries over to the next night
    problems: list[str] = field(default_factory=list)
    exit_code: ExitCode = ExitCode.SUCCESS
