"""The driver's side of pytest jobs, against fake sessions that speak the real protocol."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import FakeExecutor, create_context, create_inventory
from tvmci.execution.pytest_jobs.runner import PytestJobRunner
from tvmci.model.comparison import Verdict
from tvmci.model.job import TestJob
from tvmci.model.pytest_project import PytestProject, TestHistory
from tvmci.model.result import FailureReason, ResultId
from tvmci.model.side import BySide, Side
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.json_codec import decode, to_json_value
from tvmci_worker.protocol.pytest_session import (
    CollectedTest,
    CollectionFinished,
    CollectorReported,
    ProcessExited,
    ProcessReady,
    SessionReply,
    SessionUpdate,
    TestFinished,
    TestOutcome,
    TestsCollected,
)
from tvmci_worker.protocol.resources import Gpu
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import EmptyResponse, TaskEvent, TaskKind
from tvmci_worker.protocol.toolchain import Toolchain

RUN_ID = 7
PROJECT = PytestProject(
    name="project",
    root="/project",
    cwd="/project",
    args=[],
    snapshot_digest=None,
    targets={},
    retry_count=0,
    timeout_s=300,
    memory_bytes=0,
    thread_count=1,
    worker_labels=[],
    selection_digest="selection",
    baseline_run_id=None,
    path_prefix="",
    repeat_args=[],
)
PASS = TestOutcome(Status.PASS, duration_s=1)
FAIL = TestOutcome(Status.FAIL, phase=Phase.CALL, message="assert 0", duration_s=1)
SKIP = TestOutcome(Status.SKIPPED, message="not today", duration_s=0)
TEARDOWN_ERROR = TestOutcome(Status.ERROR, phase=Phase.TEARDOWN, message="no end", duration_s=1)
IMPORT_ERROR = TestOutcome(Status.ERROR, phase=Phase.COLLECT, message="no module")
LOSE_SESSION = None  # in place of an outcome: the worker fails during this attempt
GPU = Gpu(uuid="GPU-0", name="H100", arch="sm_90")


@dataclass
class FakeSuite:
    """A suite on one toolchain. Each test has the outcomes of its attempts, of which the last repeats."""

    outcomes: dict[str, list[TestOutcome | None]]
    collector_outcomes: dict[str, TestOutcome] = field(default_factory=dict)
    group_names: dict[str, str] = field(default_factory=dict)
    gpu_tests: tuple[str, ...] = ()
    max_failure_count: int = 0
    has_gpu: bool = False
    preempt_after: int | None = None  # the number of attempts at which the host asks for its CPUs once
    attempts: list[str] = field(default_factory=list)

    async def run_session(self, task, on_event):
        """Run a session whose processes complete one test each in every round."""
        process_count = task.resources.max_cpus
        node_ids = list(self.outcomes)
        tests = [CollectedTest(name, name in self.gpu_tests, self.group_names.get(name)) for name in node_ids]
        queues = {number: deque() for number in range(process_count)}
        stopping_processes = set()
        events = [
            TestsCollected(tests),
            *(CollectorReported(name, outcome) for name, outcome in self.collector_outcomes.items()),
            CollectionFinished(self.max_failure_count, self.has_gpu),
            *(ProcessReady(number) for number in queues),
        ]
        while events:
            await asyncio.sleep(1)
            reply = await self._send_events(on_event, SessionUpdate(process_count, events))
            for assignment in reply.assignments:
                queues[assignment.process_number].extend(assignment.test_indices)
            stopping_processes.update(reply.stopping_processes)
            events = []
            for number, queue in list(queues.items()):
                if queue:
                    index = queue.popleft()
                    events.append(TestFinished(number, index, self._run_test(node_ids[index])))
                else:
                    assert number in stopping_processes, "a process was left without tests"
                    del queues[number]
                    events.append(ProcessExited(number))
        return EmptyResponse()

    async def _send_events(self, on_event, update):
        is_preempted = self.preempt_after == len(self.attempts)
        if is_preempted:
            self.preempt_after = None
        return decode(SessionReply, await on_event(TaskEvent(to_json_value(update), is_preempted)))

    def _run_test(self, node_id):
        outcomes = self.outcomes[node_id]
        outcome = outcomes[min(self.attempts.count(node_id), len(outcomes) - 1)]
        self.attempts.append(node_id)
        if outcome is LOSE_SESSION:
            raise InfrastructureError("the worker has left")
        return outcome


def create_executor(slot_count=1, **inventory_fields):
    return FakeExecutor(workers={"worker": create_inventory(**inventory_fields)}, slot_count=slot_count)


def plan_jobs(device_classes, is_comparison):
    jobs = []
    for index, (node_id, device_class) in enumerate(device_classes.items()):
        job = TestJob(number=index + 1, project_name=PROJECT.name, node_id=node_id, device_class=device_class)
        if is_comparison:
            base = replace(job, number=2 * index + 1, side=Side.BASE, peer_number=2 * index + 2)
            head = replace(job, number=2 * index + 2, side=Side.HEAD, peer_number=2 * index + 1)
            jobs.append(BySide(base=base, head=head))
        else:
            jobs.append(BySide(head=job))
    return jobs


def run_tests(
    suite,
    *,
    base_suite=None,
    executor=None,
    retry_count=0,
    known_statuses=None,
    selected=None,
    histories=None,
):
    """Collect and run the tests, and return the head's results by node id."""
    suites = {"base": base_suite, "head": suite}
    toolchains = BySide(base=base_suite and Toolchain("base", "python"), head=Toolchain("head", "python"))
    executor = executor or create_executor(slot_count=len(toolchains))
    clock = FakeClock()
    results = {}

    async def run_session(task, on_event):
        return await suites[task.toolchain.name].run_session(task, on_event)

    def store_results(jobs, sides):
        assert jobs.head.node_id not in results
        assert [result.id for result in sides] == [ResultId(RUN_ID, job.number) for job in jobs]
        results[jobs.head.node_id] = sides.head

    async def run_jobs():
        stored_histories = asyncio.Future()
        stored_histories.set_result(histories or {})
        runner = PytestJobRunner(
            create_context(executor, clock),
            replace(PROJECT, retry_count=retry_count),
            toolchains=toolchains,
            known_statuses=known_statuses or {},
            selected_node_ids=selected,
            histories=stored_histories,
        )
        async with asyncio.timeout(10_000), runner:
            jobs = plan_jobs(await runner.collect_tests(), is_comparison=base_suite is not None)
            await runner.run_jobs(RUN_ID, jobs, store_results)

    executor.set_handler(TaskKind.PYTEST, run_session)
    clock.run(run_jobs())
    return results


