"""The backend that executes requests in this process, and stores their results in a database."""

import shlex
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.common.clock import Stopwatch
from tvmci.common.home import get_blob_path
from tvmci.model.progress import ProgressCallback
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSpec
from tvmci.workflows.requests import Request, ResumeRequest, RunRequest
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError

if TYPE_CHECKING:
    from tvmci.model.diagnosis import Diagnosis
    from tvmci.model.result import Result, ResultId
    from tvmci.model.run import CountedRun, Run
    from tvmci.store.database import Database

DETACH_ERROR = "--detach needs --cluster"


class LocalBackend:
    """Implements `Backend` with a `LocalExecutor` and the database at `database_location`.

    The store is imported and opened at its first use, which a new run overlaps with the start of TVM.
    """

    def __init__(self, database_location: str | None) -> None:
        self._database_location = database_location
        self._database: Database | None = None
        self._database_lock = threading.Lock()
        self._stopwatch = Stopwatch.start()

    @property
    def location_flags(self) -> str:
        if not self._database_location:
            return ""
        return f" --db {shlex.quote(strip_credentials(self._database_location))}"

    def get_cluster_isolation(self) -> None:
        return None

    def execute_request[Response](
        self, request: Request[Response], on_progress: ProgressCallback
    ) -> Response:
        from tvmci.execution.context import ExecutionContext
        from tvmci.execution.local_executor import LocalExecutor
        from tvmci.workflows.dispatch import execute_request
        from tvmci.workflows.event_loop import run_in_private_loop

        async def execute_locally(send_event: ProgressCallback) -> Response:
            async with LocalExecutor(request.max_slot_count) as executor:
                context = ExecutionContext(
                    executor=executor,
                    open_database=self.open_database,
                    on_progress=send_event,
                    stopwatch=self._stopwatch,
                )
                return await execute_request(context, request)

        return run_in_private_loop(execute_locally, on_progress)

    def submit_request(self, request: RunRequest | ResumeRequest) -> int:
        raise UsageError(DETACH_ERROR)

    def find_run(self, name: str) -> Run:
        from tvmci.store.runs import find_run

        return find_run(self.open_database(), name)

    def list_runs(self, limit: int) -> list[CountedRun]:
        from tvmci.store.runs import list_runs

        return list_runs(self.open_database(), limit)

    def read_results(
        self, run: Run, *, with_details: bool, job_numbers: range | None = None
    ) -> Iterator[Result]:
        from tvmci.store.results import read_results

        return read_results(self.open_database(), run, with_details=with_details, job_numbers=job_numbers)

    def read_toolchain_specs(self, run_id: int) -> BySide[ToolchainSpec]:
        from tvmci.store.plans import read_planned_toolchains

        specs = read_planned_toolchains(self.open_database(), run_id)
        if specs.head.is_for_cluster:
            raise UsageError(f"run {run_id} began on a cluster; go on with --cluster")
        return specs

    def read_diagnosis(self, result_id: ResultId) -> Diagnosis:
        from tvmci.store.diagnoses import read_diagnosis

        return read_diagnosis(self.open_database(), result_id)

    def request_cancel(self, run_id: int) -> None:
        from tvmci.store.runs import request_cancel

        request_cancel(self.open_database(), run_id)

    def copy_blob(self, digest: str, destination: Path) -> None:
        shutil.copyfile(get_blob_path(digest), destination)

    def open_database(self) -> Database:
        from tvmci.store.database import Database

        with self._database_lock:
            if self._database is None:
                self._database = Database(self._database_location)
            return self._database

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
