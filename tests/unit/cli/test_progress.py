import io

from tests.support.fake_clock import FakeClock
from tvmci.cli.progress import ProgressDisplay
from tvmci.model.progress import RunEnded, RunProgressed, RunStarted

SHOW_CURSOR = "\x1b[?25h"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_a_line_at_the_start_and_then_one_in_each_interval():
    stream = io.StringIO()
    clock = FakeClock()
    with ProgressDisplay(stream, clock=clock, line_interval_s=10) as display:
        display(RunStarted(run_id=7, job_count=2_000))
        for done_count in 500, 1_000, 1_500:
            clock.block_thread(6)
            display(RunProgressed(run_id=7, job_count=2_000, done_count=done_count, finding_count=1))
        display(RunEnded(run_id=7))
    assert stream.getvalue().splitlines() == [
        "Run 7: 2,000 jobs to do",
        "Run 7: 1,000 of 2,000 done, 1 finding",
    ]


def test_a_terminal_gets_a_bar_and_its_cursor_back_even_if_the_run_never_ends(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = FakeTerminal()
    with ProgressDisplay(terminal) as display:
        display(RunStarted(run_id=7, job_count=4))
        display(RunProgressed(run_id=7, job_count=5, done_count=3, finding_count=2))
        assert "3/5" in terminal.getvalue()
        assert "2 findings" in terminal.getvalue()
        assert SHOW_CURSOR not in terminal.getvalue()
    assert SHOW_CURSOR in terminal.getvalue()
