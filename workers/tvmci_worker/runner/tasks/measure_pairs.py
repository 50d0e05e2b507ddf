"""The `measure_pairs` task: times the two sides of a comparison in alternation."""

from __future__ import annotations

from tvmci_worker.protocol.pair_tasks import MeasurePairsRequest, MeasurePairsResponse
from tvmci_worker.protocol.status import Phase
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.measurement.board_pair import BoardPairMeasurement
from tvmci_worker.runner.measurement.worker_pairs import WorkerPairMeasurement


def run_task(request: MeasurePairsRequest, context: TaskContext) -> MeasurePairsResponse:
    """Measure both sides if the host merged them for a board, or else this side."""
    context.reporter.enter_phase(Phase.MEASURE)
    if request.base_program:
        return BoardPairMeasurement(request, context).measure_pair()
    return WorkerPairMeasurement(request, context).measure_pairs()
