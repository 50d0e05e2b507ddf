"""The `build` task: imports a workload and compiles it to an artifact."""

from __future__ import annotations

from tvmci_worker.protocol.build_tasks import BuildRequest, BuildResponse
from tvmci_worker.runner.compilation import build_artifact
from tvmci_worker.runner.context import TaskContext


def run_task(request: BuildRequest, context: TaskContext) -> BuildResponse:
    """Build the artifact. The `trace` and `measure_pairs` tasks run the same code."""
    return build_artifact(request, context)
