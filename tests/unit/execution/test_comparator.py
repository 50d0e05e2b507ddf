"""The two sides of a workload job: what is measured, and the verdict."""

from dataclasses import replace

import pytest

from tests.support.fake_executor import (
    LATENCY_S,
    LLVM_TARGET,
    answer_build,
    answer_execute,
    answer_pairs,
    answer_prepare,
    create_context,
    create_job_pair,
    create_settings,
    create_toolchain,
    create_workload,
)
from tvmci.analysis.pairs import ResultPair
from tvmci.execution.comparator import Comparator
from tvmci.execution.sampling import DecisionRule
from tvmci.execution.workload_runner import WorkloadJobRunner
from tvmci.model.comparison import Change, Verdict
from tvmci.model.job import Pipeline
from tvmci.model.side import BySide
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import PassReport, TaskFailure
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.pair_tasks import MeasurePairsResponse
from tvmci_worker.protocol.resources import ResourceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskKind
from tvmci_worker.protocol.timing import LatencySamples, TimingMetadata

CRASH = TaskFailure(Status.CRASH, "it died", Phase.MEASURE)


@pytest.fixture
def compare(executor, clock):
    """Compares the toolchains `base` and `head` on `jobs`, with the given fields of the `Comparator`."""

    def run_comparison(jobs=None, **fields):
        toolchains = BySide(base=create_toolchain("base"), head=create_toolchain("head"))
        comparator = Comparator(executor=executor, rule=DecisionRule(0.02, 1), **fields)
        runner = WorkloadJobRunner(create_context(executor, clock), toolchains, comparator)
        finished = clock.run(runner.run_job(1, jobs or create_job_pair()))
        return ResultPair(finished.base.result, finished.head.result)

    return run_comparison


def set_side_handlers(executor, kind, *, base, head):
    executor.set_handler(kind, lambda task: head(task) if task.toolchain.name == "head" else base(task))


def test_a_slower_head_is_found_and_both_sides_get_a_latency(executor, compare):
    set_side_handlers(
        executor,
        TaskKind.MEASURE_PAIRS,
        base=answer_pairs,
        head=lambda task: answer_pairs(task, 2 * LATENCY_S),
    )
    pair = compare()
    assert (pair.change.verdict, pair.change.ratio) == (Verdict.SLOWER, pytest.approx(2))
    assert (pair.base.latency.median_s, pair.head.latency.median_s) == (LATENCY_S, 2 * LATENCY_S)
    assert len(pair.base.latency.samples_s) == len(pair.change.ratios)
    assert (pair.base.comparison, pair.comparison.has_same_code) == (None, False)
    assert executor.list_tasks(TaskKind.MEASURE) == []


def test_pairs_share_an_exclusive_lease_that_suits_both_targets(executor, compare):
    jobs = create_job_pair()
    avx_target = replace(LLVM_TARGET, resources=ResourceRequest(cpu_features=["avx2"]))
    set_side_handlers(
        executor,
        TaskKind.MEASURE_PAIRS,
        base=answer_pairs,
        head=lambda task: answer_pairs(task, 2 * LATENCY_S),
    )
    compare(replace(jobs, base=replace(jobs.base, target=avx_target)))
    first_base, first_head, *later_tasks = executor.list_tasks(TaskKind.MEASURE_PAIRS)
    shared_resources = ResourceRequest(exclusive=True, arch="x86_64", cpu_features=["avx2"])
    assert first_base.resources == first_head.resources == shared_resources
    assert first_base.request.options == first_head.request.options
    assert {task.resources.worker for task in later_tasks} == {"worker"}
    assert "expected" not in first_base.blobs


def test_identical_code_and_runtime_take_one_pair(executor, compare):
    executor.set_handler(TaskKind.BUILD, lambda task: answer_build(task, artifact="same"))
    pair = compare(has_same_runtime=True)
    assert pair.change == Change(Verdict.SAME, 1, (1, 1), 1)
    assert (pair.comparison.has_same_code, pair.head.latency.samples_s) == (True, [LATENCY_S])


@pytest.mark.parametrize(
    ("has_same_runtime", "registers_functions", "imports"),
    [(False, False, None), (True, True, None), (True, False, ["kernels"])],
)
def test_identical_code_is_sampled_if_anything_else_can_differ(
    executor, compare, has_same_runtime, registers_functions, imports
):
    executor.set_handler(TaskKind.BUILD, lambda task: answer_build(task, artifact="same"))
    executor.set_handler(
        TaskKind.PREPARE, lambda task: answer_prepare(task, registers_functions=registers_functions)
    )
    pair = compare(
        create_job_pair(pipeline=Pipeline("p", imports=imports)), has_same_runtime=has_same_runtime
    )
    assert len(pair.change.ratios) >= 6
    assert executor.tasks[-1].request.options.round_limit_divisor == 2


@pytest.mark.parametrize(("restarted_ratio", "verdict"), [(1.1, Verdict.SLOWER), (1.0, Verdict.INCONCLUSIVE)])
def test_a_change_of_nanoseconds_counts_only_if_new_sandboxes_show_it(
    executor, compare, restarted_ratio, verdict
):
    set_side_handlers(
        executor,
        TaskKind.MEASURE_PAIRS,
        base=lambda task: answer_pairs(task, 1e-6),
        head=lambda task: answer_pairs(task, 1e-6 * (restarted_ratio if task.restart_sandbox else 1.1)),
    )
    assert compare().change.verdict is verdict


