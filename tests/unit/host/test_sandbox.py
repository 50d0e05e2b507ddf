"""How a host treats the messages of a sandbox, which is a script here, and is not trusted."""

import asyncio
import contextlib
import json
import math
import os
import socket
from dataclasses import fields

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tvmci_worker.host import sandbox
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.blob_provider import BlobProvider
from tvmci_worker.host.leases import Lease
from tvmci_worker.host.sandbox import MalformedMessageError, Sandbox, SandboxTimeouts
from tvmci_worker.host.sandbox_pool import SandboxPool
from tvmci_worker.host.task_runner import TaskRunner
from tvmci_worker.protocol.build_tasks import LinkRequest, LinkResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.messages import SandboxResult
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import Task, TaskEvent, TaskOutcome
from tvmci_worker.protocol.toolchain import Toolchain

TOOLCHAIN = Toolchain("fake", "", env={"KEY": "swordfish"}, secrets=["KEY"])
TASK = Task(LinkRequest(["ld"]), TOOLCHAIN, Limits(timeout_s=1, memory_bytes=1 << 30))
READY_LINE = "{}"
RESPONSE = {"artifact_bytes": 1}


def encode_result(**result_fields):
    return json.dumps({"result": result_fields})


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1 << 70, math.nan, "", "error", "run", "..", "\0", "\ud800"]),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.just("run"), items),
    max_leaves=2,
)


def generate_objects(names):
    return st.dictionaries(st.sampled_from([*names, "unknown"]), JSON_VALUES, min_size=1, max_size=2)


RESULT_CHANGES = generate_objects([field.name for field in fields(SandboxResult)])
FAILURE_CHANGES = generate_objects([field.name for field in fields(TaskFailure)])
LINES = st.one_of(
    JSON_VALUES.map(json.dumps),
    generate_objects(["event", "result", "stamp"]).map(json.dumps),
    RESULT_CHANGES.map(lambda changes: encode_result(**{"response": RESPONSE, **changes})),
    FAILURE_CHANGES.map(lambda changes: encode_result(failure={"status": "error", **changes})),
)


class ScriptedIsolation:
    """Sends `lines` and then EOF. Without any lines, it never connects."""

    def __init__(self, directory, lines):
        self._directory = directory
        self._lines = lines
        self._connection = socket.socket(socket.AF_UNIX)
        (directory / "log").write_text("started with swordfish")
        (directory / "work").mkdir()
        (directory / "work/regular").write_text("output")
        (directory / "work/link").symlink_to(directory / "log")

    async def start_runner(self, cpus, role):
        if not self._lines:
            return
        descriptor = os.open(self._directory, os.O_RDONLY)
        self._connection.connect(f"/proc/self/fd/{descriptor}/socket")
        os.close(descriptor)
        self._connection.sendall("".join(f"{line}\n" for line in self._lines).encode())
        self._connection.shutdown(socket.SHUT_WR)

    async def is_running(self):
        return True

    async def apply_limits(self, cpus, limits):
        pass

    async def kill_runner(self):
        self._connection.close()


@pytest.fixture
def cache(tmp_path):
    return BlobCache(tmp_path / "cache", 1 << 20)


@pytest.fixture
def events():
    return []


@pytest.fixture
def run_script(tmp_path, monkeypatch, cache, events):
    """Returns a function that runs TASK in a sandbox that sends the given lines."""
    monkeypatch.setattr(sandbox, "remove_tree", lambda directory: None)  # which starts a process

    async def record_event(event):
        events.append(event)
        return {}

    async def run_task(lines):
        monkeypatch.setattr(
            sandbox, "create_isolation", lambda toolchain, directory, gpu: ScriptedIsolation(directory, lines)
        )
        pool = SandboxPool(lambda config: Sandbox(config, tmp_path, SandboxTimeouts()), max_idle_count=1)
        runner = TaskRunner(pool, BlobProvider(cache, fetch_blob=None), tmp_path)
        try:
            return await runner.run_task(TASK, Lease(cpus=[0]), on_event=record_event)
        finally:
            await pool.close()
            await asyncio.sleep(0)  # lets the transport close

    return lambda *lines: FakeClock().run(run_task(lines))


