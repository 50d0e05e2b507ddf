"""The Ray actor on each worker. Drivers send it calls in batches, and it cancels those of a silent driver."""

import asyncio
import contextlib
import functools
import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvmci_worker.host.host import Host
from tvmci_worker.host.inventory import detect_inventory
from tvmci_worker.host.leases import LEASE_OWNER
from tvmci_worker.node.head_connection import HeadConnection
from tvmci_worker.node.health import HealthMonitor
from tvmci_worker.node.ray_node import WORKER_LABEL
from tvmci_worker.node.settings import NodeSettings, initialize_node_process
from tvmci_worker.node.worker import ArchiveRequiredError, Worker
from tvmci_worker.node.worker_status import RunningTask, WorkerDetails
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.resources import Inventory

_BATCHING_DELAY_S = 0.02  # a reply that is ready waits this long for more results
_EXPIRY_CHECK_INTERVAL_S = 1
_HEAD_SECRET_VARIABLES = (
    "TVMCI_DB",
    "PGPASSWORD",
    "RAY_AUTH_TOKEN_PATH",
)  # a source build would inherit them


class Call(NamedTuple):
    """A call of a method of `Worker`. The driver matches the result by `number`."""

    number: int
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class SessionInfo:
    """What a driver learns when it opens a session."""

    session_id: str
    inventory: Inventory
    slot_count: int
    identity: str  # of tasks without a toolchain
    is_head: bool


@dataclass
class Reply:
    """The response to one batch of calls."""

    results: dict[int, Any] = field(default_factory=dict)  # a value or an exception, by call number
    warnings: list[str] = field(default_factory=list)
    other_call_count: int | None = None  # of other drivers; None if the reply reports no status
    quarantine_reason: str | None = None


@dataclass
class _Session:
    last_contact_s: float
    run_id: int | None = None
    calls: set[asyncio.Task[None]] = field(default_factory=set)
    reply: Reply = field(default_factory=Reply)
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)


