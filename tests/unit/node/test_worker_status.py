"""The public JSON of a worker's status."""

from dataclasses import replace

from tests.support.fake_executor import create_inventory
from tvmci_worker.node.worker_status import (
    RunningTask,
    WorkerDetails,
    WorkerState,
    WorkerStatus,
    encode_worker_status,
)
from tvmci_worker.protocol.resources import Device, Gpu

DETAILS = WorkerDetails(
    inventory=create_inventory(
        "a", gpus=[Gpu("GPU-0", "H100", "sm_90")], devices=[Device("vulkan", "Arc", env={"KEY": "private"})]
    ),
    slot_count=2,
    quarantine_reason=None,
    waiting_count=1,
    tasks=[
        RunningTask(run_id=7, description="build mlp", elapsed_s=1.26),
        RunningTask(run_id=None, description="resolve", elapsed_s=0),
    ],
)


def test_a_present_worker_has_the_documented_keys():
    assert encode_worker_status(WorkerStatus(name="a", ip="10.0.0.6", details=DETAILS)) == {
        "name": "a",
        "ip": "10.0.0.6",
        "state": "busy",
        "arch": "x86_64",
        "cpu_model": "fake CPU",
        "cpu_features": ["avx2"],
        "cores": [[0], [1]],
        "memory_bytes": 8 << 30,
        "gpus": [{"uuid": "GPU-0", "name": "H100", "arch": "sm_90"}],
        "labels": [],
        "docker": None,
        "devices": [{"kind": "vulkan", "name": "Arc"}],
        "slots": 2,
        "trouble": None,
        "waiting": 1,
        "tasks": [
            {"run": "7", "task": "build mlp", "seconds": 1.3},
            {"run": "", "task": "resolve", "seconds": 0},
        ],
    }


def test_a_worker_that_is_gone_has_only_its_name_and_address():
    encoded = encode_worker_status(WorkerStatus(name="a", ip="10.0.0.6", details=None))
    assert encoded == {"name": "a", "ip": "10.0.0.6", "state": "gone"}


def test_a_quarantine_outranks_running_tasks():
    assert replace(DETAILS, tasks=[]).state is WorkerState.IDLE
    assert replace(DETAILS, quarantine_reason="disk full").state.value == "set aside"