def get_statuses(results):
    return {node_id: result.status for node_id, result in results.items()}


@pytest.mark.parametrize(
    ("outcomes", "expected_status", "expected_attempt_count"),
    [
        ([PASS], Status.PASS, 1),
        ([FAIL], Status.FAIL, 3),
        ([FAIL, FAIL, PASS], Status.FLAKY, 3),
        ([FAIL, SKIP], Status.FAIL, 2),
        ([FAIL, IMPORT_ERROR], Status.FAIL, 2),
        ([TEARDOWN_ERROR, PASS], Status.ERROR, 1),
        ([LOSE_SESSION, PASS], Status.PASS, 2),
        ([FAIL, LOSE_SESSION], Status.FAIL, 4),
    ],
)
def test_the_attempts_decide_the_final_result(outcomes, expected_status, expected_attempt_count):
    [result] = run_tests(FakeSuite({"a.py::test": outcomes}), retry_count=2).values()
    assert result.status is expected_status
    assert result.attempt_count == expected_attempt_count


def test_a_flaky_result_has_the_first_failure_and_the_rate():
    history = TestHistory(duration_s=1, result_count=9, flaky_count=2, results_since_failure=None)
    results = run_tests(FakeSuite({"a.py::t": [FAIL, PASS]}), retry_count=1, histories={"a.py::t": history})
    assert results["a.py::t"].message == "assert 0\n(passed on try 2; flaky in 3 of 10 runs)"


def test_a_known_failure_is_neither_retried_nor_counted_for_maxfail():
    outcomes = {"a.py::known": [FAIL], "a.py::other": [PASS]}
    suite = FakeSuite(outcomes, max_failure_count=1)
    results = run_tests(suite, retry_count=2, known_statuses={"a.py::known": Status.FAIL})
    assert suite.attempts == ["a.py::known", "a.py::other"]
    assert get_statuses(results) == {"a.py::known": Status.FAIL, "a.py::other": Status.PASS}


def test_maxfail_cancels_the_remaining_tests_with_a_reason():
    suite = FakeSuite({f"a.py::{number}": [FAIL] for number in range(10)}, max_failure_count=2)
    results = run_tests(suite)
    assert Counter((result.status, result.reason) for result in results.values()) == {
        (Status.FAIL, None): 2,
        (Status.CANCELLED, FailureReason.MAXFAIL_REACHED): 8,
    }


def test_a_test_that_is_running_during_three_failed_sessions_is_lost():
    results = run_tests(FakeSuite({"a.py::first": [LOSE_SESSION], "a.py::second": [PASS]}))
    assert get_statuses(results) == {"a.py::first": Status.LOST, "a.py::second": Status.PASS}
    assert results["a.py::first"].message == "the worker has left (tried 3 times)"


def test_a_worker_whose_sessions_all_fail_is_given_up():
    suite = FakeSuite({f"a.py::{number}": [LOSE_SESSION] for number in range(50)})
    results = run_tests(suite)
    assert Counter(get_statuses(results).values()) == {Status.LOST: 50}
    assert len(suite.attempts) == 9


def test_a_preempted_session_is_replaced_and_repeats_no_test():
    suite = FakeSuite({f"a.py::{number}": [PASS] for number in range(20)}, preempt_after=3)
    executor = create_executor()
    run_tests(suite, executor=executor)
    assert suite.attempts == list(suite.outcomes)
    assert len(executor.tasks) == 2


