"""One workload job: which tasks its stages create, and the result that their outcomes amount to."""

from dataclasses import replace

import pytest

from tests.support.fake_executor import (
    LATENCY_S,
    LLVM_TARGET,
    answer_prepare,
    create_context,
    create_job,
    create_settings,
    create_toolchain,
    create_workload,
)
from tvmci.execution.workload_runner import WorkloadJobRunner
from tvmci.model.job import Pipeline
from tvmci.model.result import FailureReason
from tvmci.model.side import BySide
from tvmci_worker.protocol.checking import CheckReport, Mismatch, MismatchKind
from tvmci_worker.protocol.failure import PassReport, TaskFailure, TaskProgress
from tvmci_worker.protocol.input_tasks import ExpectedCall, PrepareResponse, ReferenceEngine
from tvmci_worker.protocol.program_tasks import ExecuteResponse
from tvmci_worker.protocol.resources import Board, ResourceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import CachePolicy, EmptyResponse, TaskKind, TaskOutcome
from tvmci_worker.protocol.timing import LatencySamples, TimingMetadata

ARM_TARGET = replace(LLVM_TARGET, resources=ResourceRequest(arch="aarch64"))
BOARD_TARGET = replace(ARM_TARGET, board=Board("tracker:1", "pi", linker=["arm-gcc"]))
PYTHON_WORKLOAD = create_workload(kind="python")
SEGFAULT = TaskFailure(Status.CRASH, "it died", Phase.RUN, signal="SIGSEGV")


@pytest.fixture
def run_job(executor, clock):
    """Runs a job with the given fields, and returns its result."""
    runner = WorkloadJobRunner(create_context(executor, clock), BySide(head=create_toolchain()))
    return lambda **fields: clock.run(runner.run_job(7, BySide(head=create_job(**fields)))).head.result


def list_kinds(executor):
    return [task.kind.value for task in executor.tasks]


def reject_inputs_in_onnxruntime(task):
    if task.request.engine is ReferenceEngine.ONNXRUNTIME:
        return TaskFailure(Status.ERROR, "node 3. Status Message: bad index\nmore", inputs_rejected=True)
    return TaskOutcome(response=EmptyResponse(), blobs={"expected": "evaluated"})


def test_a_passing_job_goes_through_every_stage(executor, run_job):
    executor.set_handler(TaskKind.PREPARE, lambda task: answer_prepare(task, operators=["Neg"]))
    result = run_job()
    assert list_kinds(executor) == ["prepare", "build", "reference", "execute", "measure"]
    assert (str(result.id), result.status, result.attempt_count, result.worker) == (
        "7-1",
        "pass",
        1,
        "worker",
    )
    assert (result.message, result.cause, result.phase, result.reason) == ("", None, None, None)
    assert (result.reference, result.operators, result.passes) == ("onnxruntime", ["Neg"], ["LegalizeOps"])
    assert result.phases_s == {"import": 1, "compile": 2, "run": 0.5, "measure": 1}
    assert (result.peak_bytes, result.artifact_bytes, result.latency.median_s) == (300, 100, LATENCY_S)


def test_timing_is_exclusive_on_the_worker_that_checked(executor, run_job):
    run_job(settings=create_settings(thread_count=2))
    [task] = executor.list_tasks(TaskKind.MEASURE)
    assert (task.resources.exclusive, task.resources.worker, task.resources.threads) == (True, "worker", 2)
    assert task.limits.timeout_s == 10 + 3 * 0.5


def test_only_tvms_tasks_have_a_toolchain_and_executions_are_never_cached(executor, run_job):
    run_job(settings=create_settings(use_cache=False))
    assert {task.kind.value: (bool(task.toolchain), task.cache_policy) for task in executor.tasks} == {
        "prepare": (False, CachePolicy.REUSE),
        "build": (True, CachePolicy.REFRESH),
        "reference": (False, CachePolicy.REUSE),
        "execute": (True, CachePolicy.NEVER),
        "measure": (True, CachePolicy.NEVER),
    }


def test_symbolic_jobs_that_differ_only_in_their_inputs_share_a_build(executor, run_job):
    run_job(workload=create_workload(dims={"n": 1}, is_symbolic=True, seed=1))
    run_job(workload=create_workload(dims={"n": 8}, is_symbolic=True, seed=2))
    first, second = executor.list_tasks(TaskKind.BUILD)
    assert (first.request, first.blobs) == (second.request, second.blobs)