def assert_storable(outcome):
    assert isinstance(outcome.log, str)
    assert 0 <= outcome.peak_bytes < 1 << 63
    assert math.isfinite(sum(outcome.phases_s.values()))
    assert not outcome.is_cached
    if outcome.failure:
        assert isinstance(outcome.failure.status, Status)
        assert isinstance(outcome.failure.message, str)
        assert isinstance(outcome.failure.traceback, str)
        assert isinstance(outcome.failure.signal, str | None)
        assert outcome.failure.phase in (None, Phase.RUN)
    else:
        assert isinstance(outcome.response, LinkResponse)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(LINES)
@example("[" * 5_000)
@example("{")
@example('{"event": 1}')
@example(encode_result(failure={"status": "error", "message": None}))
@example(encode_result(response=RESPONSE, phases_s={"run": math.nan}))
@example(encode_result(response=RESPONSE, peak_bytes=1 << 70))
@example(encode_result(response=RESPONSE, is_cached=True))
def test_any_message_gives_a_storable_outcome_or_an_infrastructure_error(run_script, line):
    for lines in [READY_LINE, line], [line, encode_result(response=RESPONSE)]:
        with contextlib.suppress(InfrastructureError):
            assert_storable(run_script(*lines))


def test_a_valid_result_gives_a_typed_outcome_with_its_outputs_in_the_cache(run_script, cache):
    result_line = encode_result(
        response=RESPONSE, phases_s={"run": 0}, peak_bytes=1, output_files={"artifact": "regular"}
    )
    outcome = run_script(READY_LINE, result_line)

    digest = outcome.blobs["artifact"]
    assert outcome == TaskOutcome(
        LinkResponse(artifact_bytes=1), phases_s={Phase.RUN: 0}, peak_bytes=1, blobs={"artifact": digest}
    )
    with open(cache.get_path(digest)) as blob:
        assert blob.read() == "output"


def test_secrets_are_redacted_from_events_and_failures(run_script, events):
    failure = {"status": "error", "message": "a swordfish", "traceback": "b swordfish"}
    event_line = json.dumps({"event": {"text": "c swordfish"}})
    outcome = run_script(READY_LINE, event_line, encode_result(failure=failure, log="d swordfish"))

    assert outcome.failure == TaskFailure(Status.ERROR, "a $KEY", traceback="b $KEY")
    assert events == [TaskEvent({"text": "c $KEY"})]
    assert outcome.log == "d $KEY"


@pytest.mark.parametrize(
    ("result_fields", "expected_message"),
    [
        ({"response": {"artifact_bytes": "1"}}, str(MalformedMessageError())),
        ({"response": RESPONSE, "output_files": {"artifact": "\0"}}, str(MalformedMessageError())),
        ({"response": RESPONSE, "output_files": {"artifact": "link"}}, "not a regular file"),
        ({"response": RESPONSE, "output_files": {"artifact": ".."}}, "not a regular file"),
        ({"failure": {"status": "error"}, "log": "No space left on device"}, "No space left on device, at"),
        ({"infrastructure_error": "a bug near swordfish"}, "the link task failed: a bug near $KEY"),
    ],
)
def test_a_result_that_the_job_is_not_to_blame_for_raises(run_script, result_fields, expected_message):
    with pytest.raises(InfrastructureError) as raised:
        run_script(READY_LINE, encode_result(**result_fields))
    assert expected_message in str(raised.value)


def test_a_runner_that_ends_during_a_task_is_reported_with_its_redacted_log(run_script):
    with pytest.raises(InfrastructureError) as raised:
        run_script(READY_LINE)
    assert str(raised.value) == "the sandbox stopped answering:\nstarted with $KEY"


def test_a_runner_that_never_connects_times_out(run_script):
    with pytest.raises(InfrastructureError, match="the toolchain fake did not start"):
        run_script()
