"""The retry policy for infrastructure errors, which jobs, single tasks and pytest sessions share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tvmci.execution.executor import Executor
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import Task, TaskOutcome


@dataclass(frozen=True)
class RetryState:
    """What an attempt knows about the attempts before it."""

    attempt_number: int = 1
    failed_workers: tuple[str, ...] = ()  # which this attempt should avoid


@dataclass(frozen=True)
class RetryPolicy:
    """Retries at once after an `InfrastructureError`, and never after a failure of TVM or the input."""

    max_attempt_count: int = 3

    def allows_retry(self, attempt_count: int) -> bool:
        """Return whether another attempt may follow `attempt_count` failed ones."""
        return attempt_count < self.max_attempt_count

    def describe_failure(self, error: InfrastructureError | str, attempt_count: int) -> str:
        """Return the message of a job that is `lost` because `error` ended the last of its attempts."""
        return f"{error} (tried {attempt_count} times)"

    async def run_with_retries[T](self, operation: Callable[[RetryState], Awaitable[T]]) -> T:
        """Call `operation` until it returns. Raises the `InfrastructureError` of the last attempt."""
        state = RetryState()
        while True:
            try:
                return await operation(state)
            except InfrastructureError as error:
                if not self.allows_retry(state.attempt_number):
                    raise
                failed_workers = state.failed_workers
                if error.worker:
                    failed_workers += (error.worker,)
                state = RetryState(state.attempt_number + 1, failed_workers)

    async def run_task[R](self, executor: Executor, task: Task[R]) -> TaskOutcome[R]:
        """Run a task that belongs to no job.

        Raises `InfrastructureError` if every attempt does, or if the task is unschedulable.
        """
        outcome = await self.run_with_retries(lambda state: executor.run_task(task))
        if outcome.failure and outcome.failure.status is Status.UNSCHEDULABLE:
            raise InfrastructureError(outcome.failure.message)
        return outcome
