"""The `probe` task: checks that the toolchain can open a device."""

from __future__ import annotations

import tvm

from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.protocol.toolchain_tasks import ProbeRequest
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError, blame


def run_task(request: ProbeRequest, context: TaskContext) -> EmptyResponse:
    """Fail as `unschedulable` if TVM's runtime finds no device of the requested type."""
    with blame(Status.ERROR):
        device_exists = tvm.device(request.device_type).exist
    if not device_exists:
        raise TaskFailedError(Status.UNSCHEDULABLE, f"this toolchain finds no {request.device_type} device")
    return EmptyResponse()
