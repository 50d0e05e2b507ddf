"""A clock that advances only when asked to, and an event loop that runs on it without real waiting."""

import asyncio
import selectors
from datetime import UTC, datetime, timedelta

START_TIME = datetime(2027, 1, 1, tzinfo=UTC)


class FakeClock:
    """Implements `tvmci.common.clock.Clock`."""

    def __init__(self):
        self.elapsed_s = 0.0

    def read_monotonic_s(self):
        return self.elapsed_s

    def read_utc_time(self):
        return START_TIME + timedelta(seconds=self.elapsed_s)

    def block_thread(self, duration_s):
        self.elapsed_s += duration_s

    def run(self, coroutine):
        """As `asyncio.run`, but the clock jumps to the next timer, and `asyncio.to_thread` runs inline."""
        return asyncio.run(coroutine, loop_factory=lambda: _VirtualTimeLoop(self))


class _ClockAdvancingSelector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        events = super().select(0)
        if not events:
            assert timeout is not None, "deadlock: every coroutine waits, and no timer is set"
            self._clock.elapsed_s += timeout
        return events


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self._clock = clock
        super().__init__(_ClockAdvancingSelector(clock))

    def time(self):
        return self._clock.elapsed_s

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future
