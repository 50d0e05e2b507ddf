"""The interface that hides whether a request runs in this process or on a cluster."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tvmci.model.progress import ProgressCallback
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSpec
from tvmci.workflows.requests import Request, ResumeRequest, RunRequest

if TYPE_CHECKING:
    from tvmci.model.diagnosis import Diagnosis
    from tvmci.model.result import Result, ResultId
    from tvmci.model.run import CountedRun, Run
    from tvmci.store.database import Database


class Backend(Protocol):
    """Executes requests and reads the runs that they stored. `open_backend` chooses the implementation.

    Every method blocks, and works in any thread, including one with a running event loop.
    """

    @property
    def location_flags(self) -> str:
        """The flags that a suggested command needs to find these runs, each after a space. May be empty."""

    def get_cluster_isolation(self) -> str | None:
        """Return the least isolation that the cluster allows, or None if jobs run on this machine."""

    def execute_request[Response](
        self, request: Request[Response], on_progress: ProgressCallback
    ) -> Response:
        """Execute `request` to its end, and call `on_progress` on the calling thread.

        A `KeyboardInterrupt`, or an exception from `on_progress`, stops the work in order. Events keep
        reaching `on_progress` until it has stopped, and the exception is then raised again. A
        `TerminationSignal` that has stopped the work is raised as a plain `KeyboardInterrupt`. One that
        is raised as it is means that the work goes on without this process.

        A run that someone else cancels returns its id. Other requests raise `KeyboardInterrupt` then.
        """

    def submit_request(self, request: RunRequest | ResumeRequest) -> int:
        """Return the run's id as soon as it is stored, and leave it going.

        Raises `UsageError` if runs cannot outlive this process.
        """

    def find_run(self, name: str) -> Run:
        """Return the run whose id is `name`, or the newest for `last`. Raises `UsageError` if none is."""

    def list_runs(self, limit: int) -> list[CountedRun]:
        """Return the newest `limit` runs, the newest first."""

    def read_results(
        self, run: Run, *, with_details: bool, job_numbers: range | None = None
    ) -> Iterator[Result]:
        """Stream the stored results of `job_numbers`, or of all jobs, in order.

        Logs, tracebacks, mismatches and passes are read only `with_details`.
        """

    def read_toolchain_specs(self, run_id: int) -> BySide[ToolchainSpec]:
        """Return the toolchains that a run was planned with.

        Raises `UsageError` if the run began on another kind of backend, so that they cannot be used here.
        """

    def read_diagnosis(self, result_id: ResultId) -> Diagnosis:
        """Return what has been found about a result, which is empty if it has not been diagnosed."""

    def request_cancel(self, run_id: int) -> None:
        """Ask a run's driver to stop, without waiting for it."""

    def copy_blob(self, digest: str, destination: Path) -> None:
        """Write the blob `digest`, which a request produced, to the file `destination`."""

    def open_database(self) -> Database:
        """Return the database, for a dashboard to show. Raises `UsageError` if it is behind a head."""

    def close(self) -> None:
        """Release the connections."""
