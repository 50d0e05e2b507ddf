"""The source of time, which tests replace, and the stopwatch that times a run."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol, Self


class Clock(Protocol):
    """Reads the time. Coroutines wait with asyncio, whose event loop a fake clock also drives."""

    def read_monotonic_s(self) -> float:
        """Return seconds since an arbitrary origin, never decreasing."""

    def read_utc_time(self) -> datetime:
        """Return the current date and time."""

    def block_thread(self, duration_s: float) -> None:
        """Sleep for `duration_s`, outside the event loop."""


class SystemClock:
    """The operating system's clock."""

    def read_monotonic_s(self) -> float:
        return time.monotonic()

    def read_utc_time(self) -> datetime:
        return datetime.now(UTC)

    def block_thread(self, duration_s: float) -> None:
        time.sleep(duration_s)


SYSTEM_CLOCK: Clock = SystemClock()


@dataclass(frozen=True)
class Stopwatch:
    """Measures a run from the moment of its request, which can be a toolchain's install before any job."""

    clock: Clock
    started_s: float

    @classmethod
    def start(cls, clock: Clock = SYSTEM_CLOCK) -> Self:
        return cls(clock, clock.read_monotonic_s())

    @property
    def elapsed_s(self) -> float:
        return self.clock.read_monotonic_s() - self.started_s

    @property
    def started_at(self) -> datetime:
        return self.clock.read_utc_time() - timedelta(seconds=self.elapsed_s)
