import tvmci
from tests.support.fake_executor import create_inventory
from tvmci.reports.json_report import encode_document
from tvmci_worker.node.worker_status import (
    ClusterStatus,
    RunningTask,
    WorkerDetails,
    WorkerStatus,
    encode_worker_status,
)
from tvmci_worker.protocol.resources import Gpu


def test_a_workers_attributes_are_the_keys_of_its_json(monkeypatch):
    details = WorkerDetails(
        inventory=create_inventory("busy", gpus=[Gpu(uuid="GPU-0", name="H100", arch="sm_90")]),
        slot_count=2,
        quarantine_reason=None,
        waiting_count=0,
        tasks=[RunningTask(run_id=7, description="build w", elapsed_s=1.5)],
    )
    busy_worker = WorkerStatus(name="busy", ip="127.0.0.1", details=details)
    gone_worker = WorkerStatus(name="gone", ip="127.0.0.1", details=None)
    status = ClusterStatus(address="head", isolation="process", workers=[busy_worker, gone_worker])
    monkeypatch.setattr("tvmci.api.cluster_status.fetch_cluster_status", lambda address: status)

    busy_document, gone_document = tvmci.get_cluster_status().workers
    assert encode_document(busy_document) == encode_worker_status(busy_worker)
    assert busy_document.gpus[0].arch == "sm_90"
    assert busy_document.tasks[0].run == "7"
    assert gone_document.state == "gone"
    assert gone_document.slots is None
