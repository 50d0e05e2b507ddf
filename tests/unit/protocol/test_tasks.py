"""Tasks, their outcomes, and the merging of a pair for a board."""

import pickle

import pytest

from tvmci_worker.protocol.build_tasks import DevicePlacement, LinkRequest, LinkResponse
from tvmci_worker.protocol.errors import BlobMissingError
from tvmci_worker.protocol.failure import TaskFailure, TaskProgress
from tvmci_worker.protocol.json_codec import DecodeError, decode, encode_line
from tvmci_worker.protocol.messages import SandboxResult
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import (
    BASE_INDEX,
    HEAD_INDEX,
    MeasurePairsRequest,
    MeasurePairsResponse,
    PairOptions,
    PairOutcome,
    PairSubject,
    PairTask,
    ProcessSamples,
)
from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import CachePolicy, Task, TaskKind, TaskOutcome, decode_outcome
from tvmci_worker.protocol.toolchain import Toolchain
from tvmci_worker.protocol.toolchain_tasks import ProbeRequest
from tvmci_worker.protocol.workload import PipelineDescription, WorkloadDescription, WorkloadKind

LIMITS = Limits(timeout_s=10, memory_bytes=1 << 30)
LINK_REQUEST = LinkRequest(linker=["cc"])


def create_side_task(side_index, name):
    workload = WorkloadDescription(WorkloadKind.ONNX, "m.onnx", ["m.onnx"])
    program = ProgramDescription(workload, PipelineDescription(), DevicePlacement(), function=name)
    options = PairOptions(PairSubject.RUN, max_pair_count=1, budget_s=1, seed=0, max_ratio_spread=0.01)
    request = MeasurePairsRequest(options, side_index, job_timeout_s=10, program=program)
    return Task(request, Toolchain(name, "python"), LIMITS, blobs={"artifact": f"{name}-digest"})


def create_pairs(latency_s):
    return [ProcessSamples(metrics={Metric.LATENCY: [latency_s]})]


@pytest.mark.parametrize(
    "outcome",
    [
        TaskOutcome(response=LinkResponse(7), phases_s={Phase.COMPILE: 0.5}, blobs={"artifact": "digest"}),
        TaskOutcome(
            failure=TaskFailure(Status.CRASH, "killed", Phase.RUN, progress=TaskProgress(kernel="add"))
        ),
    ],
)
def test_an_outcome_survives_the_cache_format(outcome):
    assert decode_outcome(LINK_REQUEST, encode_line(outcome)) == outcome


def test_an_outcome_has_either_a_response_or_a_failure():
    with pytest.raises(ValueError, match="exactly one"):
        TaskOutcome()
    with pytest.raises(ValueError, match="exactly one"):
        TaskOutcome(response=LinkResponse(7), failure=TaskFailure(Status.ERROR))


@pytest.mark.parametrize(
    "fields",
    [
        {"peak_bytes": -1},
        {"peak_bytes": 1 << 63},
        {"phases_s": {"run": float("nan")}},
        {"phases_s": {"run": float("inf")}},
        {"infrastructure_error": "two endings"},
        {"is_cached": True},
    ],
)
def test_a_sandbox_cannot_report_what_the_store_cannot_hold(fields):
    with pytest.raises(DecodeError):
        decode(SandboxResult, {"response": {}, **fields})


def test_a_sandbox_must_give_the_response_of_its_request():
    result = SandboxResult(response={"artifact_bytes": 7})
    assert result.to_outcome(LINK_REQUEST, {}).response == LinkResponse(7)
    with pytest.raises(DecodeError):
        result.to_outcome(ProbeRequest("cuda"), {})


def test_a_derived_task_is_neither_cached_nor_shared():
    task = Task(LINK_REQUEST, None, LIMITS, {"a": "b"}, cache_policy=CachePolicy.REUSE, shares_process=True)
    derived = task.with_request(ProbeRequest("cuda"))
    assert derived == Task(ProbeRequest("cuda"), None, LIMITS, {"a": "b"})
    assert derived.kind is TaskKind.PROBE
    with pytest.raises(TypeError, match="expected a LinkRequest"):
        derived.get_request(LinkRequest)


def test_a_merged_pair_runs_in_the_toolchain_of_the_head_with_the_blobs_of_both():
    merged = PairTask(create_side_task(BASE_INDEX, "old"), create_side_task(HEAD_INDEX, "new")).merge()
    assert merged.toolchain.name == "new"
    assert merged.blobs == {"0/artifact": "old-digest", "1/artifact": "new-digest"}
    assert merged.request.base_program.function == "old"
    assert merged.request.program.function == "new"


def test_a_merged_response_is_split_by_side():
    response = MeasurePairsResponse(create_pairs(2.0), base=MeasurePairsResponse(create_pairs(1.0)))
    outcome = PairOutcome.from_merged(TaskOutcome(response=response))
    assert outcome.base.response == MeasurePairsResponse(create_pairs(1.0))
    assert outcome.head.response == MeasurePairsResponse(create_pairs(2.0))


@pytest.mark.parametrize(
    ("running_side", "expected_statuses"),
    [(BASE_INDEX, [Status.ERROR, None]), (HEAD_INDEX, [None, Status.ERROR]), (None, [None, Status.ERROR])],
)
def test_a_merged_failure_belongs_to_the_running_side(running_side, expected_statuses):
    failure = TaskFailure(Status.ERROR, progress=TaskProgress(side_index=running_side))
    outcome = PairOutcome.from_merged(TaskOutcome(failure=failure))
    assert [side.status for side in outcome.sides] == expected_statuses
    assert not outcome.is_failure_shared


def test_a_missing_blob_error_keeps_its_fields_through_pickling():
    error = BlobMissingError("a" * 64)
    error.worker = "worker-1"
    restored = pickle.loads(pickle.dumps(error))
    assert restored.digest == "a" * 64
    assert restored.worker == "worker-1"
