"""The `run_reproducer` task: runs a reproducer's script among its files, as a user would."""

from __future__ import annotations

import runpy
import shutil

from tvmci_worker.protocol.diagnosis_tasks import RunReproducerRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import EmptyResponse
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame


def run_task(request: RunReproducerRequest, context: TaskContext) -> EmptyResponse:
    """Copy each blob to the scratch directory under its name, and run the script there as `__main__`."""
    for name, source in context.blobs.items():
        destination = context.scratch_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
    script_path = context.scratch_directory / "repro.py"
    script_path.write_text(request.script, encoding="utf-8")
    with blame(Status.ERROR):
        runpy.run_path(str(script_path), run_name="__main__")
    return EmptyResponse()
