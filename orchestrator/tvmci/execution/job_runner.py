"""The interface between the driver and the code that runs one kind of job."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tvmci.model.job import Job
from tvmci.model.result import Result
from tvmci.model.side import BySide

type ResultCallback = Callable[[BySide[Job], BySide[Result]], None]


class JobRunner(Protocol):
    """Runs the jobs of one `JobKind`, and chooses their order and concurrency."""

    async def run_jobs(self, run_id: int, jobs: Sequence[BySide[Job]], on_result: ResultCallback) -> None:
        """Call `on_result` once for each item of `jobs`, in any order, and then return.

        If the plan grows, this is called again while earlier calls are still in progress.
        """