def test_a_selected_test_runs_after_the_earlier_tests_of_its_group():
    node_ids = ["a.py::before", "a.py::selected", "a.py::after"]
    outcomes = {node_id: [PASS] for node_id in [*node_ids, "b.py::other"]}
    suite = FakeSuite(outcomes, group_names=dict.fromkeys(node_ids, "@group"))
    executor = create_executor()
    results = run_tests(suite, executor=executor, selected=frozenset(["a.py::selected"]))
    assert suite.attempts == ["a.py::before", "a.py::selected"]
    assert list(results) == ["a.py::selected"]
    assert [task.request.file_paths for task in executor.tasks] == [["a.py"]]


def test_tests_whose_ids_are_equal_after_redaction_both_get_a_result():
    class RedactedSuite(FakeSuite):
        async def _send_events(self, on_event, update):
            if isinstance(update.events[0], TestsCollected):
                update.events[0] = TestsCollected([CollectedTest("a.py::t[$KEY]")] * 2)
            return await super()._send_events(on_event, update)

    results = run_tests(RedactedSuite({"a.py::t[1]": [FAIL], "a.py::t[2]": [PASS]}))
    assert get_statuses(results) == {"a.py::t[$KEY]": Status.FAIL, "a.py::t[$KEY] #2": Status.PASS}


def test_a_gpu_test_is_unschedulable_without_a_gpu():
    results = run_tests(FakeSuite({"a.py::cpu": [PASS], "a.py::gpu": [PASS]}, gpu_tests=("a.py::gpu",)))
    assert get_statuses(results) == {"a.py::cpu": Status.PASS, "a.py::gpu": Status.UNSCHEDULABLE}
    assert [results[node_id].target for node_id in ("a.py::cpu", "a.py::gpu")] == ["cpu", "gpu"]


@pytest.mark.parametrize(
    ("has_gpu", "second_outcome", "expected_status"),
    [(False, SKIP, Status.ERROR), (False, PASS, Status.SKIPPED), (True, SKIP, Status.SKIPPED)],
)
def test_a_skip_is_an_error_only_if_no_test_can_use_the_gpu(has_gpu, second_outcome, expected_status):
    outcomes = {"a.py::first": [SKIP], "a.py::second": [second_outcome]}
    suite = FakeSuite(outcomes, gpu_tests=tuple(outcomes), has_gpu=has_gpu)
    results = run_tests(suite, executor=create_executor(gpus=[GPU]))
    assert results["a.py::first"].status is expected_status


def test_a_comparison_has_a_verdict_for_what_either_side_collects():
    base_suite = FakeSuite({"a.py::breaks": [PASS], "a.py::removed": [PASS], "b.py::test": [PASS]})
    head_suite = FakeSuite({"a.py::breaks": [FAIL]}, collector_outcomes={"b.py": IMPORT_ERROR})
    results = run_tests(head_suite, base_suite=base_suite)
    assert {name: (result.status, result.comparison.change.verdict) for name, result in results.items()} == {
        "a.py::breaks": (Status.FAIL, Verdict.BROKE),
        "a.py::removed": (Status.SKIPPED, Verdict.SAME),
        "b.py::test": (Status.ERROR, Verdict.BROKE),
        "b.py": (Status.ERROR, Verdict.BROKE),
    }
    assert all(result.peer_number == result.job_number - 1 for result in results.values())


def test_an_empty_collection_is_a_usage_error():
    with pytest.raises(UsageError, match="collects no test"):
        run_tests(FakeSuite({}))


def test_rejected_arguments_are_a_usage_error():
    class RejectingSuite:
        async def run_session(self, task, on_event):
            return TaskFailure(Status.INVALID, "unrecognized arguments")

    with pytest.raises(UsageError, match="unrecognized arguments"):
        run_tests(RejectingSuite())


@pytest.mark.parametrize(
    "payload",
    [
        {"process_count": "many"},
        {"process_count": 1, "events": [{"type": "unknown"}]},
        to_json_value(SessionUpdate(1, [TestFinished(0, 5, PASS)])),
    ],
)
def test_a_malformed_update_is_an_infrastructure_error(payload):
    class MalformedSuite:
        async def run_session(self, task, on_event):
            await on_event(TaskEvent(payload))

    executor = create_executor()
    with pytest.raises(InfrastructureError, match=r"cannot collect the tests: .*malformed"):
        run_tests(MalformedSuite(), executor=executor)
    assert len(executor.tasks) == 3


@given(
    st.lists(
        st.lists(st.sampled_from([PASS, FAIL, SKIP, LOSE_SESSION]), min_size=1, max_size=3),
        min_size=1,
        max_size=8,
    ),
    st.integers(1, 3),
    st.integers(0, 2),
)
def test_every_collected_test_gets_one_result(outcome_lists, slot_count, retry_count):
    outcomes = {f"file{index % 2}.py::{index}": attempts for index, attempts in enumerate(outcome_lists)}
    suite = FakeSuite(outcomes, group_names={"file0.py::0": "@group", "file1.py::1": "@group"})
    results = run_tests(suite, executor=create_executor(slot_count), retry_count=retry_count)
    assert results.keys() == outcomes.keys()
    for node_id, result in results.items():
        if result.status in (Status.PASS, Status.FLAKY):
            assert PASS in outcomes[node_id]
