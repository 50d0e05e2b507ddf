"""What a cluster's workers are doing, and the JSON that `cluster status` and the dashboard give for it."""

from dataclasses import dataclass
from enum import StrEnum

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Inventory
from tvmci_worker.protocol.toolchain import IsolationKind


class WorkerState(StrEnum):
    IDLE = "idle"
    BUSY = "busy"
    QUARANTINED = "set aside"  # too many of its tasks failed, so it gets none for a while
    GONE = "gone"  # it has left, or does not respond


@dataclass(frozen=True, kw_only=True)
class RunningTask:
    """A task that holds a lease on a worker."""

    run_id: int | None  # None until its run has been stored
    description: str  # the task's kind and workload
    elapsed_s: float


@dataclass(frozen=True, kw_only=True)
class WorkerDetails:
    """What a worker reports about itself."""

    inventory: Inventory
    slot_count: int
    quarantine_reason: str | None
    waiting_count: int  # of the tasks that wait for a lease
    tasks: list[RunningTask]

    @property
    def state(self) -> WorkerState:
        if self.quarantine_reason:
            return WorkerState.QUARANTINED
        return WorkerState.BUSY if self.tasks else WorkerState.IDLE


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """A worker that has joined the cluster at some time. One that is gone has no `details`."""

    name: str
    ip: str
    details: WorkerDetails | None

    @property
    def state(self) -> WorkerState:
        return self.details.state if self.details else WorkerState.GONE


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    address: str
    isolation: IsolationKind
    workers: list[WorkerStatus]  # sorted by name


def encode_cluster_status(status: ClusterStatus) -> JsonObject:
    """Return the public JSON of `status`."""
    return {
        "address": status.address,
        "isolation": status.isolation,
        "workers": [encode_worker_status(worker) for worker in status.workers],
    }


def encode_worker_status(status: WorkerStatus) -> JsonObject:
    """Return the public JSON of `status`. A worker that is gone has only `name`, `ip` and `state`."""
    encoded: JsonObject = {"name": status.name, "ip": status.ip, "state": status.state.value}
    if status.details:
        encoded.update(_encode_details(status.details))
    return encoded


def _encode_details(details: WorkerDetails) -> JsonObject:
    inventory = details.inventory
    return {
        "arch": inventory.arch,
        "cpu_model": inventory.cpu_model,
        "cpu_features": inventory.cpu_features,
        "cores": inventory.cores,
        "memory_bytes": inventory.memory_bytes,
        "gpus": [{"uuid": gpu.uuid, "name": gpu.name, "arch": gpu.arch} for gpu in inventory.gpus],
        "labels": inventory.labels,
        "docker": inventory.docker,
        "devices": [{"kind": device.kind, "name": device.name} for device in inventory.devices],
        "slots": details.slot_count,
        "trouble": details.quarantine_reason,
        "waiting": details.waiting_count,
        "tasks": [_encode_task(task) for task in details.tasks],
    }


def _encode_task(task: RunningTask) -> JsonObject:
    return {
        "run": "" if task.run_id is None else str(task.run_id),
        "task": task.description,
        "seconds": round(task.elapsed_s, 1),
    }
