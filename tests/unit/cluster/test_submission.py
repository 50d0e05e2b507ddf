"""What a client sends to the head, and the responses that it gets back."""

import hashlib
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tests.support.fake_executor import create_settings, create_source, create_workload
from tests.support.samples import write_file
from tvmci.backends.cluster import ClusterBackend
from tvmci.cluster.submission import create_request, create_submission, decode_submission, encode_submission
from tvmci.cluster.uploads import make_install_spec_portable, upload_submission_files
from tvmci.cluster.wire_format import decode_message, encode_message
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.diagnosis import DiagnosisCommand, DiagnosisRequest
from tvmci.model.job import JobKey, Pipeline
from tvmci.model.nightly import NightlyOptions, Webhook
from tvmci.model.result import Latency, Result, ResultId
from tvmci.model.run import Run, RunState
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainInfo, ToolchainSpec
from tvmci.planning.run_spec import KnownFailure, RunSpec, WorkloadEntry
from tvmci.workflows.requests import DiagnoseRequest, NightlyRequest, ResumeRequest, RunRequest
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.target_parser import parse_target
from tvmci_worker.protocol.toolchain import UPLOADED_WHEEL_PATTERN, InstallSpec

UNDECODABLE_NAME = "mod\udce8le 'x'"
SOURCES = BySide(base=create_source("0.26.0"), head=create_source("0.27.0"))
NIGHTLY_OPTIONS = NightlyOptions(
    track="main",
    backfill_count=2,
    revisions=["v1"],
    interval_s=0,
    threshold=0.02,
    budget_s=None,
    measures_all_builds=True,
    repeat_args=["suite"],
    timing_args=[],
    webhook=Webhook("https://example.org/hook", ""),
)


def create_spec(workload_paths=None, pipeline_paths=None):
    entry = WorkloadEntry(
        workload=replace(create_workload(UNDECODABLE_NAME), paths=workload_paths or {}),
        settings=create_settings(rtol=0.5, worker_labels=("big",)),
        target_keys=["key"],
        pipeline_names=["mine"],
        known_failures=[KnownFailure("llvm", "mine", Status.CRASH)],
    )
    pipeline = Pipeline("mine", digests={"pipeline/p.py": "digest of p"}, paths=pipeline_paths or {})
    return RunSpec(
        title="suite",
        entries=[entry],
        targets={"key": parse_target({"kind": "llvm", "num-cores": 2}, "x")},
        pipelines={"mine": pipeline},
        known_failures_path="",
        job_count=1,
        selected_keys=frozenset([JobKey(UNDECODABLE_NAME, "llvm", "mine")]),
    )


def transmit_request(request):
    return create_request(decode_submission(encode_submission(create_submission(request))))


@pytest.mark.parametrize(
    "original",
    [
        ResumeRequest(max_slot_count=3, sources=SOURCES, run_id=7),
        NightlyRequest(max_slot_count=None, source=SOURCES.head, spec=create_spec(), options=NIGHTLY_OPTIONS),
        DiagnoseRequest(
            max_slot_count=1,
            sources=SOURCES,
            spec=None,
            diagnosis=DiagnosisRequest(DiagnosisCommand.BISECT, ResultId(7, 2)),
        ),
        DiagnoseRequest(
            max_slot_count=1,
            sources=BySide(head=SOURCES.head),
            spec=create_spec(),
            diagnosis=DiagnosisRequest(DiagnosisCommand.REDUCE, None),
        ),
    ],
)
def test_the_driver_decodes_the_request_that_the_client_built(original):
    assert transmit_request(original) == original


def test_a_run_request_arrives_without_the_clients_paths():
    spec = create_spec({"workload/model.onnx": "/client/m.onnx"}, {"pipeline/p.py": "/client/p.py"})
    received = transmit_request(RunRequest(max_slot_count=3, sources=SOURCES, read_spec=lambda: spec))
    assert received.max_slot_count == 3
    assert received.sources == SOURCES
    assert received.read_spec() == create_spec()


