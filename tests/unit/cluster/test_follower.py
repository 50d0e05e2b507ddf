"""How a client follows a submission's events, and what it does when it is interrupted."""

import json
import signal

import pytest

from tvmci.cluster.events import (
    EventPage,
    RequestCompleted,
    RequestFailed,
    RequestStopped,
    WarningLogged,
    encode_event,
)
from tvmci.cluster.follower import SubmissionFollower
from tvmci.model.progress import RunEnded, RunProgressed, RunStarted, ignore_progress
from tvmci.workflows.interrupts import TerminationSignal
from tvmci_worker.node.head_connection import HeadUnreachableError
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

STARTED = RunStarted(run_id=7, job_count=2)
PROGRESSED = RunProgressed(run_id=7, job_count=2, done_count=1, finding_count=0)
ENDED = RunEnded(run_id=7)


class ScriptedClient:
    """Each poll takes the next of `steps`: it returns an event, or raises an exception."""

    def __init__(self, *steps):
        self._steps = list(steps)
        self._offset = 0
        self.is_stopped = False

    def poll_events(self, submission_id, offset):
        assert offset == self._offset
        step = self._steps.pop(0)
        if isinstance(step, BaseException):
            raise step
        self._offset += 1
        return EventPage([json.loads(encode_event(step))], self._offset)

    def stop_submission(self, submission_id):
        self.is_stopped = True


def create_follower(client):
    return SubmissionFollower(client, "id", " --cluster head", retry_timeout_s=0)


def test_progress_reaches_the_callback_and_warnings_reach_the_log_escaped(caplog):
    client = ScriptedClient(WarningLogged("\x1b[31mslow"), STARTED, PROGRESSED, ENDED, RequestCompleted(7))
    events = []
    assert create_follower(client).wait_for_end(events.append) == RequestCompleted(7)
    assert events == [STARTED, PROGRESSED, ENDED]
    assert caplog.messages == ["\\x1b[31mslow"]
    assert not client.is_stopped


def test_a_detached_client_returns_once_the_run_has_started():
    client = ScriptedClient(WarningLogged("installing"), STARTED)
    follower = create_follower(client)
    follower.wait_for_run()
    assert follower.run_id == 7
    assert not client.is_stopped


def test_ctrl_c_stops_the_driver_and_waits_for_its_last_events():
    client = ScriptedClient(STARTED, KeyboardInterrupt(), PROGRESSED, ENDED, RequestCompleted(7))
    events = []
    with pytest.raises(KeyboardInterrupt):
        create_follower(client).wait_for_end(events.append)
    assert client.is_stopped
    assert events == [STARTED, PROGRESSED, ENDED]


def test_an_exception_from_the_callback_stops_the_driver():
    def fail_at_start(event):
        if event == STARTED:
            raise InfrastructureError("from the callback")

    client = ScriptedClient(STARTED, ENDED, RequestStopped())
    with pytest.raises(InfrastructureError, match="from the callback"):
        create_follower(client).wait_for_end(fail_at_start)
    assert client.is_stopped


def test_a_termination_signal_leaves_the_driver_running():
    client = ScriptedClient(STARTED, TerminationSignal(signal.SIGTERM))
    with pytest.raises(TerminationSignal):
        create_follower(client).wait_for_end(ignore_progress)
    assert not client.is_stopped


@pytest.mark.parametrize(("earlier_events", "command"), [([], "runs"), ([STARTED], "show 7 --wait")])
def test_an_unreachable_head_leaves_the_driver_running_and_suggests_a_command(earlier_events, command):
    client = ScriptedClient(*earlier_events, HeadUnreachableError("no route"))
    with pytest.raises(HeadUnreachableError) as caught:
        create_follower(client).wait_for_end(ignore_progress)
    assert str(caught.value) == f"no route\nThe run may still be going: tvmci {command} --cluster head"
    assert not client.is_stopped


def test_a_dead_driver_ends_its_run_and_suggests_resuming():
    events = []
    with pytest.raises(InfrastructureError) as caught:
        create_follower(ScriptedClient(STARTED, RequestFailed("the driver died"))).wait_for_end(events.append)
    assert str(caught.value) == "the driver died\nTo finish the run: tvmci resume 7 --cluster head"
    assert events == [STARTED, ENDED]


def test_a_usage_error_of_the_driver_is_raised_as_one():
    with pytest.raises(UsageError, match=r"^no such target$"):
        create_follower(ScriptedClient(RequestFailed("no such target", is_usage_error=True))).wait_for_run()
