"""Starting, resuming and diagnosing runs with a real planner and database, and a fake executor."""

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import (
    FakeExecutor,
    answer_build,
    answer_pairs,
    create_context,
    create_job,
    create_settings,
    create_source,
    create_toolchain,
    create_workload,
)
from tests.support.records import TOOLCHAIN_INFO
from tvmci.diagnosis.workflow import diagnose_result
from tvmci.execution import driver
from tvmci.execution.run_driver import RunDriver
from tvmci.execution.workload_runner import WorkloadJobRunner
from tvmci.model.comparison import Change, Comparison, ComparisonKind, ComparisonSpec, Verdict
from tvmci.model.diagnosis import DiagnosisCommand
from tvmci.model.job import DeviceClass, JobKind, Pipeline
from tvmci.model.pytest_project import PytestProject
from tvmci.model.result import Result, ResultId
from tvmci.model.run import Plan, RunState
from tvmci.model.side import BySide, Side
from tvmci.planning.run_spec import RunSpec, WorkloadEntry
from tvmci.store.database import Database
from tvmci.store.diagnoses import read_diagnosis
from tvmci.store.results import read_results
from tvmci.store.run_writer import create_run
from tvmci.store.runs import get_run
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.failure import TaskFailure, TaskProgress
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.target_parser import parse_target
from tvmci_worker.protocol.task import TaskKind

BASE = "0.1.0"
HEAD = "0.2.0"
SOURCES = BySide(base=create_source(BASE), head=create_source(HEAD))
COMPARISON = ComparisonSpec(kind=ComparisonKind.TOOLCHAIN, base=BASE, head=HEAD, threshold=0.02)
PROJECT = PytestProject(
    name="project",
    root="/project",
    cwd="/project",
    args=[],
    snapshot_digest=None,
    targets={},
    retry_count=0,
    timeout_s=10,
    memory_bytes=0,
    thread_count=1,
    worker_labels=[],
    selection_digest="all",
    baseline_run_id=None,
    path_prefix="",
    repeat_args=[],
)


class PassingPytestRunner:
    """Replaces `PytestJobRunner`: collects 30 tests, and passes each."""

    def __init__(self, context, project, *, toolchains, **options):
        self._toolchains = toolchains

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception_info):
        pass

    async def collect_tests(self):
        return {f"test_a.py::test_{index}": DeviceClass.CPU for index in range(30)}

    async def run_jobs(self, run_id, jobs, on_result):
        for sides in jobs:
            on_result(sides, sides.map_values(lambda job: self._create_result(run_id, job)))

    def _create_result(self, run_id, job):
        return Result(
            run_id=run_id,
            job_number=job.number,
            key=job.key,
            toolchain=self._toolchains[job.side].name,
            status=Status.PASS,
            side=job.side,
            peer_number=job.peer_number,
            comparison=Comparison(Change(Verdict.SAME)) if job.side is Side.HEAD else None,
        )


@pytest.fixture
def context(tmp_path):
    with Database(str(tmp_path / "test.db")) as database:
        yield create_context(FakeExecutor(), FakeClock(), database)


def start_comparison(context, workload_names, project=None):
    """Compare BASE with HEAD, and return the run."""
    entries = [
        WorkloadEntry(
            workload=create_workload(name),
            settings=create_settings(),
            target_keys=["llvm"],
            pipeline_names=["default"],
        )
        for name in workload_names
    ]
    spec = RunSpec(
        title="test",
        entries=entries,
        targets={"llvm": parse_target("llvm", "llvm")},
        pipelines={"default": Pipeline("default")},
        known_failures_path="known.toml",
        job_count=2 * len(entries),
        comparison=COMPARISON,
        project=project,
    )
    run_id = context.clock.run(driver.start_run(context, SOURCES, lambda: spec))
    return get_run(context.open_database(), run_id)


def list_results(context, run):
    return list(read_results(context.open_database(), run, with_details=True))


def raise_infrastructure_error(task):
    raise InfrastructureError("no answer")


