"""What a toolchain's identity covers, and when an inspection is repeated."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.samples import write_file
from tvmci_worker.host.inspector import ToolchainInspector
from tvmci_worker.host.runner_digest import compute_runner_digest
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import TaskOutcome, make_failed_outcome
from tvmci_worker.protocol.toolchain import Toolchain, ToolchainInspection
from tvmci_worker.protocol.toolchain_tasks import InspectResponse

TOOLCHAIN = Toolchain("name", "python", env={"PATH": "/bin"})
INSPECTION = ToolchainInspection(
    version="0.27.0",
    code_digest="code",
    runtime_digest="runtime",
    packages_digest="packages",
    python_version="3.14.0",
    lock={},
    tool_digests={},
    has_cuda_runtime=False,
)


def create_outcome(inspection=INSPECTION, location="/venv/site-packages/tvm"):
    return TaskOutcome(InspectResponse(inspection, location))


def create_inspector(outcomes, runner_digest="runner"):
    """Each inspect task takes the first of the list `outcomes`."""

    async def read_stamp(toolchain):
        return "stamp"

    async def run_memoized(task, identity):
        await asyncio.sleep(1)
        return outcomes.pop(0)

    return ToolchainInspector(runner_digest=runner_digest, read_stamp=read_stamp, run_memoized=run_memoized)


def get_identity(toolchain=TOOLCHAIN, outcome=None, runner_digest="runner"):
    inspector = create_inspector([outcome or create_outcome()], runner_digest)
    return FakeClock().run(inspector.inspect_toolchain(toolchain)).identity


def test_the_identity_ignores_names_and_locations():
    relocated = Toolchain("other", "/other/python", env={"PATH": "/usr/bin"})
    assert get_identity(relocated, create_outcome(location="/other/site-packages/tvm")) == get_identity()


def test_the_identity_covers_the_code_the_environment_the_image_and_the_runner():
    identities = [
        get_identity(),
        get_identity(outcome=create_outcome(replace(INSPECTION, code_digest="patched"))),
        get_identity(replace(TOOLCHAIN, env={"PATH": "/bin", "CC": "clang"})),
        get_identity(replace(TOOLCHAIN, image="id")),
        get_identity(runner_digest="newer"),
    ]
    assert len(set(identities)) == len(identities)


def test_a_failed_inspection_is_repeated_and_a_successful_one_is_shared_until_it_is_forgotten():
    outcomes = [make_failed_outcome(Status.ERROR, "no LLVM"), create_outcome(), create_outcome()]
    inspector = create_inspector(outcomes)
    toolchain = replace(TOOLCHAIN, image="id", commit="abc")

    async def main():
        with pytest.raises(InfrastructureError, match="fails a tiny job: no LLVM"):
            await inspector.inspect_toolchain(toolchain)
        first, second = await asyncio.gather(*(inspector.inspect_toolchain(toolchain) for _ in range(2)))
        assert first is second
        assert first.inspection == replace(INSPECTION, image="id", commit="abc")
        assert len(outcomes) == 1

        inspector.forget_toolchain(toolchain)
        await inspector.inspect_toolchain(toolchain)
        assert outcomes == []

    FakeClock().run(main())


@pytest.mark.parametrize(
    ("path", "is_covered"),
    [("runner/tasks/build.py", True), ("protocol/task.py", True), ("host/host.py", False)],
)
def test_the_runner_digest_covers_the_code_that_runs_in_sandboxes(tmp_path, path, is_covered):
    write_file(tmp_path / path, "before")
    digest_before = compute_runner_digest(tmp_path)
    write_file(tmp_path / path, "after")
    assert (compute_runner_digest(tmp_path) != digest_before) == is_covered