class SessionServer(logging.Handler):
    """Keeps one session for each driver, and creates a `Worker` for as long as there are sessions.

    As a logging handler, it forwards the host's warnings to the driver whose call caused them.
    """

    def __init__(
        self,
        settings: NodeSettings,
        inventory: Inventory,
        head: HeadConnection,
        host_type: Callable[..., Host],
    ) -> None:
        super().__init__()
        self._settings = settings
        self._timeouts = settings.timeouts
        self._inventory = inventory
        self._head = head
        self._host_type = host_type
        cpu_count = sum(map(len, inventory.cores))
        self._slot_count = min(settings.max_slot_count or cpu_count, cpu_count)
        self._health = HealthMonitor(settings.timeouts, _read_loop_time_s)
        self._sessions: dict[str, _Session] = {}
        self._worker: Worker | None = None
        self._expiry_task: asyncio.Task[None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if session := self._sessions.get(LEASE_OWNER.get()):
            session.reply.warnings.append(record.getMessage())

    async def open_session(self) -> SessionInfo:
        worker = self._worker or self._start_worker()
        session_id = uuid.uuid4().hex
        self._sessions[session_id] = _Session(last_contact_s=_read_loop_time_s())
        return SessionInfo(
            session_id=session_id,
            inventory=self._inventory,
            slot_count=self._slot_count,
            identity=await worker.host.get_identity(None),
            is_head=self._settings.is_head,
        )

    async def exchange_batch(
        self, session_id: str, run_id: int | None, calls: list[Call], blobs: list[bytes]
    ) -> Reply:
        """Start `calls`, and reply when there is a result, a heartbeat is due, or the next batch arrives."""
        session = self._sessions[session_id]
        worker = self._worker
        assert worker
        session.run_id = run_id
        session.last_contact_s = _read_loop_time_s()
        session.wakeup.set()
        wakeup = asyncio.Event()
        session.wakeup = wakeup
        for blob in blobs:
            with contextlib.suppress(OSError):  # the task that needs the blob reports the error
                worker.host.cache.add_bytes(blob)
        LEASE_OWNER.set(session_id)
        for call in calls:
            task = asyncio.create_task(self._execute_call(worker, session, call))
            session.calls.add(task)
            task.add_done_callback(session.calls.discard)

        timeout_s = _BATCHING_DELAY_S if session.reply.results else self._timeouts.heartbeat_interval_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await wakeup.wait()
        if wakeup is not session.wakeup:  # the reply to the newer batch carries the results
            return Reply()
        reply = session.reply
        session.reply = Reply()
        other_sessions = [other for other in self._sessions.values() if other is not session]
        reply.other_call_count = sum(len(other.calls) for other in other_sessions)
        reply.quarantine_reason = self._health.get_quarantine_reason()
        return reply

    async def close_session(self, session_id: str) -> None:
        """Cancel the session's calls, and wait until they have ended."""
        session = self._sessions.pop(session_id, None)
        if session and session.calls:
            for call in session.calls:
                call.cancel()
            await asyncio.wait(session.calls)
        if self._worker:
            self._worker.release_session(session_id)

    async def get_details(self) -> WorkerDetails:
        leases = self._worker.host.leases if self._worker else None
        run_ids = {session_id: session.run_id for session_id, session in self._sessions.items()}
        tasks = [
            RunningTask(run_id=run_ids.get(lease.owner), description=lease.purpose, elapsed_s=lease.elapsed_s)
            for lease in (leases.holding if leases else ())
        ]
        # A device's mounts and environment stay on its machine.
        devices = [replace(device, nodes=[], mounts=[], env={}) for device in self._inventory.devices]
        return WorkerDetails(
            inventory=replace(self._inventory, devices=devices),
            slot_count=self._slot_count,
            quarantine_reason=self._health.get_quarantine_reason(),
            waiting_count=len(leases.waiting) if leases else 0,
            tasks=tasks,
        )

    def _start_worker(self) -> Worker:
        def create_host(fetch_blob: object) -> Host:
            return self._host_type(
                self._settings.home,
                self._inventory,
                slot_count=self._slot_count,
                cache_size_bytes=self._settings.cache_size_bytes,
                fetch_blob=fetch_blob,
            )

        try:
            self._worker = Worker(create_host, self._head, self._health, self._timeouts)
        except OSError as error:
            # Under a new workload name, so that every failed start counts.
            self._health.record_failure(uuid.uuid4().hex, str(error))
            raise
        self._expiry_task = asyncio.create_task(self._expire_sessions(self._worker))
        return self._worker

    async def _execute_call(self, worker: Worker, session: _Session, call: Call) -> None:
        try:
            result = await getattr(worker, call.method)(*call.arguments)
        except (InfrastructureError, UsageError, ArchiveRequiredError) as error:
            result = error
        except Exception as error:
            result = InfrastructureError(str(error) if isinstance(error, OSError) else repr(error))
        session.reply.results[call.number] = result
        session.wakeup.set()

    async def _expire_sessions(self, worker: Worker) -> None:
        """Close the sessions of silent drivers, and the host after `idle_timeout_s` without a session."""
        last_active_s = _read_loop_time_s()
        while self._sessions or _read_loop_time_s() < last_active_s + self._timeouts.idle_timeout_s:
            now_s = _read_loop_time_s()
            for session_id, session in list(self._sessions.items()):
                last_active_s = now_s
                if now_s > session.last_contact_s + self._timeouts.heartbeat_timeout_s:
                    await self.close_session(session_id)
            await asyncio.sleep(_EXPIRY_CHECK_INTERVAL_S)
        self._worker = None
        await worker.host.close()


class WorkerActor(SessionServer):
    """The session server of the node that Ray starts this actor on."""

    def __init__(self) -> None:
        settings = initialize_node_process()
        head = HeadConnection(settings.head_address, settings.token_path.read_text())
        for name in _HEAD_SECRET_VARIABLES:
            os.environ.pop(name, None)
        inventory = detect_inventory(settings.home)
        inventory = replace(inventory, name=settings.name, docker=settings.docker_version)
        super().__init__(settings, inventory, head, Host)
        logging.getLogger("tvmci_worker").addHandler(self)


def _read_loop_time_s() -> float:
    return asyncio.get_running_loop().time()


@functools.cache  # Ray never frees an actor class
def _get_actor_class() -> Any:
    import ray

    return ray.remote(WorkerActor)


def find_actors() -> dict[str, Any]:
    """Return the actor of each live worker, by its Ray node id. One that is missing or dead is started."""
    import ray

    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and WORKER_LABEL in node["Labels"]]
    return {node_id: _get_or_start_actor(node_id) for node_id in node_ids}


def _get_or_start_actor(node_id: str) -> Any:
    actor_class = _get_actor_class().options(
        name=node_id,
        namespace="tvmci",
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        label_selector={"ray.io/node-id": node_id},
    )
    return actor_class.remote()
