"""Lists a cluster's workers. In these documents, each attribute is a key of `cluster status --json`."""

from dataclasses import dataclass, field

from tvmci.api.option_reader import OptionReader
from tvmci.api.options import Isolation
from tvmci.cluster.address import find_default_address
from tvmci.cluster.client import connect_to_head
from tvmci_worker.node.worker_status import ClusterStatus, WorkerState, WorkerStatus, encode_worker_status


@dataclass(frozen=True, kw_only=True)
class GpuDocument:
    uuid: str
    name: str
    arch: str


@dataclass(frozen=True, kw_only=True)
class DeviceDocument:
    kind: str
    name: str


@dataclass(frozen=True, kw_only=True)
class TaskDocument:
    """A task that a worker is running."""

    run: str  # its run's id; empty until that is stored
    task: str  # its kind and workload
    seconds: float


@dataclass(frozen=True, kw_only=True)
class WorkerDocument:
    """A worker. For one that is gone, the JSON has only the keys up to `state`."""

    name: str
    ip: str
    state: WorkerState
    arch: str | None = None
    cpu_model: str | None = None
    cpu_features: list[str] = field(default_factory=list)
    cores: list[list[int]] = field(default_factory=list)  # the CPUs of each
    memory_bytes: int | None = None
    gpus: list[GpuDocument] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    docker: str | None = None  # the engine's version
    devices: list[DeviceDocument] = field(default_factory=list)
    slots: int | None = None
    trouble: str | None = None  # why it is quarantined
    waiting: int | None = None  # the number of its tasks that wait for a lease
    tasks: list[TaskDocument] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ClusterReport:
    """A cluster, and every worker that has joined it."""

    address: str
    isolation: Isolation
    workers: list[WorkerDocument]


def get_cluster_status(*, cluster: str | None = None) -> ClusterReport:
    """Return the workers of `cluster`, or else of TVMCI_CLUSTER or of this machine's cluster."""
    status = fetch_cluster_status(OptionReader(cluster=cluster).read_text("cluster"))
    workers = [_create_worker_document(worker) for worker in status.workers]
    return ClusterReport(address=status.address, isolation=status.isolation, workers=workers)


def fetch_cluster_status(address: str | None) -> ClusterStatus:
    """Ask the head at `address`, or at the default address, for its status."""
    with connect_to_head(address or find_default_address()) as client:
        return client.get_cluster_status()


def _create_worker_document(worker: WorkerStatus) -> WorkerDocument:
    fields = encode_worker_status(worker)
    fields["state"] = worker.state
    fields["gpus"] = [GpuDocument(**gpu) for gpu in fields.get("gpus", ())]
    fields["devices"] = [DeviceDocument(**device) for device in fields.get("devices", ())]
    fields["tasks"] = [TaskDocument(**task) for task in fields.get("tasks", ())]
    return WorkerDocument(**fields)
