"""The inputs of a night's analysis, and the comparisons that it requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum

from tvmci.analysis.pairs import ResultPair
from tvmci.model.job import JobKey
from tvmci.model.track import Revision

BUILD_THRESHOLD = 0.1  # for compile time and peak memory
BASELINE_NIGHT_COUNT = 180  # a baseline for drift is at most this old
_CHECK_INTERVAL_DAYS = 7


class ComparisonPurpose(StrEnum):
    """Which step of a night a comparison serves. The values appear in runs' labels and request keys."""

    MAIN = ""
    BUILDS = "builds"
    CARRY_OVER = "carry-over"
    DRIFT = "drift"
    RECHECK = "recheck"


@dataclass(frozen=True)
class ComparisonRequest:
    """Asks for a run of the night's revision against that of `base_position`, or alone if that is None."""

    base_position: int | None
    keys: frozenset[JobKey] | None = None  # None is the whole suite
    measures_builds: bool = False  # `BUILD_METRICS`, in place of latency
    is_confirmation: bool = False  # it repeats an earlier request for the jobs that had candidates
    purpose: ComparisonPurpose = ComparisonPurpose.MAIN


# Returns a pair for each requested job that could be run.
type ComparisonRunner = Callable[[ComparisonRequest], Awaitable[list[ResultPair]]]


@dataclass(frozen=True, kw_only=True)
class NightContext:
    """The night that is being analyzed."""

    position: int
    earlier_positions: list[int]  # in order; the last `BASELINE_NIGHT_COUNT` are enough
    threshold: float  # for latency
    is_check: bool  # whether to look for drift and to recheck all open alerts
    is_newest: bool = True  # if not, it is a backfill, and the tracked jobs describe a later night
    measures_all_builds: bool = False


def is_check_due(revision: Revision, last_checked: Revision | None) -> bool:
    """Return whether `revision` is a check night. Every release is: it has no date, and they are rare."""
    if last_checked is None or last_checked.committed_at is None or revision.committed_at is None:
        return True
    elapsed = revision.committed_at.date() - last_checked.committed_at.date()
    return elapsed.days >= _CHECK_INTERVAL_DAYS
