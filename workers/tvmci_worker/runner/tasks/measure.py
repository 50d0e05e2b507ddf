"""The `measure` task: times a program on cores that the host has leased exclusively."""

from __future__ import annotations

from tvmci_worker.protocol.program_tasks import MeasureRequest
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.timing import LatencySamples
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.loading import load_data_set, load_program
from tvmci_worker.runner.measurement.latency import measure_latency, read_timing_metadata


def run_task(request: MeasureRequest, context: TaskContext) -> LatencySamples:
    """Load the program, and sample its latency on the first data set."""
    context.reporter.enter_phase(Phase.MEASURE)
    program = load_program(request.program, context)
    program.set_inputs(load_data_set(context))
    metadata = read_timing_metadata(context.board_session, request.program.threads)
    return measure_latency(program, metadata, run_s=request.run_s, job_timeout_s=request.job_timeout_s)
