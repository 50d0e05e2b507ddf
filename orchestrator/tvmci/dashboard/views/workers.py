"""The workers, live from a cluster's head or as the database has seen them."""

from dataclasses import dataclass

from tvmci.dashboard.parameters import ServicesParameter
from tvmci.dashboard.views.runs import RunRow, list_active_run_rows
from tvmci.store.workers import list_worker_inventories
from tvmci_worker.node.worker_status import encode_worker_status
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.json_codec import JsonObject

_HEAD_TIMEOUT_S = 6


@dataclass(frozen=True, kw_only=True)
class WorkersResponse:
    """Without a `cluster` that answers, `workers` are the machines that have given results."""

    cluster: str | None
    problem: str | None
    workers: list[JsonObject]
    queue: list[RunRow]


def get_workers(services: ServicesParameter) -> WorkersResponse:
    """The cluster's workers with their tasks, and the runs that are going."""
    head = services.head
    problem = None
    workers = None
    if head:
        try:
            workers = [
                encode_worker_status(status) for status in head.list_workers(timeout_s=_HEAD_TIMEOUT_S)
            ]
        except (InfrastructureError, UsageError) as error:
            problem = str(error)
    if workers is None:
        workers = list_worker_inventories(services.database)
    return WorkersResponse(
        cluster=head.address if head else None,
        problem=problem,
        workers=workers,
        queue=list_active_run_rows(services.database),
    )
