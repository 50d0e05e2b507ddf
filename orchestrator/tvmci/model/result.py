"""The result of one job, and the classes of status that decide what it means."""

import statistics
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tvmci.model.comparison import Comparison, Verdict
from tvmci.model.job import JobKey, JobKind
from tvmci.model.side import Side
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Phase, Status

SUCCESS_STATUSES = (Status.PASS, Status.BUILT)
# A test that neither passed nor failed.
NEUTRAL_STATUSES = (Status.FLAKY, Status.SKIPPED, Status.XFAIL, Status.XPASS)
# The job did not run, so these say nothing about TVM, and `resume` runs it again.
NOT_RUN_STATUSES = (Status.UNSCHEDULABLE, Status.LOST, Status.CANCELLED)
# The job ran to its end without a failure.
COMPLETED_STATUSES = (*SUCCESS_STATUSES, *NEUTRAL_STATUSES, Status.UNCHECKED)

# A result's `reference`, where nothing but the base side's outputs could check the head's.
BASE_REFERENCE = "base"

_NON_FAILURE_STATUSES = frozenset((*SUCCESS_STATUSES, *NEUTRAL_STATUSES, *NOT_RUN_STATUSES))
_REGRESSION_VERDICTS = frozenset((Verdict.BROKE, Verdict.SLOWER, Verdict.DETUNED))


class ResultId(NamedTuple):
    """A result's run and job. Users write it as `12-3`."""

    run_id: int
    job_number: int

    @classmethod
    def parse(cls, text: str) -> ResultId:
        """Raises `ValueError` unless `text` is two numbers joined by a hyphen."""
        run_id, job_number = text.split("-")
        return cls(int(run_id), int(job_number))

    def __str__(self) -> str:
        return f"{self.run_id}-{self.job_number}"


class FailureReason(StrEnum):
    """Refines a status, where code must tell cases apart that only the message would describe."""

    MISSING_HARDWARE = "missing_hardware"  # unschedulable: no worker has the target's CPU or device
    MAXFAIL_REACHED = "maxfail_reached"  # cancelled: by pytest's -x or --maxfail, and not by the user
    LINK_FAILED = "link_failed"  # error: in a board's linker


@dataclass(frozen=True)
class Latency:
    """The seconds that one call took in each sample, and the conditions of the timing."""

    samples_s: list[float]
    metadata: JsonObject  # docs/running.md lists the keys, as `circumstances`

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples_s)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """What one job produced. docs/reports.md describes the fields that the JSON report shares."""

    run_id: int
    job_number: int
    key: JobKey
    toolchain: str
    status: Status
    known_status: Status | None = None  # the failure that the known-failures file expects
    side: Side | None = None
    peer_number: int | None = None  # of the other side's job, in a comparison
    worker: str | None = None
    attempt_count: int = 0

    phase: Phase | None = None  # that failed
    message: str = ""
    cause: str | None = None  # the message without names and numbers, which like failures share
    reason: FailureReason | None = None
    signal: str | None = None
    traceback: str = ""
    log: str = ""

    is_build_cached: bool = False
    artifact: str | None = None  # its digest
    artifact_bytes: int | None = None
    passes: list[str] = field(default_factory=list)
    kernels: dict[str, list[str]] = field(default_factory=dict)  # by `tuned`, `untuned` and `offloaded`
    operators: list[str] = field(default_factory=list)

    reference: str | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    mismatches: list[JsonObject] = field(default_factory=list)
    data_set_index: int | None = None  # of the first data set that failed, where there are several

    phases_s: dict[str, float] = field(default_factory=dict)  # by a `Phase`'s value
    peak_bytes: int | None = None
    latency: Latency | None = None
    comparison: Comparison | None = None  # on the head side only

    @property
    def id(self) -> ResultId:
        return ResultId(self.run_id, self.job_number)

    @property
    def peer_id(self) -> ResultId | None:
        """The result that this one is compared with."""
        return None if self.peer_number is None else ResultId(self.run_id, self.peer_number)

    @property
    def workload(self) -> str:
        return self.key.workload

    @property
    def target(self) -> str:
        return self.key.target

    @property
    def pipeline(self) -> str:
        return self.key.pipeline

    @property
    def kind(self) -> JobKind:
        return self.key.kind

    @property
    def is_test(self) -> bool:
        return self.key.kind is JobKind.TEST

    @property
    def is_new_failure(self) -> bool:
        """Whether the job failed, and not in the way that the known-failures file expects."""
        return self.status not in _NON_FAILURE_STATUSES and self.status is not self.known_status

    @property
    def is_finding(self) -> bool:
        """Whether this result makes its run exit 1.

        In a comparison, a failure that the base shares is not a finding. A job that could not be checked is
        one, so that a gate cannot pass by checking nothing.
        """
        if self.side is None:
            return self.is_new_failure
        if self.comparison is None:
            return False
        if self.status in (Status.INVALID, Status.UNCHECKED) and self.status is not self.known_status:
            return True
        return not _REGRESSION_VERDICTS.isdisjoint(self.comparison.verdicts)
