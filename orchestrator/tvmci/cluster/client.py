"""A typed method for each route of the head's service, apart from those for blobs and for joining."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import httpx

from tvmci.cluster.address import find_token, parse_address
from tvmci.cluster.events import EventPage
from tvmci.cluster.wire_format import decode_message
from tvmci.model.diagnosis import Diagnosis
from tvmci.model.result import Result, ResultId
from tvmci.model.run import CountedRun, Run
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSpec
from tvmci_worker.node.head_connection import HeadConnection
from tvmci_worker.node.worker_status import ClusterStatus, WorkerStatus
from tvmci_worker.protocol.json_codec import decode
from tvmci_worker.protocol.toolchain import IsolationKind

_RESULT_PAGE_SIZE = 1_000
_EVENT_POLL_TIMEOUT_S = 20


@dataclass(frozen=True)
class ClusterInfo:
    """What a client must know about a cluster before it plans a run."""

    isolation: IsolationKind


class HeadClient:
    """Every method blocks, and can raise what `HeadConnection` raises. Leaving it closes `connection`."""

    def __init__(self, connection: HeadConnection) -> None:
        self.connection = connection
        self.address = connection.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def get_isolation(self) -> IsolationKind:
        return decode(ClusterInfo, self.connection.request_json("GET", "/cluster")).isolation

    def list_workers(self, timeout_s: float | None = None) -> list[WorkerStatus]:
        """Return every worker that has joined since the head started, sorted by name."""
        timeout = httpx.USE_CLIENT_DEFAULT if timeout_s is None else timeout_s
        return decode(list[WorkerStatus], self.connection.request_json("GET", "/workers", timeout=timeout))

    def get_cluster_status(self) -> ClusterStatus:
        return ClusterStatus(
            address=self.address, isolation=self.get_isolation(), workers=self.list_workers()
        )

    def find_run(self, name: str) -> Run:
        """`name` is an id, or `last`."""
        escaped_name = ascii(name)[1:-1]  # a URL cannot hold the surrogates of an undecodable argument
        return decode_message(Run, self.connection.request_json("GET", "/run", params={"name": escaped_name}))

    def list_runs(self, limit: int) -> list[CountedRun]:
        runs = self.connection.request_json("GET", "/runs", params={"limit": limit})
        return decode_message(list[CountedRun], runs)

    def read_results(self, run_id: int, job_numbers: range, *, with_details: bool) -> Iterator[Result]:
        """Yield the stored results of the consecutive `job_numbers`, requesting one page at a time."""
        for start in range(0, len(job_numbers), _RESULT_PAGE_SIZE):
            page = job_numbers[start : start + _RESULT_PAGE_SIZE]
            params = {"with_details": with_details, "first": page[0], "last": page[-1]}
            results = self.connection.request_json("GET", f"/runs/{run_id}/results", params=params)
            yield from decode_message(list[Result], results)

    def read_toolchain_specs(self, run_id: int) -> BySide[ToolchainSpec]:
        specs = self.connection.request_json("GET", f"/runs/{run_id}/toolchains")
        return decode_message(BySide[ToolchainSpec], specs)

    def read_diagnosis(self, result_id: ResultId) -> Diagnosis:
        path = f"/runs/{result_id.run_id}/diagnoses/{result_id.job_number}"
        return decode_message(Diagnosis, self.connection.request_json("GET", path))

    def request_cancel(self, run_id: int) -> None:
        self.connection.request_json("POST", f"/runs/{run_id}/cancel")

    def add_submission(self, body: bytes) -> str:
        """Send an encoded submission, and return its id once a driver has been assigned to it."""
        return str(self.connection.request_json("POST", "/submissions", content=body))

    def wait_for_submission(self, submission_id: str) -> bytes:
        """For a driver: wait without a timeout until a client sends the submission, and return it."""
        with self.connection.stream_response(
            "GET", f"/submissions/{submission_id}", timeout=None
        ) as response:
            return response.read()

    def stop_submission(self, submission_id: str) -> None:
        """Ask the submission's driver to stop, without waiting for it."""
        self.connection.request_json("DELETE", f"/submissions/{submission_id}")

    def poll_events(self, submission_id: str, offset: int) -> EventPage:
        """Return the events from `offset` on. If there are none, the head waits a few seconds for one."""
        page = self.connection.request_json(
            "GET",
            f"/submissions/{submission_id}/events",
            params={"offset": offset},
            timeout=_EVENT_POLL_TIMEOUT_S,
        )
        return decode(EventPage, page)


def connect_to_head(address_text: str) -> HeadClient:
    """Return a client, and send no request. Raises `UsageError` for a bad address or a missing token."""
    address = parse_address(address_text)
    return HeadClient(HeadConnection(address, find_token(address)))
