"""The `execute` task: runs a program on each data set, and checks its outputs."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.program_tasks import ExecuteRequest, ExecuteResponse
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.timing import LatencySamples
from tvmci_worker.protocol.workload import WorkloadKind
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import Program
from tvmci_worker.runner.engines.loading import load_program
from tvmci_worker.runner.failures import TaskFailedError
from tvmci_worker.runner.measurement.latency import measure_latency, read_timing_metadata
from tvmci_worker.runner.program_outputs import check_outputs, report_data_set, save_outputs
from tvmci_worker.runner.values import Value, load_value

_MAX_TIMEOUT_SHARE_TO_MEASURE = 0.2  # a longer run is measured by a task of its own, with a longer timeout


def run_task(request: ExecuteRequest, context: TaskContext) -> ExecuteResponse:
    """Run all data sets, then check or save the outputs, then measure the latency if that is requested."""
    context.reporter.enter_phase(Phase.RUN)
    started_at = time.monotonic()
    program = load_program(request.program, context)
    data_sets = load_value(context.blobs[blob_names.INPUTS])
    expected_path = context.blobs.get(blob_names.EXPECTED)
    expected_values = load_value(expected_path) if expected_path else None
    outputs = []
    for index, arguments in enumerate(data_sets):
        report_data_set(context, index, len(data_sets))
        expected = expected_values[index] if expected_values else None
        outputs.append(_compute_output(request, program, arguments, expected))
    run_s = time.monotonic() - started_at

    check_report = None
    if expected_values is not None:
        context.reporter.enter_phase(Phase.CHECK)
        check_report = check_outputs(request, context, program, outputs, expected_values)
    elif request.save_outputs:
        save_outputs(request, context, program, outputs)

    if not request.also_measure or run_s >= request.job_timeout_s * _MAX_TIMEOUT_SHARE_TO_MEASURE:
        return ExecuteResponse(check_report)
    try:
        latency = _measure_first_data_set(request, context, program, data_sets, run_s)
    except TaskFailedError as error:
        error.check_report = check_report
        raise
    return ExecuteResponse(check_report, latency)


def _compute_output(request: ExecuteRequest, program: Program, arguments: Value, expected: Value) -> Any:
    try:
        program.set_inputs(arguments)
        return program.compute_output(expected)
    except TaskFailedError as error:
        is_onnx = request.program.workload.kind is WorkloadKind.ONNX
        has_other_input = not all(isinstance(argument, np.ndarray) for argument in arguments)
        if is_onnx and has_other_input and "expect a Tensor" in str(error):  # the VM's type check
            message = "TVM's importer takes a sequence or optional input for a tensor"
            raise TaskFailedError(Status.UNSUPPORTED, message) from error.__cause__
        raise


def _measure_first_data_set(
    request: ExecuteRequest, context: TaskContext, program: Program, data_sets: Value, run_s: float
) -> LatencySamples:
    context.reporter.enter_phase(Phase.MEASURE)
    report_data_set(context, 0, len(data_sets))
    if len(data_sets) > 1:
        program.set_inputs(data_sets[0])
    metadata = read_timing_metadata(context.board_session, request.program.threads)
    return measure_latency(program, metadata, run_s=run_s, job_timeout_s=request.job_timeout_s)
