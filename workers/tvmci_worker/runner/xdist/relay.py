"""The pytest plugin and xdist scheduler of a session, which relays every decision to the driver.

`protocol.pytest_session` defines the messages. pytest calls the hooks in the main thread, which queues
events. A background thread sends them, applies the driver's replies, and enforces the limits of each test.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import JsonObject, decode
from tvmci_worker.protocol.pytest_session import (
    CollectedTest,
    CollectionFinished,
    CollectorReported,
    ProcessExited,
    ProcessReady,
    PytestRequest,
    SessionEvent,
    SessionReply,
    SessionUpdate,
    TestFinished,
    TestOutcome,
    TestsCollected,
    make_unique_name,
)
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.xdist_files import TEST_ACTIVITIES, Activity, ProcessCollection, ProcessSettings
from tvmci_worker.runner.xdist.outcomes import create_outcome
from tvmci_worker.runner.xdist.process_monitor import ProcessMonitor

# xdist's untyped `WorkerController`, the handle of one process.
_Node = Any

# These two keep an update within the size limit of the sandbox's channel.
_MAX_TESTS_PER_EVENT = 200
_MAX_EVENTS_PER_UPDATE = 40
_BATCH_INTERVAL_S = 0.04
_LIMIT_CHECK_INTERVAL_S = 0.1
_HEARTBEAT_INTERVAL_S = 1
# A process with fewer tests than this would soon be idle, so its results are sent without batching.
_MIN_QUEUE_LENGTH = 3
_MAX_UNATTRIBUTED_CRASHES_PER_PROCESS = 3
_UNSTABLE_ID_OUTCOME = TestOutcome(
    Status.ERROR,
    phase=Phase.COLLECT,
    message="another process did not collect it; a test's id must be the same every time",
)


@dataclass
class _Process:
    """One live xdist process.

    Attributes:
        local_indices: Each test's index in this process's own collection, by node id.
        assigned_indices: Its queue, as indices in the session's collection. The first test is running.
        reports: pytest's, for the running test.
    """

    node: _Node
    number: int
    cpu: int
    monitor: ProcessMonitor
    local_indices: dict[str, int] = field(default_factory=dict)
    assigned_indices: deque[int] = field(default_factory=deque)
    reports: list[pytest.TestReport] = field(default_factory=list)


class SessionRelay:
    """Implements pytest's hooks and xdist's `Scheduling` protocol, whose names are theirs.

    Args:
        root: The project's directory on this machine.
        session_directory: Receives a directory for each process.
        cpus: One for each process, which is named after it.
        send_update: Sends a `SessionUpdate` to the driver, and returns its `SessionReply` as JSON.
    """

    def __init__(
        self,
        request: PytestRequest,
        *,
        root: Path,
        session_directory: Path,
        cpus: list[int],
        send_update: Callable[[SessionUpdate], JsonObject],
    ) -> None:
        self.collection_is_completed = False
        self.has_pending = True  # only the driver knows, and it stops each process itself
        self._request = request
        self._root = root
        self._session_directory = session_directory
        self._process_count = len(cpus)
        self._free_cpus = deque(cpus)
        self._send_update = send_update
        self._dist_mode = "no"
        self._max_failure_count = 0

        self._node_ids: list[str] = []  # the session's collection, which is that of its first process
        self._processes: dict[_Node, _Process] = {}
        self._process_numbers = itertools.count()
        self._crashed_node_ids: dict[_Node, str] = {}  # the test that each crashed process was running
        self._crashed_collectors: dict[str, TestOutcome] = {}
        self._unattributed_crash_count = 0

        self._lock = threading.RLock()  # guards `_events`, `_processes` and their queues
        self._events: list[SessionEvent] = []
        self._flush_requested = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_update_loop, daemon=True)

    def report_collection(
        self,
        tests: list[CollectedTest],
        collector_outcomes: Mapping[str, TestOutcome],
        end: CollectionFinished,
    ) -> None:
        """Queue the events that describe the session's collection."""
        self._node_ids = [test.node_id for test in tests]
        self.collection_is_completed = True
        for start in range(0, len(tests), _MAX_TESTS_PER_EVENT):
            self._queue_event(TestsCollected(tests[start : start + _MAX_TESTS_PER_EVENT]))
        for node_id, outcome in collector_outcomes.items():
            self._queue_event(CollectorReported(node_id or ".", self._make_paths_relative(outcome)))
        self._queue_event(end)

    def close(self) -> None:
        """Stop the background thread, and send the remaining events."""
        self._is_closing = True
        self._flush_requested.set()
        if self._thread.is_alive():
            self._thread.join()
        for process in list(self._processes.values()):
            if process.monitor.was_interrupted:  # xdist omits this hook after an internal error
                self.pytest_testnodedown(process.node, error=None)
        while self._events:
            self._exchange_update()

    # pytest's and xdist's hooks

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        self._dist_mode = config.option.dist
        self._max_failure_count = config.option.maxfail or 0
        config.option.maxfail = 0  # the driver counts the failures of all sessions
        if config.option.dist == "each":
            raise pytest.UsageError("--dist each would give a test several results")
        if config.option.usepdb or config.option.collectonly:
            raise pytest.UsageError("for --pdb or --collect-only, run pytest itself, as in `tvmci shell`")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: _Node) -> None:
        # Tests choose ports by the worker id. Two sessions may share a machine, but never a CPU.
        cpu = self._free_cpus.popleft()
        worker_id = f"gw{cpu}"
        node.workerinput["workerid"] = worker_id
        settings = ProcessSettings(
            dist_mode=self._dist_mode,
            needs_gpu=self._request.needs_gpu,
            should_apply_maxfail=self._request.should_apply_maxfail,
            file_paths=[os.path.normpath(self._root / path) for path in self._request.file_paths],
            crashing_collector_ids=list(self._crashed_collectors),
        )
        monitor = ProcessMonitor(self._session_directory / worker_id, settings, self._request.test_limits)
        with self._lock:
            self._processes[node] = _Process(
                node, number=next(self._process_numbers), cpu=cpu, monitor=monitor
            )

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> SessionRelay:
        self._thread.start()
        return self

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if process := self._processes.get(getattr(report, "node", None)):
            process.reports.append(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: _Node, error: object) -> None:
        with self._lock:
            process = self._processes.pop(node, None)
            if process is None:
                return
            self._free_cpus.append(process.cpu)
            if error or process.monitor.was_interrupted:
                self._handle_worker_crash(process, has_died=bool(error))
            process.monitor.close()
            self._queue_event(ProcessExited(process.number))

    # xdist's `Scheduling` protocol. The arguments that `details` takes differ between its versions.

    @property
    def nodes(self) -> list[_Node]:
        return list(self._processes)

    @property
    def tests_finished(self) -> bool:
        return all(node.shutting_down for node in self._processes)

    def add_node_collection(self, node: _Node, *details: object) -> None:
        """Read the process's collection from its file, which has more than xdist's `details`."""
        process = self._processes[node]
        collection = process.monitor.read_collection()
        for index, test in enumerate(collection.tests):
            node_id = make_unique_name(self._remove_root_prefix(test.node_id), process.local_indices)
            process.local_indices[node_id] = index
        if not self.collection_is_completed:
            self._report_first_collection(collection, list(process.local_indices))
        self._queue_event(ProcessReady(process.number))

    def mark_test_complete(self, node: _Node, *details: object) -> None:
        with self._lock:
            process = self._processes[node]
            self._finish_running_test(process, create_outcome(process.reports))

    def remove_node(self, node: _Node) -> str | None:
        """Return the test that crashed `node`. xdist reports it as failed, to plugins such as `--lf`'s."""
        return self._crashed_node_ids.pop(node, None)

    def add_node(self, *details: object) -> None:
        """`pytest_configure_node` has registered it."""

    def mark_test_pending(self, *details: object) -> None:
        """The driver decides on retries."""

    def schedule(self) -> None:
        """The driver assigns tests in its replies."""

    # Creating events

    def _report_first_collection(self, collection: ProcessCollection, node_ids: list[str]) -> None:
        """Report `collection`, with its tests renamed to the unique `node_ids`."""
        reports = [pytest.CollectReport._from_json(report) for report in collection.collect_reports]
        collector_outcomes = {report.nodeid: create_outcome([report]) for report in reports}
        collector_outcomes.update(self._crashed_collectors)
        if collection.usage_error and not collector_outcomes:
            raise pytest.UsageError(collection.usage_error)
        tests = [
            CollectedTest(node_id, needs_gpu=test.needs_gpu, group_name=test.group_name)
            for node_id, test in zip(node_ids, collection.tests, strict=True)
        ]
        end = CollectionFinished(max_failure_count=self._max_failure_count, has_gpu=collection.has_gpu)
        self.report_collection(tests, collector_outcomes, end)

    def _finish_running_test(self, process: _Process, outcome: TestOutcome) -> None:
        test_index = process.assigned_indices.popleft()
        process.reports = []
        can_wait = outcome.status is Status.PASS and len(process.assigned_indices) >= _MIN_QUEUE_LENGTH
        event = TestFinished(process.number, test_index, self._make_paths_relative(outcome))
        self._queue_event(event, should_flush=not can_wait)

    def _handle_worker_crash(self, process: _Process, *, has_died: bool) -> None:
        """Attribute the abnormal end of `process` to its running test or collector.

        Raises:
            InfrastructureError: Too many processes have ended outside both.
        """
        report = process.monitor.get_exit_report()
        if report.activity in TEST_ACTIVITIES and process.assigned_indices:
            self._finish_running_test(process, report.outcome)
            if has_died:
                self._crashed_node_ids[process.node] = report.node_id
        elif report.activity is Activity.COLLECT and report.node_id:
            self._crashed_collectors[report.node_id] = report.outcome
        elif report.activity is not Activity.FINISH:
            self._unattributed_crash_count += 1
            if self._unattributed_crash_count >= _MAX_UNATTRIBUTED_CRASHES_PER_PROCESS * self._process_count:
                raise InfrastructureError(f"pytest keeps dying outside any test: {report.outcome.message}")

    def _remove_root_prefix(self, text: str) -> str:
        """Make the paths in `text` relative, since the project's directory differs from worker to worker."""
        return text.replace(f"{self._root}/", "")

    def _make_paths_relative(self, outcome: TestOutcome) -> TestOutcome:
        if not (outcome.message or outcome.traceback):
            return outcome
        return replace(
            outcome,
            message=self._remove_root_prefix(outcome.message),
            traceback=self._remove_root_prefix(outcome.traceback),
        )

    def _queue_event(self, event: SessionEvent, *, should_flush: bool = True) -> None:
        with self._lock:
            self._events.append(event)
        if should_flush:
            self._flush_requested.set()

    # The background thread

    def _run_update_loop(self) -> None:
        last_update_s = 0.0
        last_limit_check_s = 0.0
        while not self._is_closing:
            if len(self._events) < _MAX_EVENTS_PER_UPDATE:
                self._flush_requested.wait(_BATCH_INTERVAL_S)
            self._flush_requested.clear()
            is_heartbeat_due = time.monotonic() > last_update_s + _HEARTBEAT_INTERVAL_S
            if self._events or (self._processes and is_heartbeat_due):
                self._exchange_update()
                last_update_s = time.monotonic()
            if time.monotonic() > last_limit_check_s + _LIMIT_CHECK_INTERVAL_S:
                with self._lock:
                    for process in self._processes.values():
                        process.monitor.enforce_limits()
                last_limit_check_s = time.monotonic()

    def _exchange_update(self) -> None:
        """Send the oldest events to the driver, and apply its reply."""
        with self._lock:
            events = self._events[:_MAX_EVENTS_PER_UPDATE]
            del self._events[:_MAX_EVENTS_PER_UPDATE]
        reply = decode(SessionReply, self._send_update(SessionUpdate(self._process_count, events)))
        assignments = {assignment.process_number: assignment for assignment in reply.assignments}
        with self._lock:
            for process in self._processes.values():
                if assignment := assignments.get(process.number):
                    self._assign_tests(process, assignment.test_indices)
                if process.number in reply.stopping_processes:
                    process.node.shutdown()

    def _assign_tests(self, process: _Process, test_indices: list[int]) -> None:
        local_indices = []
        for test_index in test_indices:
            local_index = process.local_indices.get(self._node_ids[test_index])
            if local_index is None:
                self._queue_event(TestFinished(process.number, test_index, _UNSTABLE_ID_OUTCOME))
            else:
                process.assigned_indices.append(test_index)
                local_indices.append(local_index)
        with contextlib.suppress(OSError):  # the process has died, and xdist is about to report that
            process.node.send_runtest_some(local_indices)
