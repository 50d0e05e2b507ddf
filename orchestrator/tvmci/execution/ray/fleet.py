"""The workers that one driver knows: finds them as they join, and gives each the run's toolchains."""

import asyncio
import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmci.execution.placement import format_worker_reasons
from tvmci.execution.ray.link import WorkerLink, await_actor_call
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.node.worker import ArchiveRequiredError, WorkerToolchain
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError, UsageError
from tvmci_worker.protocol.resources import Inventory
from tvmci_worker.protocol.toolchain import InstallSpec, Toolchain, ToolchainInspection

# Returns the actor of each live worker, by its Ray node id. It blocks.
type ActorFinder = Callable[[], Mapping[str, Any]]

_DISCOVERY_INTERVAL_S = 1
_SLOW_WORKER_TIMEOUT_S = 3  # at the start, once one worker has responded
_START_POLL_INTERVAL_S = 0.02
_QUICK_FAILURE_S = 60  # an install that took longer to fail is not tried on the next worker
_logger = logging.getLogger(__name__)


def read_loop_time_s() -> float:
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class Member:
    """A worker, for as long as one link to it lasts. Times are those of the event loop."""

    link: WorkerLink
    toolchains: dict[str, WorkerToolchain] = field(default_factory=dict)  # by name
    install_errors: dict[str, str] = field(default_factory=dict)  # by toolchain name
    task_count: int = 0
    blob_digests: set[str] = field(default_factory=set)  # some of those that it is known to have
    unavailable_since_s: float | None = None  # while it is disconnected or quarantined
    install_failed_s: float = -math.inf  # when a toolchain that may yet work here first failed

    @property
    def inventory(self) -> Inventory:
        return self.link.session.inventory


@dataclass
class _Distribution:
    """A toolchain is installed once for each architecture, and the other workers get a copy.

    The dictionaries are by architecture. `originals` has the earliest install first.
    """

    spec: InstallSpec
    initial: Toolchain
    originals: dict[str, WorkerToolchain] = field(default_factory=dict)
    archive_digests: dict[str, str] = field(default_factory=dict)
    locks: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    is_removed: bool = False


