"""Converts an ONNX workload to a Relax module with TVM's importer."""

from __future__ import annotations

import importlib.util
from typing import Any

from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import WorkloadDescription
from tvmci_worker.runner.compat.modules import import_onnx_frontend
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import TaskFailedError, blame


def import_onnx_model(workload: WorkloadDescription, context: TaskContext) -> Any:
    """Return the IRModule of the model, with the sizes of `workload.dims` bound.

    Raises:
        TaskFailedError: The toolchain lacks onnx, the model is unreadable, or the importer fails.
    """
    if not importlib.util.find_spec("onnx"):
        message = "the toolchain lacks the onnx package, which TVM's importer needs"
        raise TaskFailedError(Status.UNSCHEDULABLE, message)
    from tvmci_worker.runner.workloads.onnx_model import bind_dims, get_model_path, load_model

    model = load_model(get_model_path(context, workload))
    bind_dims(model, workload.dims)
    with blame(Status.ERROR):
        return import_onnx_frontend().from_onnx(model)
