"""The events that a workflow sends to its caller's `on_progress` callback."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RunStarted:
    """A run has been stored or resumed. A night starts several, one after another."""

    run_id: int
    job_count: int  # that are left to do


@dataclass(frozen=True)
class RunProgressed:
    """Sent when results have been stored, and at least once a second."""

    run_id: int
    job_count: int  # it rises if the plan grows
    done_count: int
    finding_count: int


@dataclass(frozen=True)
class RunEnded:
    """The driver has stopped working on the run, whether or not it is finished."""

    run_id: int


type ProgressEvent = RunStarted | RunProgressed | RunEnded
type ProgressCallback = Callable[[ProgressEvent], None]


def ignore_progress(event: ProgressEvent) -> None:
    """The callback of a caller that gave none."""
