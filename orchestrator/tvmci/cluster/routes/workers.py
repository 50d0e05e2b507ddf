"""Routes that describe the cluster, admit workers, and report what the workers are doing."""

import asyncio
import contextlib
from typing import Any

import ray
from fastapi import APIRouter
from fastapi.responses import Response

from tvmci.cluster.admission import JoinResponse, get_own_versions
from tvmci.cluster.client import ClusterInfo
from tvmci.cluster.records import get_joined_marker_path
from tvmci.cluster.routes.responses import create_json_response
from tvmci.execution.ray.link import await_actor_call
from tvmci_worker.node.actor import find_actors
from tvmci_worker.node.ray_node import WORKER_LABEL
from tvmci_worker.node.settings import NodeSettings
from tvmci_worker.node.worker_status import WorkerStatus
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import JsonObject


def create_router(head: NodeSettings) -> APIRouter:
    router = APIRouter()
    # Computed now, so that the versions are those of the running code, even if tvmci is upgraded on disk.
    join_response = JoinResponse(
        isolation=head.isolation,
        versions=get_own_versions(),
        ray_address=head.ray_address,
        timeouts=head.timeouts,
    )

    @router.get("/cluster")
    def get_cluster_info() -> Response:
        return create_json_response(ClusterInfo(head.isolation))

    @router.post("/join")
    def admit_worker() -> Response:
        get_joined_marker_path().touch()
        return create_json_response(join_response)

    @router.get("/workers")
    async def list_workers() -> Response:
        return create_json_response(await _list_worker_statuses(head.timeouts.status_timeout_s))

    return router


async def _list_worker_statuses(timeout_s: float) -> list[WorkerStatus]:
    """Return one status for each name. Ray keeps listing a dead node after another has taken its name."""
    actors, ray_nodes = await asyncio.gather(asyncio.to_thread(find_actors), asyncio.to_thread(ray.nodes))
    queries = [
        _query_status(ray_node, actors.get(ray_node["NodeID"]), timeout_s)
        for ray_node in ray_nodes
        if WORKER_LABEL in ray_node["Labels"]
    ]
    statuses_by_name: dict[str, WorkerStatus] = {}
    for status in await asyncio.gather(*queries):
        previous = statuses_by_name.get(status.name)
        if status.details or not (previous and previous.details):
            statuses_by_name[status.name] = status
    return [statuses_by_name[name] for name in sorted(statuses_by_name)]


async def _query_status(ray_node: JsonObject, actor: Any, timeout_s: float) -> WorkerStatus:
    """`actor` is None for a dead node."""
    details = None
    if actor:
        with contextlib.suppress(InfrastructureError):
            details = await await_actor_call(actor.get_details.remote(), timeout_s)
    return WorkerStatus(
        name=ray_node["Labels"][WORKER_LABEL], ip=ray_node["NodeManagerAddress"], details=details
    )
