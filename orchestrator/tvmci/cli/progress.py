"""Displays a workflow's progress events: as a bar on a terminal, and as an occasional line in a log."""

from typing import Protocol, Self, TextIO

from tvmci.common.clock import SYSTEM_CLOCK, Clock
from tvmci.common.text import format_count
from tvmci.model.progress import ProgressEvent, RunEnded, RunProgressed, RunStarted


class ProgressDisplay:
    """A `ProgressCallback` that writes to `stream`, for one run at a time.

    Use it as a context manager, so that a bar is erased even if its run never ends. If `stream` is not a
    terminal, a line is written every `line_interval_s`.
    """

    def __init__(self, stream: TextIO, *, clock: Clock = SYSTEM_CLOCK, line_interval_s: float = 10) -> None:
        self._stream = stream
        self._clock = clock
        self._line_interval_s = line_interval_s
        self._view: _RunView | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_view()

    def __call__(self, event: ProgressEvent) -> None:
        match event:
            case RunStarted():
                self._close_view()
                self._view = self._open_view(event)
            case RunProgressed() if self._view:
                self._view.show_progress(event)
            case RunEnded():
                self._close_view()

    def _open_view(self, event: RunStarted) -> _RunView:
        if self._stream.isatty():
            return _BarView(self._stream, event)
        return _LineView(self._stream, event, self._clock, self._line_interval_s)

    def _close_view(self) -> None:
        if self._view:
            self._view.close()
            self._view = None


class _RunView(Protocol):
    """Shows the progress of one run."""

    def show_progress(self, event: RunProgressed) -> None: ...

    def close(self) -> None: ...


class _BarView:
    """A bar that is redrawn in place, and erased at the end."""

    def __init__(self, stream: TextIO, event: RunStarted) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        self._bar = Progress(
            f"Run {event.run_id}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            "[red]{task.description}",
            console=Console(file=stream),
            transient=True,
            auto_refresh=False,
        )
        self._bar.start()
        self._task_id = self._bar.add_task("", total=event.job_count)

    def show_progress(self, event: RunProgressed) -> None:
        findings = format_count(event.finding_count, "finding") if event.finding_count else ""
        self._bar.update(
            self._task_id,
            total=event.job_count,
            completed=event.done_count,
            description=findings,
            refresh=True,
        )

    def close(self) -> None:
        self._bar.stop()


class _LineView:
    """One line at the start, and at most one more in each `interval_s`."""

    def __init__(self, stream: TextIO, event: RunStarted, clock: Clock, interval_s: float) -> None:
        self._stream = stream
        self._clock = clock
        self._interval_s = interval_s
        self._next_line_s = 0.0
        self._write_line(f"Run {event.run_id}: {format_count(event.job_count, 'job')} to do")

    def show_progress(self, event: RunProgressed) -> None:
        if self._clock.read_monotonic_s() <= self._next_line_s:
            return
        line = f"Run {event.run_id}: {event.done_count:,} of {event.job_count:,} done"
        if event.finding_count:
            line += f", {format_count(event.finding_count, 'finding')}"
        self._write_line(line)

    def close(self) -> None:
        """The lines stay in the log."""

    def _write_line(self, line: str) -> None:
        self._next_line_s = self._clock.read_monotonic_s() + self._interval_s
        print(line, file=self._stream, flush=True)
