"""The plugin that `tvmci test` loads into each xdist process, to record what a crash would otherwise lose.

`protocol.xdist_files` describes the files that it writes.
"""

from __future__ import annotations

import ctypes
import faulthandler
import itertools
import os
import signal
import sys
from collections.abc import Generator
from os import pwrite  # bound now, since a test may patch the `os` module
from pathlib import Path
from typing import Any

import pytest

from tvmci_worker.protocol import xdist_files
from tvmci_worker.protocol.json_codec import JsonObject, decode_line, encode_line
from tvmci_worker.protocol.pytest_session import CollectedTest
from tvmci_worker.protocol.xdist_files import Activity, ActivityRecord, ProcessCollection, ProcessSettings

_PR_SET_PDEATHSIG = 1


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, None]:
    """Start recording before any of the project's code is imported. The controller process is left alone."""
    if worker_id := os.environ.get("PYTEST_XDIST_WORKER"):
        os.setpgid(0, 0)  # so that the session can kill this process together with its children
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        session_directory = Path(os.environ.pop(xdist_files.SESSION_DIRECTORY_VARIABLE))
        early_config.pluginmanager.register(_ActivityRecorder(session_directory / worker_id))
        options = early_config.known_args_namespace
        if getattr(options, "capture", "") == "no":
            options.capture = "fd"  # with -s, the output would be lost
    yield


class _ActivityRecorder:
    """Applies the process's settings, and records its collection and current activity in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._settings = decode_line(ProcessSettings, (directory / xdist_files.SETTINGS_FILE).read_bytes())
        self._file_paths = frozenset(self._settings.file_paths)
        self._activity_descriptor = os.open(directory / xdist_files.ACTIVITY_FILE, os.O_WRONLY | os.O_CREAT)
        self._stack_descriptor = os.open(directory / xdist_files.STACK_FILE, os.O_WRONLY | os.O_CREAT)
        self._sequence_numbers = itertools.count()
        self._collect_reports: list[JsonObject] = []
        self._output_descriptors: list[int] = []
        (directory / xdist_files.PID_FILE).write_bytes(encode_line(os.getpid()))
        self._record_activity(Activity.START)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.option.loadgroup = False  # older versions of xdist would add the group to the node id
        if not self._settings.should_apply_maxfail:
            session.config.option.maxfail = 0
        # Importing TVM installs its own crash handler. faulthandler is enabled again after the collection,
        # so that it runs first and then passes the signal on to TVM's.
        faulthandler.disable()
        faulthandler.register(xdist_files.DUMP_STACK_SIGNAL, self._stack_descriptor)
        if capture_manager := session.config.pluginmanager.getplugin("capturemanager"):
            capture_manager.resume_global_capture()
            self._output_descriptors = [os.dup(1), os.dup(2)]
            capture_manager.suspend_global_capture()

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Ignore the files that the settings do not list. None leaves the decision to other plugins."""
        if not self._file_paths or not collection_path.is_file() or collection_path.name == "__init__.py":
            return None
        return None if str(collection_path) in self._file_paths else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if collector.nodeid in self._settings.crashing_collector_ids:
            return pytest.CollectReport(collector.nodeid, "failed", "collecting it ends the process", [])
        return None

    @pytest.hookimpl(hookwrapper=True, specname="pytest_make_collect_report")
    def pytest_record_collector(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._record_activity(Activity.COLLECT, collector.nodeid)
        yield
        self._record_activity(Activity.START)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collect_reports.append(report._to_json())

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # pytest calls this hook from a `finally` clause, so a rejected argument is the current exception.
        error = sys.exc_info()[1]
        collection = ProcessCollection(
            tests=[self._describe_test(item) for item in session.items],
            collect_reports=self._collect_reports,
            usage_error="; ".join(error.args) if isinstance(error, pytest.UsageError) else "",
            has_gpu=self._settings.needs_gpu and _has_cuda_device(),
            output_descriptors=self._output_descriptors,
        )
        (self._directory / xdist_files.COLLECTION_FILE).write_bytes(encode_line(collection))
        faulthandler.enable(self._stack_descriptor)
        self._record_activity(Activity.IDLE)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._record_activity(Activity.SETUP, item.nodeid)
        hook_result = yield
        if hook_result.excinfo:  # as from `pytest.exit`; the activity stays, so the test gets the error
            (self._directory / xdist_files.INTERRUPTED_FILE).touch()
        else:
            self._record_activity(Activity.IDLE)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._record_activity(Activity.CALL, item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        self._record_activity(Activity.TEARDOWN, item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if not (self._directory / xdist_files.INTERRUPTED_FILE).exists():
            self._record_activity(Activity.FINISH)

    def _record_activity(self, activity: Activity, node_id: str = "") -> None:
        record = ActivityRecord(next(self._sequence_numbers), activity, node_id)
        pwrite(self._activity_descriptor, encode_line(record), 0)

    def _describe_test(self, item: pytest.Item) -> CollectedTest:
        return CollectedTest(
            _get_node_id(item),
            needs_gpu=item.get_closest_marker("gpu") is not None,
            group_name=self._get_group_name(item),
        )

    def _get_group_name(self, item: pytest.Item) -> str | None:
        """Name the group of tests that xdist would keep in one process with `item`."""
        marker_names = {
            str(marker.args[0] if marker.args else marker.kwargs.get("name", "default"))
            for marker in item.iter_markers("xdist_group")
        }
        if marker_names:
            return "@" + "_".join(sorted(marker_names))
        if self._settings.dist_mode == "loadfile":
            return item.nodeid.partition("::")[0]
        if self._settings.dist_mode == "loadscope" and item.parent:
            return item.parent.nodeid
        return None


def _get_node_id(item: pytest.Item) -> str:
    """Return pytest's node id, with the file's whole relative path, which it omits outside the rootdir."""
    root = item.config.rootpath
    if item.path.is_relative_to(root):
        return item.nodeid
    test_name = item.nodeid.partition("::")[2]
    return f"{os.path.relpath(item.path, root)}::{test_name}"


def _has_cuda_device() -> bool:
    import tvm

    return bool(tvm.cuda(0).exist)