@pytest.mark.parametrize("project", [None, PROJECT], ids=["without tests", "with tests"])
def test_a_resumed_comparison_shares_its_risk_as_a_fresh_one_does(context, monkeypatch, project):
    def measure_slower_head(task):
        return answer_pairs(task, 0.02 if task.toolchain.name == HEAD else 0.01)

    def lose_second_workload(task):
        return raise_infrastructure_error(task) if task.label == "b" else measure_slower_head(task)

    monkeypatch.setattr("tvmci.execution.pytest_jobs.runner.PytestJobRunner", PassingPytestRunner)
    context.executor.set_handler(TaskKind.MEASURE_PAIRS, lose_second_workload)
    run = start_comparison(context, ["a", "b"], project)
    assert [result.status for result in list_results(context, run)[:4]] == ["pass", "pass", "lost", "lost"]

    context.executor.set_handler(TaskKind.MEASURE_PAIRS, measure_slower_head)
    context.clock.run(driver.resume_run(context, SOURCES, run))
    _, fresh, _, resumed, *_ = list_results(context, run)
    assert resumed.comparison.change.verdict is Verdict.SLOWER
    assert (
        resumed.comparison.change.confidence
        == fresh.comparison.change.confidence
        == pytest.approx(1 - 0.01 / 2)
    )


def test_a_run_is_not_resumed_on_another_tvm(context):
    run = start_comparison(context, ["a"])
    context.executor.code_digests[BASE] = "edited"
    with pytest.raises(UsageError, match="has changed since run 1"):
        context.clock.run(driver.resume_run(context, SOURCES, run))


def test_jobs_that_are_added_during_a_run_are_stored_with_it(context):
    async def add_second_job(run_driver):
        job = create_job(run_driver.next_job_number, workload=create_workload("added"))
        await run_driver.add_jobs([BySide(head=job)])

    database = context.open_database()
    plan = Plan(
        title="test", jobs=[BySide(head=create_job())], target_names={"llvm": "llvm"}, known_failures_path=""
    )
    specs = BySide(head=create_source().spec)
    toolchains = BySide(head=create_toolchain())
    runners = {JobKind.WORKLOAD: WorkloadJobRunner(context, toolchains)}
    with create_run(database, plan, specs, BySide(head=TOOLCHAIN_INFO), context.stopwatch) as writer:
        context.clock.run(
            RunDriver(context, writer, toolchains, runners).drive_run(plan.jobs, add_second_job)
        )
    run = get_run(database, writer.run_id)
    assert (run.state, run.job_count) == (RunState.FINISHED, 2)
    assert {result.workload: result.status for result in list_results(context, run)} == {
        "model": "pass",
        "added": "pass",
    }


def test_a_base_side_is_diagnosed_by_itself(context):
    crash = TaskFailure(Status.CRASH, "it died", Phase.COMPILE, progress=TaskProgress(stage="Explode"))
    context.executor.set_handler(
        TaskKind.BUILD, lambda task: crash if task.toolchain.name == BASE else answer_build(task)
    )
    context.executor.set_handler(TaskKind.TRACE, lambda task: crash)
    base_id = ResultId(start_comparison(context, ["a"]).id, 1)
    response = context.clock.run(diagnose_result(context, DiagnosisCommand.EXPLAIN, base_id, SOURCES))
    explanation = response.diagnosis.explanation
    assert (explanation.toolchains, explanation.stage) == ([BASE], "Explode")
    assert read_diagnosis(context.open_database(), base_id) == response.diagnosis


@pytest.mark.parametrize(
    ("command", "job_number", "message"),
    [
        (DiagnosisCommand.EXPLAIN, 99, "there is no result 1-99"),
        (DiagnosisCommand.EXPLAIN, 4, "1-4 is a pytest test"),
        (DiagnosisCommand.BISECT, 1, "1-1 is not the head side"),
        (DiagnosisCommand.REDUCE, 2, f"a does not fail on {HEAD}"),
        (DiagnosisCommand.REPRO, 2, f"a does not fail on {HEAD}"),
    ],
)
def test_a_command_that_does_not_apply_to_a_result_is_rejected(
    context, monkeypatch, command, job_number, message
):
    monkeypatch.setattr("tvmci.execution.pytest_jobs.runner.PytestJobRunner", PassingPytestRunner)
    run = start_comparison(context, ["a"], PROJECT)
    with pytest.raises(UsageError, match=message):
        context.clock.run(diagnose_result(context, command, ResultId(run.id, job_number), SOURCES))
