"""The search for the first bad revision, and the judgement of one revision."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import LATENCY_S, answer_build, answer_pairs
from tests.support.records import TOOLCHAIN_INFO
from tvmci.analysis.pairs import ResultPair
from tvmci.diagnosis.bisection import bisect_comparison, narrow_to_bisected_range, search_revisions
from tvmci.diagnosis.revision_judge import RevisionJudge
from tvmci.model.diagnosis import Bisection, BisectionStep, StepVerdict
from tvmci.model.side import BySide
from tvmci.model.track import Revision
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import PassReport, TaskFailure
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskKind

GOOD_RELEASE = "0.1.0"
MIDDLE_RELEASE = "0.5.0"
BAD_RELEASE = "0.9.0"
COMPILE_ERROR = TaskFailure(Status.ERROR, "no kernel", Phase.COMPILE)


class History:
    """Revisions named by their index. Those from `first_bad_index` on are bad."""

    def __init__(self, revision_count, first_bad_index, skipped_indices=()):
        self.revisions = [
            Revision(index, str(index), subject=f"change {index}") for index in range(revision_count)
        ]
        self.first_bad_index = first_bad_index
        self.skipped_indices = skipped_indices
        self.judged_indices = []
        self.progress = []

    def get_verdict(self, index):
        if index in self.skipped_indices:
            return StepVerdict.SKIPPED
        return StepVerdict.BAD if index >= self.first_bad_index else StepVerdict.GOOD

    async def judge_revision(self, name):
        verdict = self.get_verdict(int(name))
        self.judged_indices.append(int(name))
        return BisectionStep(name, verdict, "a reason")

    def run_search(self, should_recheck=False, earlier_steps=None):
        search = search_revisions(
            self.revisions,
            self.judge_revision,
            should_recheck=should_recheck,
            earlier_steps=earlier_steps,
            on_progress=self.progress.append,
        )
        return FakeClock().run(search)


@given(st.data())
def test_the_first_bad_revision_is_found_in_logarithmic_steps(data):
    revision_count = data.draw(st.integers(2, 200))
    first_bad_index = data.draw(st.integers(1, revision_count - 1))
    history = History(revision_count, first_bad_index)
    bisection = history.run_search()
    assert (bisection.last_good, bisection.first_bad) == (str(first_bad_index - 1), str(first_bad_index))
    assert (bisection.subject, bisection.problem, bisection.is_finished) == (
        f"change {first_bad_index}",
        "",
        True,
    )
    assert len(history.judged_indices) <= math.ceil(math.log2(revision_count - 1))


@given(first_bad_index=st.integers(1, 19), skipped_indices=st.sets(st.integers(1, 18)))
def test_skipped_revisions_widen_the_range_only_by_themselves(first_bad_index, skipped_indices):
    bisection = History(20, first_bad_index, skipped_indices).run_search()
    assert str(first_bad_index) in bisection.remaining
    assert {int(name) for name in bisection.remaining[:-1]} <= skipped_indices
    is_ambiguous = len(bisection.remaining) > 1
    assert (bisection.first_bad is None, bool(bisection.problem)) == (is_ambiguous, is_ambiguous)


def test_a_bad_end_that_passes_when_rechecked_ends_the_search():
    history = History(9, first_bad_index=99)
    bisection = history.run_search(should_recheck=True)
    assert bisection == Bisection(problem="BAD does not fail in the same way every time: a reason")
    assert history.judged_indices == [8]


def test_a_last_good_revision_that_fails_when_rechecked_reopens_the_range():
    history = History(9, first_bad_index=5)
    steady_verdict = history.get_verdict
    history.get_verdict = lambda index: (
        StepVerdict.BAD if index in history.judged_indices else steady_verdict(index)
    )
    bisection = history.run_search(should_recheck=True)
    assert (bisection.first_bad, bisection.last_good, bisection.remaining) == (
        None,
        "0",
        ["1", "2", "3", "4", "5"],
    )
    assert "comes and goes" in bisection.problem


def test_an_interrupted_search_repeats_no_step():
    uninterrupted = History(33, first_bad_index=7)
    expected = uninterrupted.run_search(should_recheck=True)
    after_two_steps = uninterrupted.progress[2]
    assert (after_two_steps.is_finished, len(after_two_steps.steps)) == (False, 2)

    resumed = History(33, first_bad_index=7)
    assert resumed.run_search(should_recheck=True, earlier_steps=after_two_steps.steps) == expected
    assert resumed.judged_indices == uninterrupted.judged_indices[3:]  # without the recheck of BAD, too


@pytest.fixture
def judge_middle_release(clock, create_rerunner):
    """Compares the good release with the bad one, and then judges the release between them."""

    async def compare_and_judge():
        rerunner = create_rerunner(base=GOOD_RELEASE)
        finished = await rerunner.run_jobs(threshold=0.02)
        regression = ResultPair(finished.base.result, finished.head.result)
        judge = RevisionJudge(
            rerunner, regression, good_revision=GOOD_RELEASE, bad_revision=BAD_RELEASE, budget_s=None
        )
        if judge.is_timed:
            await judge.remember_ends()
        return await judge.judge_revision(MIDDLE_RELEASE)

    return lambda: clock.run(compare_and_judge())


def set_build_failures(executor, failures_by_release):
    executor.set_handler(
        TaskKind.BUILD, lambda task: failures_by_release.get(task.toolchain.name) or answer_build(task)
    )


def set_slowdowns(executor, ratios_by_release):
    def answer_with_slowdown(task):
        return answer_pairs(task, LATENCY_S * ratios_by_release.get(task.toolchain.name, 1))

    executor.set_handler(TaskKind.MEASURE_PAIRS, answer_with_slowdown)


@pytest.mark.parametrize(
    ("failure", "verdict", "reason"),
    [
        (None, StepVerdict.GOOD, "pass"),
        (TaskFailure(Status.ERROR, "other words", Phase.COMPILE), StepVerdict.BAD, "error: other words"),
        (TaskFailure(Status.ERROR, "no kernel", Phase.IMPORT), StepVerdict.SKIPPED, "error: no kernel"),
        (TaskFailure(Status.CRASH, "", Phase.COMPILE), StepVerdict.SKIPPED, "crash"),
    ],
)
def test_a_revision_is_bad_if_it_has_the_same_status_and_phase(
    executor, judge_middle_release, failure, verdict, reason
):
    set_build_failures(executor, {BAD_RELEASE: COMPILE_ERROR, MIDDLE_RELEASE: failure})
    assert judge_middle_release() == BisectionStep(MIDDLE_RELEASE, verdict, reason)
    assert executor.list_tasks(TaskKind.MEASURE_PAIRS) == []


def test_a_revision_that_does_not_install_is_skipped(executor, judge_middle_release):
    set_build_failures(executor, {BAD_RELEASE: COMPILE_ERROR})
    executor.install_errors[MIDDLE_RELEASE] = InfrastructureError("no wheel")
    assert judge_middle_release() == BisectionStep(
        MIDDLE_RELEASE, StepVerdict.SKIPPED, "it does not install: no wheel"
    )


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1.0, StepVerdict.GOOD), (1.1, StepVerdict.GOOD), (1.9, StepVerdict.BAD)]
)
def test_a_slowdown_is_judged_against_the_midpoint(executor, judge_middle_release, ratio, verdict):
    set_slowdowns(executor, {BAD_RELEASE: 2, MIDDLE_RELEASE: ratio})
    assert judge_middle_release().verdict is verdict


def test_a_revision_with_the_code_of_an_end_is_not_timed(executor, judge_middle_release):
    set_slowdowns(executor, {BAD_RELEASE: 2})
    executor.set_handler(
        TaskKind.BUILD,
        lambda task: answer_build(task, "old" if task.toolchain.name == GOOD_RELEASE else "new"),
    )
    step = judge_middle_release()
    assert (step.verdict, step.reason) == (
        StepVerdict.BAD,
        f"its code and runtime are those of {BAD_RELEASE}",
    )
    assert MIDDLE_RELEASE not in {task.toolchain.name for task in executor.list_tasks(TaskKind.MEASURE_PAIRS)}


def test_equal_code_at_both_ends_excuses_no_revision_from_timing(executor, judge_middle_release):
    set_slowdowns(executor, {BAD_RELEASE: 2})
    executor.set_handler(TaskKind.BUILD, lambda task: answer_build(task, "same"))
    assert judge_middle_release() == BisectionStep(MIDDLE_RELEASE, StepVerdict.GOOD, "+0.0% against GOOD")


def test_a_lost_tuned_kernel_is_bad_without_timing(executor, judge_middle_release):
    def build_tuned_only_on_good(task):
        kernels = {"tuned": [], "untuned": []}
        kernels["tuned" if task.toolchain.name == GOOD_RELEASE else "untuned"].append("matmul")
        return answer_build(task, pass_report=PassReport(kernels=kernels))

    executor.set_handler(TaskKind.BUILD, build_tuned_only_on_good)
    step = judge_middle_release()
    assert step.verdict is StepVerdict.BAD
    assert "matmul" in step.reason


def test_explain_compares_the_revisions_next_to_the_regression(create_rerunner):
    steps = [BisectionStep(MIDDLE_RELEASE, StepVerdict.GOOD, "")]
    bisection = Bisection(last_good=MIDDLE_RELEASE, remaining=[BAD_RELEASE], steps=steps)
    rerunner = create_rerunner(base=GOOD_RELEASE)
    assert narrow_to_bisected_range(rerunner, bisection).toolchain_names == [MIDDLE_RELEASE, BAD_RELEASE]
    assert narrow_to_bisected_range(rerunner, None).toolchain_names == [GOOD_RELEASE, BAD_RELEASE]


def test_the_bad_end_is_rechecked_on_its_own_toolchain_if_the_index_lacks_its_version(
    clock, executor, create_rerunner, monkeypatch
):
    async def list_published_releases(*_):
        return [Revision(1, GOOD_RELEASE), Revision(2, MIDDLE_RELEASE)]

    async def compare_and_bisect():
        rerunner = create_rerunner(base=GOOD_RELEASE)
        finished = await rerunner.run_jobs(threshold=0.02)
        toolchains = BySide(
            base=replace(TOOLCHAIN_INFO, version=GOOD_RELEASE),
            head=replace(TOOLCHAIN_INFO, version="0.5.1.dev0"),
        )
        pair = ResultPair(finished.base.result, finished.head.result)
        return await bisect_comparison(
            rerunner, pair, toolchains=toolchains, budget_s=None, earlier=None, on_progress=lambda _: None
        )

    monkeypatch.setattr("tvmci.diagnosis.bisection.list_revisions_between", list_published_releases)
    set_build_failures(executor, {BAD_RELEASE: COMPILE_ERROR})
    assert clock.run(compare_and_bisect()).problem == ""
    assert {task.toolchain.name for task in executor.list_tasks(TaskKind.BUILD)} == {
        GOOD_RELEASE,
        BAD_RELEASE,
    }
