"""The interface between the code that decides which tasks to run and the code that runs them."""

from collections.abc import Collection, Mapping
from typing import Protocol

from tvmci.execution.placement import PlacementMismatch
from tvmci_worker.protocol.pair_tasks import PairOutcome, PairTask
from tvmci_worker.protocol.resources import Inventory, ResourceRequest
from tvmci_worker.protocol.task import EventHandler, Task, TaskOutcome
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection


class Executor(Protocol):
    """Runs tasks on workers: `LocalExecutor` on this machine, and `RayExecutor` on a cluster."""

    @property
    def workers(self) -> Mapping[str, Inventory]:
        """Every worker that has been seen, by name, including those that have left."""

    @property
    def slot_count(self) -> int:
        """How many tasks can run concurrently. It rises when workers join."""

    def set_run_id(self, run_id: int) -> None:
        """Attribute the following tasks to the run `run_id`."""

    def warm_sandboxes(self, toolchain: Toolchain, job_count: int) -> None:
        """Start sandboxes in the background for up to `job_count` jobs. This is only a hint."""

    def register_blob(self, digest: str, path: str) -> None:
        """Record that the file at `path`, on the driver's machine, has the content of the blob `digest`."""

    async def fetch_blob(self, digest: str) -> str:
        """Return the path of the blob `digest` on the driver's machine. Raises `BlobMissingError`."""

    async def get_mismatch_reason(self, resources: ResourceRequest) -> PlacementMismatch | None:
        """Return why no worker satisfies `resources`, or None if one does."""

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> Toolchain:
        """Install `spec` if necessary. Return `initial` with the resulting interpreter, image and commit."""

    async def inspect_toolchain(self, toolchain: Toolchain, worker: str | None = None) -> ToolchainInspection:
        """Return what `toolchain` contains on `worker` or, by default, on the worker that installed it."""

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        """Uninstall the toolchains that were built from `commits`, unless another run is using them."""

    async def list_eligible_workers(self, task: Task[object]) -> dict[str, int]:
        """Return the slot count of each worker that can run `task`, the least busy first.

        Raises `UnschedulableError` if there is none.
        """

    async def run_task[R](self, task: Task[R], on_event: EventHandler | None = None) -> TaskOutcome[R]:
        """Run `task`, passing the events that it sends to `on_event`.

        Raises `InfrastructureError` if the task has no outcome.
        """

    async def run_pair(self, task: PairTask) -> PairOutcome:
        """Run both sides of `task` on one lease. Raises `InfrastructureError` if they have no outcome."""
