"""Results and runs with default fields, for tests of what reads them."""

from dataclasses import replace

from tests.support.fake_clock import START_TIME
from tvmci.model.job import JobKey
from tvmci.model.result import Result
from tvmci.model.run import Run, RunState
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo
from tvmci_worker.protocol.status import Status

TOOLCHAIN_INFO = ToolchainInfo(
    name="current", version="0.27", code_digest="code", python_version="3.11", lock={}
)
RUN = Run(
    id=1,
    state=RunState.FINISHED,
    title="t",
    started_at=START_TIME,
    duration_s=1.5,
    job_count=3,
    toolchains=BySide(head=TOOLCHAIN_INFO),
    target_names={"llvm": "cpu"},
    known_failures_path="known.toml",
)


def create_result(job_number=1, workload="w", status=Status.PASS, **fields):
    """Create a result of RUN. `fields` override any of its fields."""
    key = JobKey(workload, "llvm", "default")
    result = Result(run_id=RUN.id, job_number=job_number, key=key, toolchain="current", status=status)
    return replace(result, **fields)