@pytest.mark.parametrize(
    ("fields", "shares_process"),
    [
        ({}, True),
        ({"workload": create_workload(dims={"n": 1}, is_symbolic=True)}, False),
        ({"workload": PYTHON_WORKLOAD}, False),
        ({"pipeline": Pipeline("own", function="passes:lower")}, False),
        ({"pipeline": Pipeline("tuned", database="db")}, False),
    ],
)
def test_only_a_static_build_without_user_code_shares_a_process(executor, run_job, fields, shares_process):
    executor.set_handler(TaskKind.PREPARE, lambda task: answer_prepare(task, is_static=True))
    run_job(**fields)
    assert executor.list_tasks(TaskKind.BUILD)[0].shares_process is shares_process


def test_a_build_only_job_needs_no_matching_hardware(executor, run_job):
    assert run_job(target=replace(ARM_TARGET, is_build_only=True)).status is Status.BUILT
    assert list_kinds(executor) == ["prepare", "build"]


def test_an_unreadable_workload_runs_no_task(executor, run_job):
    result = run_job(workload=create_workload(read_error="not a model"))
    assert (result.status, result.phase, result.message) == (Status.INVALID, Phase.IMPORT, "not a model")
    assert (result.worker, result.peak_bytes, executor.tasks) == (None, None, [])


@pytest.mark.parametrize(
    ("fields", "reason", "message_end"),
    [
        ({"target": ARM_TARGET}, FailureReason.MISSING_HARDWARE, "is x86_64 Linux"),
        (
            {"target": replace(ARM_TARGET, board=Board("tracker:1", "pi"))},
            FailureReason.MISSING_HARDWARE,
            "; name the board's `linker`",
        ),
        (
            {"target": BOARD_TARGET, "settings": create_settings(worker_labels=("lab",))},
            None,
            "the label lab",
        ),
    ],
)
def test_an_unschedulable_job_has_its_reason(run_job, fields, reason, message_end):
    result = run_job(**fields)
    assert (result.status, result.reason) == (Status.UNSCHEDULABLE, reason)
    assert result.message.endswith(message_end)


@pytest.mark.parametrize(
    ("kind", "phase", "task_status", "status", "prefix"),
    [
        (
            "onnx",
            Phase.IMPORT,
            Status.CRASH,
            Status.INVALID,
            "while tvmci read the model and made its inputs: ",
        ),
        ("python", Phase.CHECK, Status.TIMEOUT, Status.TIMEOUT, "while its reference ran: "),
        ("python", Phase.IMPORT, Status.CRASH, Status.CRASH, ""),
        ("onnx", Phase.IMPORT, Status.INVALID, Status.INVALID, ""),
    ],
)
def test_a_death_outside_tvm_is_not_blamed_on_it(executor, run_job, kind, phase, task_status, status, prefix):
    executor.set_handler(TaskKind.PREPARE, lambda task: TaskFailure(task_status, "it ended", phase))
    result = run_job(workload=create_workload(kind=kind))
    assert (result.status, result.message) == (status, f"{prefix}it ended")
    assert list_kinds(executor) == ["prepare"]


def test_a_failed_build_keeps_its_passes_and_suggests_sizes(executor, run_job):
    failure = TaskFailure(Status.ERROR, "no size 12", Phase.COMPILE, pass_report=PassReport(passes=["Fuse"]))
    executor.set_handler(TaskKind.PREPARE, lambda task: answer_prepare(task, unsized_dims=["n", "m"]))
    executor.set_handler(TaskKind.BUILD, lambda task: failure)
    result = run_job()
    assert result.message == "no size 12\n--dim can size what was left symbolic: n, m"
    assert (result.cause, result.passes, result.artifact) == ("no size _", ["Fuse"], None)
    assert list_kinds(executor) == ["prepare", "build"]


def test_a_board_job_is_linked_and_timed_in_one_session(executor, run_job):
    response = ExecuteResponse(CheckReport(), LatencySamples([2.0], TimingMetadata(threads=1, board="pi:1")))
    executor.set_handler(TaskKind.EXECUTE, lambda task: response)
    result = run_job(target=BOARD_TARGET)
    assert list_kinds(executor) == ["prepare", "build", "link", "reference", "execute"]
    assert executor.tasks[-1].request.also_measure
    assert executor.tasks[-1].blobs["artifact"] == result.artifact == "linked"
    assert (result.artifact_bytes, result.phases_s["compile"], result.latency.samples_s) == (150, 2.25, [2.0])


def test_a_linker_error_has_its_reason(executor, run_job):
    executor.set_handler(TaskKind.LINK, lambda task: TaskFailure(Status.ERROR, "no symbol", Phase.COMPILE))
    result = run_job(target=BOARD_TARGET)
    assert (result.status, result.reason, result.artifact) == (Status.ERROR, FailureReason.LINK_FAILED, None)


