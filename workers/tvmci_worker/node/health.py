"""Decides when a worker has so many infrastructure errors that it is quarantined and gets no tasks."""

from collections import deque
from collections.abc import Callable

from tvmci_worker.node.timeouts import ClusterTimeouts

_WINDOW_TASK_COUNT = 12
_MIN_FAILED_WORKLOAD_COUNT = 4


class HealthMonitor:
    """Tracks a worker's most recent tasks. `read_time_s` reads a monotonic clock.

    Errors count once for each workload, since a workload that fails on every worker says nothing about
    this one.
    """

    def __init__(self, timeouts: ClusterTimeouts, read_time_s: Callable[[], float]) -> None:
        self._timeouts = timeouts
        self._read_time_s = read_time_s
        # For each recent task, its workload if it failed, or else None.
        self._recent_failures: deque[str | None] = deque(maxlen=_WINDOW_TASK_COUNT)
        self._quarantine_s = 0.0
        self._quarantine_end_s = 0.0
        self._quarantine_reason = ""

    def record_success(self) -> None:
        self._recent_failures.append(None)

    def record_failure(self, workload: str, reason: str) -> None:
        """Record an infrastructure error, and start a quarantine if enough recent workloads had one."""
        self._recent_failures.append(workload)
        failed_workloads = set(self._recent_failures) - {None}
        is_quarantined = self._read_time_s() < self._quarantine_end_s
        if not is_quarantined and len(failed_workloads) >= _MIN_FAILED_WORKLOAD_COUNT:
            self.start_quarantine(reason)

    def start_quarantine(self, reason: str) -> None:
        """Quarantine the worker, for twice as long as last time if that was within `max_quarantine_s`."""
        now_s = self._read_time_s()
        max_quarantine_s = self._timeouts.max_quarantine_s
        is_repeated = self._quarantine_s > 0 and now_s < self._quarantine_end_s + max_quarantine_s
        if is_repeated:
            self._quarantine_s = min(2 * self._quarantine_s, max_quarantine_s)
        else:
            self._quarantine_s = self._timeouts.min_quarantine_s
        self._quarantine_end_s = now_s + self._quarantine_s
        self._quarantine_reason = reason
        self._recent_failures.clear()

    def get_quarantine_reason(self) -> str | None:
        """Return the error that started the quarantine, or None if the worker is not quarantined."""
        return self._quarantine_reason if self._read_time_s() < self._quarantine_end_s else None
