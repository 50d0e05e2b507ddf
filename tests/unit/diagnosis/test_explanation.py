"""What `explain` concludes from the outcomes of its tasks."""

import gzip
from dataclasses import replace

import pytest

from tests.support.fake_executor import (
    LLVM_TARGET,
    answer_build,
    answer_execute,
    answer_pairs,
    create_workload,
)
from tvmci.diagnosis.explanation import explain_job
from tvmci.model.job import Pipeline
from tvmci_worker.protocol.build_tasks import TraceStep
from tvmci_worker.protocol.diagnosis_tasks import EvaluateIntermediatesResponse, GraphNode, InterpretResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import TaskFailure, TaskProgress
from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.protocol.json_codec import encode_line
from tvmci_worker.protocol.pair_tasks import KernelSamples, ProcessSamples
from tvmci_worker.protocol.program_tasks import KernelProfile, ProfileResponse
from tvmci_worker.protocol.resources import Board, ResourceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskOutcome

BASE = "0.1.0"
HEAD = "0.9.0"
MISMATCH = TaskFailure(Status.MISMATCH, "output differs", Phase.CHECK)
CRASH = TaskFailure(Status.CRASH, "it died", Phase.RUN)
PYTHON_WORKLOAD = create_workload(kind="python")


@pytest.fixture
def explain(executor, clock, create_rerunner, tmp_path):
    """Explains a job with the given fields. Its traces differ between toolchains from the pass `Fuse` on."""

    def answer_trace(task):
        name = task.toolchain.name
        steps = [
            TraceStep("importer", 0.5, {"matmul": "def matmul(x):\n    return x"}),
            TraceStep("Idle", 0),
            TraceStep("Fuse", 2, {"matmul": f"def matmul(x):\n    return x * {2 if name == HEAD else 1}"}),
        ]
        path = tmp_path / f"steps-{name}"
        path.write_bytes(gzip.compress(encode_line(steps)))
        executor.register_blob(path.name, str(path))
        return TaskOutcome(response=EmptyResponse(), blobs={"steps": path.name})

    executor.set_handler(TaskKind.TRACE, answer_trace)
    return lambda **fields: clock.run(explain_job(create_rerunner(**fields)))


def test_a_passing_job_gets_the_time_of_each_pass_and_kernel(executor, explain):
    kernels = [KernelProfile("add", 4, 0.001), KernelProfile("matmul", 1, 0.012)]
    executor.set_handler(TaskKind.PROFILE, lambda task: ProfileResponse(kernels))
    explanation = explain(pipeline=Pipeline("compiled", exec_mode="compiled"))
    assert list(explanation.pass_times_s.items()) == [("Fuse", 2), ("importer", 0.5)]
    assert (
        explanation.summary
        == "Building takes 2.5 s, and longest in Fuse. Its kernels take 16 ms, 75% of it in matmul."
    )
    [task] = executor.list_tasks(TaskKind.PROFILE)
    assert (task.resources.exclusive, task.request.program.pipeline.exec_mode) == (True, "bytecode")


def test_a_slowdown_names_its_kernel_and_pass(executor, explain):
    def answer_kernel_pairs(task):
        matmul_s = 0.003 if task.toolchain.name == HEAD else 0.001
        kernels = {"m": KernelSamples("matmul", 1, [matmul_s]), "a": KernelSamples("add", 1, [0.001])}
        outcome = answer_pairs(task)
        pairs = [ProcessSamples(kernels=kernels)] * len(outcome.response.pairs)
        return replace(outcome, response=replace(outcome.response, pairs=pairs))

    executor.set_handler(TaskKind.MEASURE_PAIRS, answer_kernel_pairs)
    explanation = explain(base=BASE)
    assert (explanation.kernel, explanation.stage, explanation.toolchains) == ("matmul", "Fuse", [BASE, HEAD])
    assert [diff.function for diff in explanation.diffs] == ["matmul"]
    assert explanation.summary == (
        "The kernel matmul is x3, which adds 2 ms, or 100.0% of all the kernels' time. "
        "The IR first differs after Fuse."
    )


def test_kernels_that_cannot_be_timed_still_leave_the_stage(executor, explain):
    executor.set_handler(TaskKind.BUILD, lambda task: answer_build(task, "same"))
    executor.set_handler(TaskKind.MEASURE_PAIRS, lambda task: CRASH)
    explanation = explain(base=BASE)
    assert explanation.stage == "the runtime"
    assert explanation.summary.startswith(
        "Its kernels could not be timed: it died. Both sides build the same"
    )