def test_a_mismatch_keeps_its_report_and_is_not_timed(executor, run_job):
    mismatch = Mismatch("output", MismatchKind.VALUES, "in data set 2, output differs")
    failure = TaskFailure(
        Status.MISMATCH,
        mismatch.message,
        Phase.CHECK,
        progress=TaskProgress(data_set_index=2),
        check_report=CheckReport([mismatch], max_abs_error=3.0),
    )
    executor.set_handler(TaskKind.EXECUTE, lambda task: failure)
    result = run_job()
    assert (result.message, result.data_set_index, result.cause) == (mismatch.message, 2, "values are wrong")
    assert (result.mismatches, result.max_abs_error, result.latency) == ([mismatch.to_json()], 3.0, None)


@pytest.mark.parametrize(
    ("index", "message", "stored_index"), [(0, "it died", None), (1, "in data set 1, it died", 1)]
)
def test_a_crash_names_a_later_data_set(executor, run_job, index, message, stored_index):
    failure = replace(SEGFAULT, progress=TaskProgress(data_set_index=index))
    executor.set_handler(TaskKind.EXECUTE, lambda task: failure)
    result = run_job()
    assert (result.message, result.data_set_index) == (message, stored_index)


def test_a_failure_while_timing_replaces_the_pass(executor, run_job):
    executor.set_handler(TaskKind.MEASURE, lambda task: replace(SEGFAULT, phase=Phase.MEASURE))
    result = run_job()
    assert (result.status, result.phase, result.latency) == (Status.CRASH, Phase.MEASURE, None)
    assert result.max_abs_error == 0


def test_the_evaluator_is_the_second_reference(executor, run_job):
    executor.set_handler(TaskKind.REFERENCE, reject_inputs_in_onnxruntime)
    result = run_job()
    assert (result.status, result.reference) == (Status.PASS, "evaluator")


def test_without_any_reference_a_job_is_unchecked_and_still_timed(executor, run_job):
    executor.set_handler(TaskKind.REFERENCE, lambda task: TaskFailure(Status.UNSUPPORTED, "no kernel\nmore"))
    result = run_job()
    assert (result.status, result.reference, result.latency.median_s) == (Status.UNCHECKED, None, LATENCY_S)
    assert result.message == (
        "no reference could run it (onnxruntime: no kernel; onnx's reference evaluator: no kernel)"
    )


def test_a_check_that_proves_little_is_unchecked(executor, run_job):
    response = ExecuteResponse(CheckReport(unchecked_reason="Dropout is random"))
    executor.set_handler(TaskKind.EXECUTE, lambda task: response)
    result = run_job(settings=create_settings(should_measure=False))
    assert (result.status, result.message, result.latency) == (Status.UNCHECKED, "Dropout is random", None)


@pytest.mark.parametrize(
    ("has_generated_inputs", "status", "signal", "message"),
    [
        (False, Status.CRASH, "SIGSEGV", "it died\nonnxruntime refuses these inputs too: bad index"),
        (True, Status.INVALID, None, "the inputs do not suit the model; supply `inputs` that do\nbad index"),
    ],
)
def test_inputs_that_onnxruntime_rejects_excuse_a_crash_only_if_generated(
    executor, run_job, has_generated_inputs, status, signal, message
):
    executor.set_handler(
        TaskKind.PREPARE, lambda task: answer_prepare(task, has_generated_inputs=has_generated_inputs)
    )
    executor.set_handler(TaskKind.REFERENCE, reject_inputs_in_onnxruntime)
    executor.set_handler(TaskKind.EXECUTE, lambda task: SEGFAULT)
    result = run_job()
    assert (result.status, result.signal, result.message) == (status, signal, message)


def test_each_call_of_a_stateful_model_is_checked_against_its_own_values(executor, run_job):
    prepared = TaskOutcome(
        response=PrepareResponse(entry=None, expected_calls={"decode": ExpectedCall("expected1", 3)}),
        blobs={"inputs": "weights", "expected1": "decoded"},
    )
    executor.set_handler(TaskKind.PREPARE, lambda task: prepared)
    workload = replace(PYTHON_WORKLOAD, call_names=["prefill", "decode"])

    assert run_job(workload=replace(workload, call_name="decode")).reference == "stored"
    [task] = executor.list_tasks(TaskKind.EXECUTE)
    assert (task.request.program.function, task.blobs["expected"]) == ("decode", "decoded")
    assert "workload/model.py" in task.blobs
    unchecked = run_job(workload=replace(workload, call_name="prefill"))
    assert unchecked.message == "the file defines no `expected` for this call"