class Fleet:
    """Keeps a link to every worker. `changed` is set at each change, and at least once a second."""

    def __init__(self, find_actors: ActorFinder, timeouts: ClusterTimeouts) -> None:
        self.members: dict[str, Member] = {}  # by name; those that have left stay
        self.inventories: dict[str, Inventory] = {}
        # By toolchain name and worker name. None stands for the worker that installed it.
        self.inspections: dict[tuple[str, str | None], ToolchainInspection] = {}
        self.version = 0  # rises when a worker joins, leaves, or gets a toolchain
        self.changed = asyncio.Event()
        self._find_actors = find_actors
        self._timeouts = timeouts
        self._distributions: dict[str, _Distribution] = {}  # by toolchain name
        self._node_ids: set[str] = set()  # that have a link, or are getting one
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._run_id: int | None = None

    async def connect_workers(self) -> None:
        """Wait until all present workers have responded, or one has and the others are slow.

        Raises `InfrastructureError` if there is none within `first_worker_timeout_s`.
        """
        await self._discover_workers()
        self._start_in_background(self._keep_discovering())
        started_s = read_loop_time_s()
        timeout_s = self._timeouts.first_worker_timeout_s
        if not self._node_ids:
            _logger.warning("The cluster has no worker. Waiting %d s for one.", timeout_s)
        while True:
            elapsed_s = read_loop_time_s() - started_s
            are_all_connected = len(self.members) >= len(self._node_ids)
            if self.members and (are_all_connected or elapsed_s >= _SLOW_WORKER_TIMEOUT_S):
                return
            if elapsed_s > timeout_s:
                raise InfrastructureError("the cluster has no worker; `tvmci cluster join` adds one")
            await asyncio.sleep(_START_POLL_INTERVAL_S)

    async def close(self) -> None:
        closings = [member.link.close_session() for member in self._list_connected_members()]
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, *closings, return_exceptions=True)

    async def wait_for_change(self) -> None:
        self.changed.clear()
        await self.changed.wait()

    def set_run_id(self, run_id: int) -> None:
        self._run_id = run_id
        for member in self.members.values():
            member.link.run_id = run_id

    def get_first_arch(self, toolchain_name: str) -> str:
        """Return the architecture of the worker that installed the toolchain first."""
        return next(iter(self._distributions[toolchain_name].originals))

    async def install_toolchain(self, spec: InstallSpec, initial: Toolchain) -> Toolchain:
        """Install on the first worker that can, since few may have the package index or the image.

        The other workers get their copies in the background.
        """
        distribution = _Distribution(spec, initial)
        errors: dict[str, Exception] = {}
        members = self._list_connected_members()
        members.sort(key=lambda member: (not member.link.session.is_head, member.link.name))
        for member in members:
            started_s = read_loop_time_s()
            try:
                await self._provision_member(member, distribution)
                break
            except (InfrastructureError, UsageError) as error:
                errors[member.link.name] = error
                if read_loop_time_s() > started_s + _QUICK_FAILURE_S:
                    break
        if not distribution.originals:
            message = f"no worker can install the toolchain {spec.name}:\n{format_worker_reasons(errors)}"
            if any(isinstance(error, UsageError) for error in errors.values()):
                raise UsageError(message)
            raise InfrastructureError(message)
        self._distributions[spec.name] = distribution
        for other_member in self.members.values():
            self._start_in_background(self._keep_provisioning(other_member, distribution))
        installed = member.toolchains[spec.name]
        self.inspections[spec.name, None] = installed.inspection
        return installed.toolchain

    async def remove_toolchains(self, commits: Collection[str]) -> None:
        """Stop distributing the toolchains of `commits`, and remove them from every connected worker."""
        for name, distribution in list(self._distributions.items()):
            if any(original.toolchain.commit in commits for original in distribution.originals.values()):
                distribution.is_removed = True
                del self._distributions[name]
                for member in self.members.values():
                    member.toolchains.pop(name, None)
                    member.install_errors.pop(name, None)
        self._announce_change()

        async def remove_from_worker(link: WorkerLink) -> None:
            try:
                await link.call_worker("remove_toolchains", list(commits))
            except (InfrastructureError, UsageError) as error:
                _logger.warning("The worker %s cannot remove old toolchains: %s", link.name, error)

        await asyncio.gather(*(remove_from_worker(member.link) for member in self._list_connected_members()))

    def _list_connected_members(self) -> list[Member]:
        return [member for member in self.members.values() if member.link.is_connected]

    def _start_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def _announce_change(self) -> None:
        for member in self.members.values():
            if member.link.is_connected and not member.link.quarantine_reason:
                member.unavailable_since_s = None
            elif member.unavailable_since_s is None:
                member.unavailable_since_s = read_loop_time_s()
        self.version += 1
        self.changed.set()

    async def _discover_workers(self) -> None:
        actors = await asyncio.to_thread(self._find_actors)
        for node_id, actor in actors.items():
            if node_id not in self._node_ids:
                self._node_ids.add(node_id)
                self._start_in_background(self._maintain_link(node_id, actor))

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(_DISCOVERY_INTERVAL_S)
            self.changed.set()  # so that waiting tasks check their deadlines
            try:
                await self._discover_workers()
            except Exception as error:  # such as a node that died between two of Ray's responses
                _logger.debug("Ray did not list the workers: %r", error)

    async def _maintain_link(self, node_id: str, actor: Any) -> None:
        timeout_s = self._timeouts.heartbeat_timeout_s
        try:
            with contextlib.suppress(InfrastructureError):
                session = await await_actor_call(actor.open_session.remote(), timeout_s)
                link = WorkerLink(actor, session, timeout_s, self._announce_change)
                link.run_id = self._run_id
                previous = self.members.get(link.name)
                if previous and previous.link.is_connected:
                    await link.close_session()  # the former node of this name has yet to time out
                    return
                member = Member(link)
                self.members[link.name] = member
                self.inventories[link.name] = member.inventory
                for distribution in self._distributions.values():
                    self._start_in_background(self._keep_provisioning(member, distribution))
                self._announce_change()
                await link.send_batches()
                self._announce_change()
        finally:
            self._node_ids.discard(node_id)

    async def _keep_provisioning(self, member: Member, distribution: _Distribution) -> None:
        link = member.link
        name = distribution.spec.name
        interval_s = self._timeouts.install_retry_interval_s
        while link.is_connected and name not in member.toolchains and not distribution.is_removed:
            try:
                await self._provision_member(member, distribution)
            except (InfrastructureError, UsageError) as error:
                if link.is_connected and name not in member.install_errors:
                    _logger.warning("The worker %s cannot use the toolchain %s: %s", link.name, name, error)
                    member.install_errors[name] = str(error)
                    if member.inventory.docker or distribution.spec.isolation == "process":
                        member.install_failed_s = read_loop_time_s()
                    self._announce_change()
                await asyncio.sleep(interval_s)
                interval_s *= 2

    async def _provision_member(self, member: Member, distribution: _Distribution) -> None:
        link = member.link
        arch = member.inventory.arch
        name = distribution.spec.name
        if distribution.spec.isolation == "docker" and not member.inventory.docker:
            raise InfrastructureError("it has no Docker")
        installed: WorkerToolchain | None = None
        async with distribution.locks[arch]:
            if arch not in distribution.originals:
                installed = await _install_on_worker(link, distribution)
                distribution.originals[arch] = installed
                if distribution.spec.kind == "git":  # the branch may move before another architecture builds
                    distribution.spec = replace(distribution.spec, revision=str(installed.toolchain.commit))
        if not installed:
            installed = await self._copy_toolchain(link, distribution, arch)
        if installed.inspection.code_digest != distribution.originals[arch].inspection.code_digest:
            raise InfrastructureError("its copy of TVM differs from the other workers'")
        if distribution.is_removed:
            return
        member.toolchains[name] = installed
        member.install_errors.pop(name, None)
        self.inspections[name, link.name] = installed.inspection
        self._announce_change()

    async def _copy_toolchain(
        self, link: WorkerLink, distribution: _Distribution, arch: str
    ) -> WorkerToolchain:
        origin = distribution.originals[arch].origin
        if not origin.image and not origin.manifest:  # it is tvmci's own environment
            return await _install_on_worker(link, distribution)

        async def adopt_copy(archive_digest: str | None) -> WorkerToolchain:
            adopted: WorkerToolchain = await link.call_worker(
                "adopt_toolchain", origin, distribution.initial, archive_digest
            )
            return adopted

        with contextlib.suppress(ArchiveRequiredError):
            return await adopt_copy(None)
        name = distribution.spec.name
        async with distribution.locks[arch]:
            if arch not in distribution.archive_digests:
                holders = [
                    member
                    for member in self._list_connected_members()
                    if name in member.toolchains and member.inventory.arch == arch
                ]
                if not holders:  # they have all left
                    return await _install_on_worker(link, distribution)
                holder = holders[0]
                _logger.warning("Sending the toolchain %s from %s to other workers", name, holder.link.name)
                distribution.archive_digests[arch] = await holder.link.call_worker(
                    "publish_toolchain", holder.toolchains[name].toolchain
                )
            archive_digest = distribution.archive_digests[arch]
        try:
            return await adopt_copy(archive_digest)
        except BlobMissingError:
            distribution.archive_digests.pop(arch, None)
            raise


async def _install_on_worker(link: WorkerLink, distribution: _Distribution) -> WorkerToolchain:
    installed: WorkerToolchain = await link.call_worker(
        "install_toolchain", distribution.spec, distribution.initial
    )
    return installed
