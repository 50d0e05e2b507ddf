"""How a session turns pytest's reports, and a crashed process's stacks, into an outcome."""

import pytest

from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.runner.xdist.outcomes import create_outcome, truncate_middle
from tvmci_worker.runner.xdist.process_monitor import remove_framework_frames


def create_report(when, outcome="passed", longrepr=None, **attributes):
    location = ("a.py", 1, "test")
    return pytest.TestReport("a.py::test", location, {}, outcome, longrepr, when, duration=1, **attributes)


def test_the_first_failure_decides_and_every_traceback_is_kept():
    outcome = create_outcome(
        [
            create_report("setup"),
            create_report("call", "failed", "def test():\nE   assert 0\na.py:2"),
            create_report("teardown", "failed", "no end"),
        ]
    )
    assert (outcome.status, outcome.phase, outcome.message) == (Status.FAIL, Phase.CALL, "assert 0")
    assert outcome.traceback.endswith("a.py:2\n\nno end")
    assert outcome.duration_s == 3


@pytest.mark.parametrize(
    ("subtest_outcome", "longrepr", "expected_status"),
    [("failed", "wrong", Status.FAIL), ("skipped", ("a.py", 1, "Skipped: later"), Status.PASS)],
)
def test_a_subtest_can_fail_its_test_but_not_skip_it(subtest_outcome, longrepr, expected_status):
    subtest_report = create_report("call", subtest_outcome, longrepr, context=object())
    outcome = create_outcome([subtest_report, create_report("call")])
    assert outcome.status is expected_status
    assert outcome.duration_s == 1


def test_a_pass_after_another_plugins_rerun_is_flaky():
    outcome = create_outcome([create_report("call", "rerun", "first try"), create_report("call")])
    assert (outcome.status, outcome.message) == (Status.FLAKY, "first try")


def test_a_skip_has_its_reason_without_pytests_prefix():
    outcome = create_outcome([create_report("setup", "skipped", ["a.py", 1, "Skipped: not today"])])
    assert (outcome.status, outcome.phase, outcome.message) == (Status.SKIPPED, None, "not today")


def test_a_long_text_keeps_its_start_and_its_end():
    text = truncate_middle("start" + "x" * 100_000 + "end")
    assert text.startswith("start")
    assert text.endswith("end")
    assert "[68,008 characters left out]" in text


def test_stacks_keep_only_the_projects_frames():
    xdist_thread = 'Thread 0x1:\n  File "/lib/execnet/gateway.py", line 1 in read'
    test_thread = 'Current thread 0x2:\n  File "test_a.py", line 7 in test_crash'
    stacks = f'{xdist_thread}\n\n{test_thread}\n  File "/lib/_pytest/python.py", line 9 in call'
    assert remove_framework_frames(stacks) == test_thread
