"""The backend that submits requests to a cluster's head, and reads stored runs through its service."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tvmci.cluster.client import connect_to_head
from tvmci.cluster.events import RequestCompleted
from tvmci.cluster.follower import SubmissionFollower
from tvmci.cluster.submission import Submission, create_submission, encode_submission
from tvmci.cluster.uploads import check_install_spec_portable, upload_submission_files
from tvmci.cluster.wire_format import decode_message
from tvmci.model.diagnosis import Diagnosis
from tvmci.model.progress import ProgressCallback
from tvmci.model.result import Result, ResultId
from tvmci.model.run import CountedRun, Run
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSpec
from tvmci.workflows.requests import Request, ResumeRequest, RunRequest
from tvmci_worker.protocol.errors import UsageError

if TYPE_CHECKING:
    from tvmci.store.database import Database


class ClusterBackend:
    """Implements `Backend` with the head at `address`.

    `is_address_explicit` says that the address came from `--cluster`, and not from TVMCI_CLUSTER, so that
    suggested commands must repeat it.
    """

    def __init__(self, address: str, *, is_address_explicit: bool) -> None:
        self._client = connect_to_head(address)
        self._is_address_explicit = is_address_explicit

    @property
    def location_flags(self) -> str:
        return f" --cluster {self._client.address}" if self._is_address_explicit else ""

    def get_cluster_isolation(self) -> str:
        return self._client.get_isolation()

    def execute_request[Response](
        self, request: Request[Response], on_progress: ProgressCallback
    ) -> Response:
        submission = _create_checked_submission(request)
        follower = self._send_submission(submission)
        final_event = follower.wait_for_end(on_progress)
        if isinstance(final_event, RequestCompleted):
            return cast(Response, decode_message(submission.response_type, final_event.response))
        # Someone else has stopped the driver.
        if isinstance(request, RunRequest | ResumeRequest) and follower.run_id is not None:
            return cast(Response, follower.run_id)
        raise KeyboardInterrupt

    def submit_request(self, request: RunRequest | ResumeRequest) -> int:
        follower = self._send_submission(_create_checked_submission(request))
        follower.wait_for_run()
        if follower.run_id is None:  # someone else has stopped the driver
            raise KeyboardInterrupt
        return follower.run_id

    def find_run(self, name: str) -> Run:
        return self._client.find_run(name)

    def list_runs(self, limit: int) -> list[CountedRun]:
        return self._client.list_runs(limit)

    def read_results(
        self, run: Run, *, with_details: bool, job_numbers: range | None = None
    ) -> Iterator[Result]:
        if job_numbers is None:
            job_numbers = range(1, run.job_count + 1)
        return self._client.read_results(run.id, job_numbers, with_details=with_details)

    def read_toolchain_specs(self, run_id: int) -> BySide[ToolchainSpec]:
        specs = self._client.read_toolchain_specs(run_id)
        if not specs.head.is_for_cluster:
            raise UsageError(f"run {run_id} began on one machine; go on with it there")
        return specs

    def read_diagnosis(self, result_id: ResultId) -> Diagnosis:
        return self._client.read_diagnosis(result_id)

    def request_cancel(self, run_id: int) -> None:
        self._client.request_cancel(run_id)

    def copy_blob(self, digest: str, destination: Path) -> None:
        with self._client.connection.stream_blob(digest) as chunks, open(destination, "wb") as file:
            file.writelines(chunks)

    def open_database(self) -> Database:
        raise UsageError("--serve shows a database; for a cluster's, run `tvmci serve` on its head")

    def close(self) -> None:
        self._client.close()

    def _send_submission(self, submission: Submission) -> SubmissionFollower:
        portable_submission = upload_submission_files(self._client.connection, submission)
        submission_id = self._client.add_submission(encode_submission(portable_submission))
        return SubmissionFollower(self._client, submission_id, self.location_flags)


def _create_checked_submission(request: Request[Any]) -> Submission:
    """Reject a new run's toolchains before its files are read, which can take minutes."""
    if isinstance(request, RunRequest):
        for source in request.sources:
            check_install_spec_portable(source.spec.install)
    return create_submission(request)