@pytest.mark.parametrize(
    ("progress", "stage", "operator", "location"),
    [
        (TaskProgress(), "importer", None, "the importer"),
        (
            TaskProgress(stage="importer", operator="Det"),
            "importer",
            "Det",
            "the importer, at the operator Det",
        ),
        (TaskProgress(stage="Explode (twice)"), "Explode (twice)", None, "Explode (twice)"),
        (TaskProgress(stage="sequential"), "sequential", None, "the pipeline"),
    ],
)
def test_a_failed_build_is_located_by_its_progress(executor, explain, progress, stage, operator, location):
    executor.set_handler(TaskKind.BUILD, lambda task: CRASH)
    executor.set_handler(TaskKind.TRACE, lambda task: replace(CRASH, progress=progress))
    explanation = explain(base=BASE)
    assert (explanation.stage, explanation.operator) == (stage, operator)
    assert explanation.summary == f"It ends as crash in {location}: it died"
    assert explanation.toolchains == [HEAD]  # the base fails too


def test_a_linker_error_is_told_from_a_build_that_failed_by_chance(executor, explain):
    board_target = replace(LLVM_TARGET, board=Board("tracker:1", "pi", linker=["arm-gcc"]))
    executor.set_handler(TaskKind.LINK, lambda task: TaskFailure(Status.ERROR, "no symbol", Phase.COMPILE))
    assert explain(target=board_target).stage == "the linker"
    executor.set_handler(TaskKind.BUILD, lambda task: CRASH)
    assert explain(target=board_target).summary == "It was crash, and a second build succeeded."


def test_a_crash_is_located_on_the_data_set_that_caused_it(executor, explain):
    executor.set_handler(
        TaskKind.EXECUTE, lambda task: replace(CRASH, progress=TaskProgress(data_set_index=2))
    )
    executor.set_handler(
        TaskKind.PROFILE, lambda task: replace(CRASH, progress=TaskProgress(kernel="divide"))
    )
    assert explain().kernel == "divide"
    assert executor.list_tasks(TaskKind.PROFILE)[0].request.data_set_index == 2


def test_an_invalid_workload_is_not_built(explain):
    summary = explain(workload=create_workload(read_error="not a model")).summary
    assert summary == "It is invalid before any build: not a model"


def test_a_job_that_cannot_run_has_no_explanation(explain):
    with pytest.raises(InfrastructureError, match="model is unschedulable"):
        explain(target=replace(LLVM_TARGET, resources=ResourceRequest(arch="aarch64")))


def test_a_model_that_cannot_be_reduced_has_no_operator_to_blame(executor, explain):
    executor.set_handler(TaskKind.EXECUTE, lambda task: MISMATCH)
    executor.set_handler(TaskKind.EVALUATE_INTERMEDIATES, lambda task: TaskFailure(Status.ERROR, "too large"))
    assert explain().summary == "No operator is to blame: cannot take the model apart: too large. "


def test_a_mismatch_is_blamed_on_the_pass_without_which_it_passes(executor, explain):
    def execute_wrongly_with_fusion(task):
        return answer_execute(task) if "Fuse" in task.request.program.pipeline.skip else MISMATCH

    prepared = TaskOutcome(response=PrepareResponse(), blobs={"inputs": "inputs", "expected": "expected"})
    executor.set_handler(TaskKind.PREPARE, lambda task: prepared)
    executor.set_handler(TaskKind.EXECUTE, execute_wrongly_with_fusion)
    assert explain(workload=PYTHON_WORKLOAD).stage == "Fuse"


@pytest.mark.parametrize(
    ("answer", "stage", "summary_end"),
    [
        (InterpretResponse(True, ["nn.conv2d"]), "LegalizeOps or later", "cannot be left out."),
        (InterpretResponse(False, []), "importer", "already wrong when NumPy evaluates it."),
        (InterpretResponse(False, ["nn.conv2d"]), None, "how TVM lowers nn.conv2d."),
        (TaskFailure(Status.UNSUPPORTED), None, "how TVM lowers its operators."),
    ],
)
def test_numpy_tells_the_importer_from_legalization(executor, explain, answer, stage, summary_end):
    graph = EvaluateIntermediatesResponse([GraphNode("Conv", "", ["y"], [])])
    subgraph = TaskOutcome(response=EmptyResponse(), blobs={"model": "subgraph"})
    executor.set_handler(TaskKind.EXECUTE, lambda task: MISMATCH)
    executor.set_handler(TaskKind.EVALUATE_INTERMEDIATES, lambda task: graph)
    executor.set_handler(TaskKind.EXTRACT_SUBGRAPH, lambda task: subgraph)
    executor.set_handler(TaskKind.INTERPRET, lambda task: answer)
    explanation = explain()
    assert (explanation.operator, explanation.stage) == ("Conv -> y", stage)
    assert explanation.summary.endswith(summary_end)
