"""With this directory on PYTHONPATH, a cluster's worker reports 32 cores and completes each task at once."""

import sys

CORE_COUNT = 32  # the driver's batches grow with the number of slots that it feeds


def patch_worker():
    from tvmci_worker.host import inventory
    from tvmci_worker.host.host import Host
    from tvmci_worker.protocol import blob_names
    from tvmci_worker.protocol.build_tasks import BuildResponse
    from tvmci_worker.protocol.checking import CheckReport
    from tvmci_worker.protocol.input_tasks import PrepareResponse
    from tvmci_worker.protocol.program_tasks import ExecuteResponse
    from tvmci_worker.protocol.status import Phase
    from tvmci_worker.protocol.task import TaskKind, TaskOutcome

    responses = {
        TaskKind.PREPARE: PrepareResponse(is_static=True),
        TaskKind.BUILD: BuildResponse(artifact_bytes=1),
        TaskKind.EXECUTE: ExecuteResponse(CheckReport()),
    }
    execute_real_task = Host._execute_task
    real_cores = inventory._detect_cores()

    async def execute_empty_task(host, task, on_event=None):
        if task.kind not in responses:
            return await execute_real_task(host, task, on_event)
        blobs = {}
        if task.kind is not TaskKind.EXECUTE:
            blobs = dict.fromkeys([blob_names.EXPECTED, blob_names.ARTIFACT], host.cache.add_bytes(b"x"))
        return TaskOutcome(response=responses[task.kind], blobs=blobs, phases_s={Phase.RUN: 0})

    Host._execute_task = execute_empty_task
    inventory._detect_cores = lambda: (real_cores * CORE_COUNT)[:CORE_COUNT]


if any("default_worker" in argument for argument in sys.orig_argv):  # the script of Ray's actor processes
    patch_worker()
