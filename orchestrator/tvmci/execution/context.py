"""What every workflow needs from its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tvmci.common.clock import SYSTEM_CLOCK, Clock, Stopwatch
from tvmci.execution.executor import Executor
from tvmci.execution.retry import RetryPolicy
from tvmci.model.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from tvmci.store.database import Database


@dataclass(frozen=True, kw_only=True)
class DriverTimeouts:
    """How often the driver writes to the database, and how long it waits for it."""

    batch_interval_s: float = 0.1  # the shortest time between two writes of results
    heartbeat_interval_s: float = 1  # the longest; each write also checks for a request to cancel
    database_outage_timeout_s: float = 120  # after the last job, while results are still in the spool


@dataclass(frozen=True, kw_only=True)
class ExecutionContext:
    """The executor, database, callback and policies of one request.

    `open_database` blocks, and must return the same `Database` on every call; the caller closes it.
    `on_progress` is called on the event loop. `stopwatch` has been running since the request was made.
    """

    executor: Executor
    open_database: Callable[[], Database]
    on_progress: ProgressCallback = ignore_progress
    clock: Clock = SYSTEM_CLOCK
    stopwatch: Stopwatch = field(default_factory=Stopwatch.start)
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)
    timeouts: DriverTimeouts = field(default_factory=DriverTimeouts)

    def restart_stopwatch(self) -> ExecutionContext:
        """Return a copy whose stopwatch starts now, for the next of a workflow's several runs."""
        return replace(self, stopwatch=Stopwatch.start(self.clock))
