"""The files through which a pytest session monitors each of its xdist processes.

xdist's own channel closes with the process, so whatever must survive a crash is in a file. Each process has a
directory, named after its xdist worker id, in the session's. `runner.xdist.process_monitor` writes the
settings there, and `pytest_plugin.xdist_worker_plugin` writes the other files.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.pytest_session import CollectedTest
from tvmci_worker.protocol.string_enum import StringEnum

SESSION_DIRECTORY_VARIABLE = "TVMCI_SESSION"
TARGETS_VARIABLE = "TVMCI_TARGETS"  # `PytestRequest.targets`, as JSON

DUMP_STACK_SIGNAL = signal.SIGUSR2  # makes a process write `STACK_FILE`

SETTINGS_FILE = "settings"  # a `ProcessSettings`
PID_FILE = "pid"
ACTIVITY_FILE = "activity"  # an `ActivityRecord`, overwritten in place; only the first line counts
COLLECTION_FILE = "collection"  # a `ProcessCollection`
STACK_FILE = "stack"  # faulthandler's output
INTERRUPTED_FILE = "interrupted"  # exists if a test ended pytest's session without killing the process


@dataclass(frozen=True)
class ProcessSettings:
    """How one process collects and runs tests. `PytestRequest` describes the fields that it shares.

    Attributes:
        dist_mode: The user's `--dist`, which decides how tests are grouped.
        file_paths: Absolute, unlike the request's.
        crashing_collector_ids: Collectors that have killed an earlier process, and must not run again.
    """

    dist_mode: str
    needs_gpu: bool
    should_apply_maxfail: bool
    file_paths: list[str]
    crashing_collector_ids: list[str]


class Activity(StringEnum):
    """What a process is doing. Those about a test or a collector have the value of their `Phase`."""

    START = "start"
    COLLECT = "collect"
    IDLE = "idle"
    SETUP = "setup"
    CALL = "call"
    TEARDOWN = "teardown"
    FINISH = "finish"


TEST_ACTIVITIES = (Activity.SETUP, Activity.CALL, Activity.TEARDOWN)


@dataclass(frozen=True)
class ActivityRecord:
    """The current activity. `sequence_number` tells two equal activities in a row apart."""

    sequence_number: int
    activity: Activity
    node_id: str = ""


@dataclass(frozen=True)
class ProcessCollection:
    """What one process has collected.

    Attributes:
        collect_reports: pytest's serialized `CollectReport`s that did not pass.
        usage_error: Why pytest rejected its arguments, such as an unknown node id. Usually empty.
        output_descriptors: The process's descriptors of the files in which pytest captures its output.
    """

    tests: list[CollectedTest]
    collect_reports: list[JsonObject]
    usage_error: str
    has_gpu: bool
    output_descriptors: list[int]
