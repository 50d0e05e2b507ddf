"""The retry policy, for single tasks and for jobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import FakeClock
from tests.support.fake_executor import (
    FakeExecutor,
    answer_execute,
    create_context,
    create_inventory,
    create_job,
    create_toolchain,
)
from tvmci.execution.retry import RetryPolicy
from tvmci.execution.workload_runner import WorkloadJobRunner
from tvmci.model.side import BySide
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.resources import TOOL_LIMITS
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import EmptyResponse, Task, TaskKind
from tvmci_worker.protocol.toolchain_tasks import ProbeRequest

PROBE_TASK = Task(ProbeRequest("cuda"), None, TOOL_LIMITS)


def raise_errors_first(errors, handler):
    """Return a handler that raises each of `errors` once, and then calls `handler`."""
    remaining_errors = list(errors)

    def handle_task(task):
        if remaining_errors:
            raise remaining_errors.pop(0)
        return handler(task)

    return handle_task


def run_job(executor, **context_fields):
    clock = FakeClock()
    runner = WorkloadJobRunner(
        create_context(executor, clock, **context_fields), BySide(head=create_toolchain())
    )
    return clock.run(runner.run_job(1, BySide(head=create_job()))).head.result


@given(error_count=st.integers(0, 5), max_attempt_count=st.integers(1, 4))
def test_a_job_is_lost_only_if_every_attempt_fails(error_count, max_attempt_count):
    executor = FakeExecutor()
    errors = [InfrastructureError("disk full")] * error_count
    executor.set_handler(TaskKind.EXECUTE, raise_errors_first(errors, answer_execute))
    result = run_job(executor, retry_policy=RetryPolicy(max_attempt_count))
    assert result.status is (Status.LOST if error_count >= max_attempt_count else Status.PASS)
    assert result.attempt_count == min(error_count + 1, max_attempt_count)


def test_a_lost_job_reports_the_last_error_and_keeps_its_build(executor):
    errors = [InfrastructureError(text) for text in ("first", "second", "third")]
    executor.set_handler(TaskKind.EXECUTE, raise_errors_first(errors, answer_execute))
    result = run_job(executor)
    assert (result.status, result.phase, result.message) == (Status.LOST, None, "third (tried 3 times)")
    assert result.artifact_bytes == 100


def test_a_retry_avoids_the_worker_that_failed():
    executor = FakeExecutor(workers={name: create_inventory(name) for name in ("a", "b")})
    error = InfrastructureError("no answer")
    error.worker = "a"
    executor.set_handler(TaskKind.EXECUTE, raise_errors_first([error], answer_execute))
    assert run_job(executor).worker == "b"
    assert [task.resources.avoided_workers for task in executor.list_tasks(TaskKind.BUILD)] == [[], ["a"]]


def test_a_failure_of_tvm_is_not_retried(executor):
    executor.set_handler(TaskKind.EXECUTE, lambda task: TaskFailure(Status.CRASH, "it died"))
    result = run_job(executor)
    assert (result.status, result.attempt_count) == (Status.CRASH, 1)


def test_a_missing_workload_file_is_named(executor):
    executor.set_handler(
        TaskKind.PREPARE, raise_errors_first([BlobMissingError("digest of model")] * 3, None)
    )
    assert (
        run_job(executor).message == "/project/model.onnx changed after the run was planned; start a new run"
    )


def test_an_unschedulable_reference_does_not_make_a_job_unchecked(executor):
    executor.set_handler(TaskKind.REFERENCE, lambda task: TaskFailure(Status.UNSCHEDULABLE, "no worker"))
    assert run_job(executor).status is Status.LOST


def test_a_single_task_is_retried(executor, clock):
    errors = [InfrastructureError("no answer")] * 2
    executor.set_handler(TaskKind.PROBE, raise_errors_first(errors, lambda task: EmptyResponse()))
    assert clock.run(RetryPolicy().run_task(executor, PROBE_TASK)).response == EmptyResponse()


def test_a_single_task_raises_its_last_error(executor, clock):
    executor.set_handler(TaskKind.PROBE, raise_errors_first([InfrastructureError("no answer")] * 9, None))
    with pytest.raises(InfrastructureError, match="no answer"):
        clock.run(RetryPolicy().run_task(executor, PROBE_TASK))
    assert len(executor.tasks) == 3


def test_an_unschedulable_single_task_raises_without_a_retry(executor, clock):
    executor.set_handler(TaskKind.PROBE, lambda task: TaskFailure(Status.UNSCHEDULABLE, "no worker"))
    with pytest.raises(InfrastructureError, match="no worker"):
        clock.run(RetryPolicy().run_task(executor, PROBE_TASK))
    assert len(executor.tasks) == 1
