"""The process on the head that serves HTTP to clients, workers and drivers. The supervisor starts it."""

import asyncio
import socket
import time

import uvicorn
from ray.job_submission import JobSubmissionClient
from starlette.types import ASGIApp

from tvmci.cluster.blob_stores import open_blob_stores
from tvmci.cluster.driver_pool import DriverPool
from tvmci.cluster.guard import create_guarded_app
from tvmci.cluster.network import LOOPBACK_IP
from tvmci.cluster.routes import blobs, runs, submissions, workers
from tvmci.store.database import Database
from tvmci_worker.node.head_connection import PROTOCOL_HEADER, PROTOCOL_VERSION
from tvmci_worker.node.ray_node import connect_to_ray
from tvmci_worker.node.settings import NodeSettings, initialize_node_process

_POLL_INTERVAL_S = 0.1
_KEEP_ALIVE_TIMEOUT_S = 60  # longer than a client keeps an idle connection


def _create_app(head: NodeSettings) -> ASGIApp:
    database = Database(None)  # the supervisor has set TVMCI_DB
    database.name = "the cluster"  # error messages must not tell clients where the database is
    drivers = DriverPool(JobSubmissionClient(f"http://{LOOPBACK_IP}:{head.jobs_api_port}"))
    routers = [
        blobs.create_router(open_blob_stores(head)),
        runs.create_router(database),
        submissions.create_router(drivers),
        workers.create_router(head),
    ]
    return create_guarded_app(routers, head.token_path.read_text())


def _wait_for_jobs_api(port: int) -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK_IP, port)) == 0:
                return
        time.sleep(_POLL_INTERVAL_S)


async def _serve_requests(head: NodeSettings) -> None:
    config = uvicorn.Config(
        _create_app(head),
        host=head.ip,
        port=head.service_port,
        headers=[(PROTOCOL_HEADER, PROTOCOL_VERSION)],
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=0,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
    )
    await uvicorn.Server(config).serve()


def main() -> None:
    head = initialize_node_process()
    _wait_for_jobs_api(head.jobs_api_port)
    connect_to_ray(head)
    asyncio.run(_serve_requests(head))


if __name__ == "__main__":
    main()
