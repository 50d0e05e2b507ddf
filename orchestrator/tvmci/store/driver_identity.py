"""Names the process that holds a run, in `runs.driver`, and tells whether that process is still alive."""

import json
import os
import socket
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

import psutil

from tvmci.store.statements import Row

# A driver on another machine counts as dead after this long without a heartbeat.
HEARTBEAT_TIMEOUT = timedelta(seconds=60)

# The id and start of the runs that this process has stopped driving while the database could not be told.
# A command exits soon after, which releases them. A program that uses the API lives on, and may resume them.
_abandoned_runs: set[tuple[int, datetime]] = set()


@dataclass(frozen=True)
class DriverIdentity:
    """A process on some machine. Its start time tells it from a later process with the same `pid`."""

    host: str
    pid: int
    started_after_boot_s: float

    @classmethod
    def find_local(cls, pid: int) -> Self | None:
        """Identify the process `pid` of this machine, or return None if it has ended."""
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return None
            started_after_boot_s = round(process.create_time() - psutil.boot_time(), 2)
        except psutil.Error:
            return None
        return cls(socket.gethostname(), pid, started_after_boot_s)

    @classmethod
    def get_current(cls) -> Self:
        """Identify this process."""
        identity = cls.find_local(os.getpid())
        assert identity is not None
        return identity

    @classmethod
    def decode(cls, text: str) -> Self:
        host, pid, started_after_boot_s = json.loads(text)
        return cls(host, pid, started_after_boot_s)

    def encode(self) -> str:
        return json.dumps([self.host, self.pid, self.started_after_boot_s])

    def is_alive(self, heartbeat_at: datetime) -> bool:
        """Look the process up if it is on this machine, and otherwise go by its last heartbeat."""
        if self.host == socket.gethostname():
            return self.find_local(self.pid) == self
        return datetime.now(UTC) - heartbeat_at < HEARTBEAT_TIMEOUT


def set_abandoned(run_id: int, started_at: datetime, *, is_abandoned: bool) -> None:
    """Record whether this process has stopped driving a run whose row still names it as the driver."""
    if is_abandoned:
        _abandoned_runs.add((run_id, started_at))
    else:
        _abandoned_runs.discard((run_id, started_at))


def find_live_driver(run_row: Row) -> DriverIdentity | None:
    """Return the process that is driving the run of `run_row`, if there is one."""
    if run_row.driver is None:
        return None
    driver = DriverIdentity.decode(run_row.driver)
    if (run_row.id, run_row.started_at) in _abandoned_runs and driver == DriverIdentity.get_current():
        return None
    return driver if driver.is_alive(run_row.heartbeat_at) else None