@pytest.mark.parametrize(
    ("failing_sides", "verdict"),
    [({"head"}, Verdict.BROKE), ({"base"}, Verdict.FIXED), ({"base", "head"}, Verdict.STILL_FAILING)],
)
def test_a_failed_build_decides_without_timing(executor, compare, failing_sides, verdict):
    executor.set_handler(
        TaskKind.BUILD, lambda task: CRASH if task.toolchain.name in failing_sides else answer_build(task)
    )
    assert compare(measures_builds=True).change == Change(verdict)
    assert executor.list_tasks(TaskKind.MEASURE_PAIRS) == []


def test_no_measure_compares_only_the_statuses(executor, compare):
    pair = compare(create_job_pair(settings=create_settings(should_measure=False)))
    assert (pair.change, pair.head.latency) == (Change(Verdict.SAME), None)


def test_the_survivor_of_a_failed_pair_is_measured_by_itself(executor, compare):
    set_side_handlers(
        executor, TaskKind.MEASURE_PAIRS, base=lambda task: MeasurePairsResponse(), head=lambda task: CRASH
    )
    pair = compare()
    assert (pair.change, pair.head.status, pair.head.latency) == (Change(Verdict.BROKE), Status.CRASH, None)
    assert [task.toolchain.name for task in executor.list_tasks(TaskKind.MEASURE)] == ["base"]
    assert pair.base.latency.median_s == LATENCY_S


def test_a_survivor_that_then_fails_too_makes_it_still_failing(executor, compare):
    set_side_handlers(
        executor, TaskKind.MEASURE_PAIRS, base=lambda task: MeasurePairsResponse(), head=lambda task: CRASH
    )
    executor.set_handler(TaskKind.MEASURE, lambda task: CRASH)
    assert compare().change.verdict is Verdict.STILL_FAILING


def test_a_crash_that_ends_both_sides_is_attributed_by_measuring_each(executor, compare):
    executor.shared_pair_failure = CRASH
    latency = LatencySamples([1.0], TimingMetadata(threads=1))
    set_side_handlers(executor, TaskKind.MEASURE, base=lambda task: latency, head=lambda task: CRASH)
    pair = compare()
    assert (pair.base.status, pair.head.status, pair.change.verdict) == ("pass", "crash", "broke")


def test_a_pair_that_no_worker_can_run_is_inconclusive(executor, compare):
    executor.shared_pair_failure = TaskFailure(Status.UNSCHEDULABLE, "no worker has both devices")
    pair = compare()
    assert pair.base.status is pair.head.status is Status.UNSCHEDULABLE
    assert pair.change.verdict is Verdict.INCONCLUSIVE


def test_an_infrastructure_error_on_one_side_loses_both(executor, compare):
    def raise_error(task):
        raise InfrastructureError("no answer")

    set_side_handlers(executor, TaskKind.BUILD, base=raise_error, head=answer_build)
    pair = compare()
    assert pair.base.status is pair.head.status is Status.LOST
    assert (pair.head.comparison, pair.head.attempt_count) == (None, 3)


def test_the_bases_outputs_check_a_head_without_a_reference(executor, compare):
    pair = compare(create_job_pair(workload=create_workload(kind="python")))
    assert (pair.base.status, pair.head.status, pair.head.reference) == ("unchecked", "pass", "base")
    assert executor.list_tasks(TaskKind.EXECUTE)[-1].blobs["expected"] == "saved outputs"


def test_outputs_that_the_base_does_not_repeat_check_nothing(executor, compare):
    mismatch = TaskFailure(Status.MISMATCH, "it differs", Phase.CHECK)
    executor.set_handler(
        TaskKind.EXECUTE, lambda task: mismatch if "expected" in task.blobs else answer_execute(task)
    )
    pair = compare(create_job_pair(workload=create_workload(kind="python")))
    assert (pair.base.status, pair.head.status, pair.head.reference) == ("unchecked", "unchecked", None)


def test_builds_get_a_verdict_for_each_metric(executor, compare):
    set_side_handlers(
        executor,
        TaskKind.MEASURE_PAIRS,
        base=answer_pairs,
        head=lambda task: answer_pairs(task, compile_time_s=2),
    )
    pair = compare(measures_builds=True)
    verdicts = {metric: pair.comparison.get_change(metric).verdict for metric in Metric}
    assert verdicts == {Metric.LATENCY: "same", Metric.COMPILE_TIME: "slower", Metric.PEAK_MEMORY: "same"}
    assert pair.head.is_finding


def test_a_build_that_dies_while_measured_broke_in_the_compile_phase(executor, compare):
    set_side_handlers(
        executor,
        TaskKind.MEASURE_PAIRS,
        base=answer_pairs,
        head=lambda task: CRASH if task.request.build else answer_pairs(task),
    )
    pair = compare(measures_builds=True)
    assert (pair.change.verdict, pair.head.phase, pair.comparison.build_changes) == ("broke", "compile", {})


def test_a_lost_tuned_kernel_is_reported_beside_the_latency(executor, compare):
    set_side_handlers(
        executor,
        TaskKind.BUILD,
        base=lambda task: answer_build(task, pass_report=PassReport(kernels={"tuned": ["matmul"]})),
        head=lambda task: answer_build(task, pass_report=PassReport(kernels={"untuned": ["matmul"]})),
    )
    assert compare().comparison.verdicts == [Verdict.SAME, Verdict.DETUNED]


def test_an_explicit_budget_replaces_the_minimum_pair_count(compare):
    change = compare(budget_s=0.2).change
    assert (change.verdict, len(change.ratios)) == (Verdict.INCONCLUSIVE, 2)
