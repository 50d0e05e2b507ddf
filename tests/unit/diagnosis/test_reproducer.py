"""The files of a reproducer, and whether its script ended as the job did."""

import ast
import builtins
from dataclasses import replace

import pytest

from tests.support.fake_executor import LLVM_TARGET, answer_execute, answer_prepare, create_workload
from tests.support.records import TOOLCHAIN_INFO, create_result
from tvmci.diagnosis.reproducer import create_reproducer, is_faithful
from tvmci.model.diagnosis import Diagnosis, Explanation, IrDiff
from tvmci.model.job import Pipeline
from tvmci.model.result import ResultId
from tvmci_worker.protocol.diagnosis_tasks import ExportValuesResponse
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.resources import Board
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse, TaskKind, TaskOutcome
from tvmci_worker.protocol.toolchain_tasks import PassContextOptions, PipelineResolution, ResolveResponse

HEAD = "0.9.0"
CRASH = TaskFailure(Status.CRASH, "it died in ```a fence```", Phase.RUN)
CUSTOM_PIPELINE = Pipeline(
    "custom",
    passes=[{"name": "FuseOps", "fuse_opt_level": 2}, {"name": "DispatchSortScan"}],
    skip=["FoldConstant"],
    imports=["kernels"],
    function="lowering:lower",
    args={"level": 1},
    opt_level=3,
    database="db",
    dlight=[{"name": "gpu.Matmul"}],
    directory=".",
)


@pytest.fixture
def reproduce(executor, clock, create_rerunner):
    """Creates the reproducer of a job with the given fields, which crashes on the head."""

    async def run_and_reproduce(rerunner, explanation):
        toolchains = rerunner.sources.map_values(
            lambda source: replace(TOOLCHAIN_INFO, version=source.name, lock={"onnx": "1.2", "torch": "2.0"})
        )
        diagnosis = Diagnosis(ResultId(1, 1), explanation=explanation)
        finished = await rerunner.run_jobs()
        return await create_reproducer(
            rerunner, finished, toolchains=toolchains, slower_pair=None, diagnosis=diagnosis
        )

    exported = ExportValuesResponse(['data["input_0"]'], ['check_output(outputs, data["expected"], 0, 0)'])
    resolved = ResolveResponse([], [PipelineResolution(PassContextOptions(3, {}))])
    executor.register_blob("npz", "/cache/npz")
    executor.set_handler(
        TaskKind.EXECUTE, lambda task: CRASH if task.toolchain.name == HEAD else answer_execute(task)
    )
    executor.set_handler(
        TaskKind.EXPORT_VALUES, lambda task: TaskOutcome(response=exported, blobs={"data": "npz"})
    )
    executor.set_handler(TaskKind.RESOLVE, lambda task: resolved)
    executor.set_handler(
        TaskKind.RUN_REPRODUCER, lambda task: CRASH if task.toolchain.name == HEAD else EmptyResponse()
    )
    return lambda explanation=None, **fields: clock.run(
        run_and_reproduce(create_rerunner(**fields), explanation)
    )


def test_the_script_runs_on_both_toolchains_and_the_report_has_the_diagnosis(reproduce):
    diff = IrDiff(function="matmul", after_pass="Fuse", text="-a\n+b")
    explanation = Explanation(toolchains=["0.1.0", HEAD], summary="It is matmul.", diffs=[diff])
    reproducer, files = reproduce(explanation, base="0.1.0")
    assert reproducer.is_faithful
    assert reproducer.outcomes == {"0.1.0": "passes", HEAD: f"fails: {CRASH.message}"}
    assert set(files.blob_digests) == {"workload/model.onnx", "data.npz"}
    assert files.texts["requirements.txt"] == "onnx==1.2\n"
    report = files.texts["report.md"]
    assert "and matches the onnxruntime outputs. It does on TVM `0.1.0`." in report
    assert f"````text\n{CRASH.message}\n````" in report
    assert "`matmul`, after `Fuse`, from `0.1.0` to `0.9.0`:\n\n```diff\n-a\n+b\n```" in report


@pytest.mark.parametrize("pipeline", [Pipeline("default"), CUSTOM_PIPELINE], ids=["default", "custom"])
@pytest.mark.parametrize(
    ("workload", "is_pytorch"),
    [
        (create_workload(dims={"n": 2}), False),
        (create_workload(kind="pt2"), False),
        (create_workload(kind="python"), False),
        (create_workload(kind="python"), True),
        (create_workload(kind="python", call_names=["decode"], call_name="decode"), False),
    ],
    ids=["onnx", "pt2", "python", "pytorch", "calls"],
)
def test_every_form_of_the_script_defines_the_names_that_it_uses(
    executor, reproduce, workload, is_pytorch, pipeline
):
    executor.set_handler(TaskKind.PREPARE, lambda task: answer_prepare(task, is_pytorch=is_pytorch))
    _, files = reproduce(workload=workload, pipeline=pipeline)
    script = files.texts["repro.py"]
    assert list_undefined_names(script) == set()
    assert "tvmci" not in script


def list_undefined_names(source):
    used_names = set()
    defined_names = {*vars(builtins), "__file__"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            (used_names if isinstance(node.ctx, ast.Load) else defined_names).add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined_names.add(node.name)
        elif isinstance(node, ast.arg):
            defined_names.add(node.arg)
        elif isinstance(node, ast.alias):
            defined_names.add(node.asname or node.name.partition(".")[0])
    return used_names - defined_names


def test_a_job_that_ran_on_a_board_has_no_reproducer(reproduce):
    with pytest.raises(UsageError, match="runs on one machine"):
        reproduce(target=replace(LLVM_TARGET, board=Board("tracker:1", "pi")))


@pytest.mark.parametrize(
    ("status", "script_failure", "log", "expected"),
    [
        (Status.PASS, None, "", True),
        (Status.PASS, CRASH, "", False),
        (Status.CRASH, None, "", False),
        (Status.OUT_OF_MEMORY, CRASH, "", True),
        (Status.CRASH, TaskFailure(Status.ERROR, "ValueError: no kernel"), "", False),
        (Status.MISMATCH, TaskFailure(Status.ERROR, "AssertionError: Not equal"), "", True),
        (Status.MISMATCH, TaskFailure(Status.ERROR, "NameError: x"), "", False),
        (Status.TIMEOUT, CRASH, "Timeout (0:00:05)!", True),
        (Status.TIMEOUT, CRASH, "", False),
        (Status.ERROR, TaskFailure(Status.ERROR, "ValueError: no kernel"), "", True),
        (Status.ERROR, TaskFailure(Status.ERROR, "ImportError: onnx"), "", False),
    ],
)
def test_a_script_is_faithful_if_it_ends_as_the_job_did(status, script_failure, log, expected):
    result = create_result(status=status, message="in data set 1, ValueError: no kernel")
    response = None if script_failure else EmptyResponse()
    assert is_faithful(result, TaskOutcome(response=response, failure=script_failure, log=log)) is expected
