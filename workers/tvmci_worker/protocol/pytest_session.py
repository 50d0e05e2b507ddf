"""The `pytest` task: one session of pytest-xdist, whose tests the driver assigns.

While the task runs, it sends `SessionUpdate`s, and the driver answers each with a `SessionReply`. A test is
identified by its index in the session's collection, and a process by a number that is never reused.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskRequest

# The task's only blob, a tar archive of `PytestRequest.root`. Without it, the tests run in that directory.
PROJECT_BLOB_NAME = "project"


@dataclass(frozen=True)
class PytestRequest(TaskRequest[EmptyResponse]):
    """Runs pytest with one xdist process for each `thread_count` CPUs of the task's lease.

    Attributes:
        root: pytest's rootdir, on the machine that planned the run.
        cwd: The working directory, under `root`.
        targets: The suite file's [targets], for the `target` fixture.
        test_limits: For each test.
        needs_gpu: Whether the session is for GPU tests, and so must check that TVM finds a device.
        should_apply_maxfail: Whether a process stops by itself at `--maxfail`. The driver always counts too.
        file_paths: The only files to collect, relative to `root`. Empty for all.
    """

    kind = TaskKind.PYTEST
    response_type = EmptyResponse

    root: str
    cwd: str
    args: list[str]
    targets: JsonObject
    thread_count: int
    test_limits: Limits
    needs_gpu: bool = False
    should_apply_maxfail: bool = False
    file_paths: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CollectedTest:
    """A test. Those with the same `group_name` must run in one process, in order."""

    node_id: str
    needs_gpu: bool = False
    group_name: str | None = None


@dataclass(frozen=True)
class TestOutcome:
    """How one attempt at a test ended, or the collection of a file that did not simply pass.

    Attributes:
        phase: The one that failed.
        duration_s: None if nothing ran.
        killed_process: Whether the test ended its process, or the process was killed because of it.
    """

    status: Status
    phase: Phase | None = None
    message: str = ""
    signal: str | None = None
    traceback: str = ""
    log: str = ""
    duration_s: float | None = None
    killed_process: bool = False


@dataclass(frozen=True)
class TestsCollected:
    """The next part of the collection."""

    tests: list[CollectedTest]
    type: Literal["tests_collected"] = "tests_collected"


@dataclass(frozen=True)
class CollectorReported:
    """A file, directory or class failed to be collected, or skipped itself."""

    node_id: str
    outcome: TestOutcome
    type: Literal["collector_reported"] = "collector_reported"


@dataclass(frozen=True)
class CollectionFinished:
    """No `TestsCollected` or `CollectorReported` follows.

    Attributes:
        max_failure_count: pytest's `--maxfail`; 0 is unlimited.
        has_gpu: Whether TVM finds a CUDA device. Only a session that `needs_gpu` looks for one.
    """

    max_failure_count: int = 0
    has_gpu: bool = False
    type: Literal["collection_finished"] = "collection_finished"


@dataclass(frozen=True)
class ProcessReady:
    """A process has collected the tests, and can be assigned some."""

    process_number: int
    type: Literal["process_ready"] = "process_ready"


@dataclass(frozen=True)
class TestFinished:
    """A process has completed one of its tests."""

    process_number: int
    test_index: int
    outcome: TestOutcome
    type: Literal["test_finished"] = "test_finished"


@dataclass(frozen=True)
class ProcessExited:
    """A process has ended. The tests that it had not completed did not run."""

    process_number: int
    type: Literal["process_exited"] = "process_exited"


# The decoder tries the members in order, so the most frequent is first.
SessionEvent = (
    TestFinished | TestsCollected | CollectorReported | CollectionFinished | ProcessReady | ProcessExited
)


@dataclass(frozen=True)
class SessionUpdate:
    """What has happened since the last update, in order. One without events is a heartbeat."""

    process_count: int  # that the session runs at a time
    events: list[SessionEvent] = field(default_factory=list)


@dataclass(frozen=True)
class Assignment:
    """Tests to append to a process's queue."""

    process_number: int
    test_indices: list[int]


@dataclass(frozen=True)
class SessionReply:
    """The next tests of each process. Those in `stopping_processes` exit once their queues are empty."""

    assignments: list[Assignment] = field(default_factory=list)
    stopping_processes: list[int] = field(default_factory=list)


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with a suffix such as ` #2` if it is in `used_names`, so that no test hides another."""
    unique_name = name
    occurrence_count = 1
    while unique_name in used_names:
        occurrence_count += 1
        unique_name = f"{name} #{occurrence_count}"
    return unique_name
