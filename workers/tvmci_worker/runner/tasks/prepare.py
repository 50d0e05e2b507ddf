"""Validates a workload's files, and writes its inputs and any expected values that the files define."""

from __future__ import annotations

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.input_tasks import PrepareRequest, PrepareResponse
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.workload import WorkloadKind
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.values import save_value


def run_task(request: PrepareRequest, context: TaskContext) -> PrepareResponse:
    """Raises `TaskFailedError` if the workload is invalid, or if TVM fails on a Python workload."""
    context.reporter.enter_phase(Phase.IMPORT)
    # The imports are late because an ONNX model is prepared without TVM, and a toolchain may lack onnx.
    if request.workload.kind is WorkloadKind.ONNX:
        from tvmci_worker.runner.workloads.onnx_data import prepare_onnx_data

        data = prepare_onnx_data(context, request.workload, request.data_sets)
    else:
        from tvmci_worker.runner.workloads.python_data import prepare_python_data

        data = prepare_python_data(context, request.workload)

    save_value(tuple(data.inputs), context.add_output(blob_names.INPUTS))
    for blob_name, expected_values in data.expected_values.items():
        save_value(tuple(expected_values), context.add_output(blob_name))
    return data.response