@pytest.mark.parametrize(
    "message",
    [
        Run(
            id=7,
            state=RunState.FINISHED,
            title=UNDECODABLE_NAME,
            started_at=datetime(2027, 1, 1, 2, 3, 4, 5, UTC),
            duration_s=1.5,
            job_count=2,
            toolchains=BySide(head=ToolchainInfo("current", "0.27.0", "code", "3.14", {"numpy": "2"})),
            target_names={"llvm": "cpu"},
            known_failures_path="",
        ),
        Result(
            run_id=7,
            job_number=2,
            key=JobKey("mlp", "llvm", "default"),
            toolchain="current",
            status=Status.MISMATCH,
            side=Side.HEAD,
            phase=Phase.CHECK,
            max_abs_error=float("inf"),
            latency=Latency([0.1], {"threads": 1}),
            comparison=Comparison(
                Change(Verdict.SLOWER, 1.1, (1.05, 1.15)),
                build_changes={Metric.COMPILE_TIME: Change(Verdict.SAME)},
            ),
        ),
    ],
)
def test_a_stored_record_reaches_the_client_unchanged(message):
    assert decode_message(type(message), json.loads(encode_message(message))) == message


def test_a_wheel_is_named_by_its_digest(tmp_path):
    wheel_path = str(write_file(tmp_path / "tvm-1-py3-none-any.whl", "bytes"))
    digest = hashlib.sha256(b"bytes").hexdigest()
    portable = make_install_spec_portable(
        InstallSpec("mine", "wheel", wheel_path, packages=["numpy", wheel_path])
    )
    assert portable.wheel_paths == {digest: wheel_path}
    assert portable.spec.packages == ["numpy", portable.spec.source]
    assert UPLOADED_WHEEL_PATTERN.fullmatch(portable.spec.source).groups() == (
        digest,
        "tvm-1-py3-none-any.whl",
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (InstallSpec("mine", "python", "/usr/bin/python3"), "build a wheel"),
        (InstallSpec("mine", "git", "file:///src/tvm"), "push it"),
        (
            InstallSpec("mine", "release", "0.26.0", indexes=["https://example.org", "/wheels"]),
            "needs /wheels",
        ),
        (InstallSpec("mine", "wheel", "/missing/tvm-1-py3-none-any.whl"), "cannot read the wheel"),
    ],
)
def test_a_toolchain_that_needs_a_local_path_is_rejected(spec, message):
    with pytest.raises(UsageError, match=message):
        make_install_spec_portable(spec)


def test_a_local_toolchain_is_rejected_before_any_file_is_read_or_request_sent(monkeypatch):
    monkeypatch.setenv("TVMCI_TOKEN", "a-token-for-tests-only")
    source = replace(SOURCES.head, spec=ToolchainSpec(InstallSpec("mine", "python", "/usr/bin/python3")))
    request = RunRequest(
        max_slot_count=None, sources=BySide(head=source), read_spec=lambda: pytest.fail("the files were read")
    )
    with pytest.raises(UsageError, match="build a wheel"):
        ClusterBackend("head.invalid", is_address_explicit=True).submit_request(request)


class RecordingConnection:
    def __init__(self, present_digests):
        self._present_digests = present_digests
        self.uploaded_paths = []

    def find_missing_blobs(self, store, paths_by_digest):
        return {
            digest: path for digest, path in paths_by_digest.items() if digest not in self._present_digests
        }

    def upload_blobs(self, store, paths_by_digest):
        self.uploaded_paths += paths_by_digest.values()


def test_only_the_files_that_the_head_lacks_are_uploaded():
    write_file("m.onnx", "model")
    spec = create_spec({"workload/model.onnx": "m.onnx"}, {"pipeline/p.py": "p.py"})
    head = RecordingConnection(present_digests={"digest of p"})
    submission = create_submission(RunRequest(max_slot_count=None, sources=SOURCES, read_spec=lambda: spec))
    assert upload_submission_files(head, submission) == submission
    assert head.uploaded_paths == ["m.onnx"]
