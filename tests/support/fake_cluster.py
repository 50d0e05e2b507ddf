"""A cluster inside one event loop: real session servers and workers, with fakes for Ray, hosts and the head."""

import asyncio
import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from tests.support.fake_executor import create_inventory
from tvmci.execution.ray.executor import RayExecutor, RayExecutorOptions
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.toolchains.manifest import ToolchainOrigin
from tvmci_worker.node.actor import SessionServer
from tvmci_worker.node.settings import NodeSettings
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.protocol.pair_tasks import PairOutcome
from tvmci_worker.protocol.task import EmptyResponse, TaskOutcome
from tvmci_worker.protocol.toolchain import ToolchainInspection

TIMEOUTS = ClusterTimeouts()
WORKER_WAIT_TIMEOUT_S = 120
_CACHE_SIZE_BYTES = 1 << 30


def create_node_settings(name="node", **fields):
    """Create a worker's settings. `fields` override any of them."""
    settings = NodeSettings(
        name=name,
        head_address="http://10.0.0.5:8470",
        ip="10.0.0.6",
        home=Path("/fake/home"),
        runtime_directory=Path("/fake/runtime"),
        cache_size_bytes=_CACHE_SIZE_BYTES,
        max_slot_count=None,
        docker_version=None,
    )
    return replace(settings, **fields)


async def complete_task(task, on_event):
    return TaskOutcome(response=EmptyResponse())


class FakeHost:
    """Stands in for `Host`. It installs a toolchain as the image `image of NAME`, at the spec's revision.

    Attributes:
        handle_task: `async (task, on_event) -> TaskOutcome`.
        install_error: If set, installing and adopting raise it.
    """

    def __init__(self, name, cache):
        self.name = name
        self.cache = cache
        self.toolchain_store = self
        self.leases = SimpleNamespace(holding=[], waiting=[])
        self.handle_task = complete_task
        self.install_error = None
        self.install_duration_s = 0
        self.code_digest = "code"
        self.tasks = []
        self.installed_names = []
        self.adopted_names = []
        self.removed_commits = []
        self.close_count = 0

    async def run_task(self, task, on_event=None):
        self.tasks.append(task)
        return await self.handle_task(task, on_event)

    async def run_pair(self, pair):
        return PairOutcome(base=await self.run_task(pair.base), head=await self.run_task(pair.head))

    async def install_toolchain(self, spec, initial):
        await asyncio.sleep(self.install_duration_s)
        if self.install_error:
            raise self.install_error
        self.installed_names.append(spec.name)
        return self._localize_toolchain(initial, commit=spec.revision or None)

    async def adopt_toolchain(self, origin, initial, fetch_archive):
        if self.install_error:
            raise self.install_error
        await fetch_archive()
        self.adopted_names.append(initial.name)
        return self._localize_toolchain(initial, commit=origin.lock["commit"])

    def get_origin(self, toolchain):
        return ToolchainOrigin(image=toolchain.image, manifest=None, lock={"commit": toolchain.commit})

    async def require_blob(self, digest):
        return f"/fake/{digest}"

    async def refresh_toolchain(self, toolchain):
        pass

    async def inspect_toolchain(self, toolchain):
        return ToolchainInspection(
            version=toolchain.name,
            code_digest=self.code_digest,
            runtime_digest="runtime",
            packages_digest="packages",
            python_version=f"python of {self.name}",
            lock={},
            tool_digests={},
            has_cuda_runtime=False,
        )

    async def get_identity(self, toolchain):
        return hashlib.sha256(toolchain.name.encode() if toolchain else b"").hexdigest()

    async def remove_toolchains(self, commits):
        self.removed_commits += sorted(commits)

    async def close(self):
        self.close_count += 1

    def _localize_toolchain(self, initial, commit):
        return replace(
            initial, python=f"/{self.name}/python", image=f"image of {initial.name}", commit=commit
        )


class FakeHeadConnection:
    """Stands in for `HeadConnection`, and copies uploads into the head's cache."""

    def __init__(self, outputs):
        self._outputs = outputs

    def find_missing_blobs(self, store, paths_by_digest):
        return paths_by_digest

    def upload_blobs(self, store, paths_by_digest):
        for path in paths_by_digest.values():
            self._outputs.add_file(path)


class FakeActor:
    """Stands in for the handle of a Ray actor. While `is_reachable` is false, its calls never return."""

    def __init__(self, server, host):
        self.server = server
        self.host = host
        self.is_reachable = True

    def __getattr__(self, method_name):
        async def call_server(*arguments):
            await self._block_if_unreachable()
            result = await getattr(self.server, method_name)(*arguments)
            await self._block_if_unreachable()
            return result

        return SimpleNamespace(remote=call_server)

    async def _block_if_unreachable(self):
        if not self.is_reachable:
            await asyncio.Event().wait()


class FakeCluster:
    def __init__(self, directory):
        self._directory = directory
        self.outputs = BlobCache(directory / "outputs", _CACHE_SIZE_BYTES)
        self.uploads = BlobCache(directory / "uploads", _CACHE_SIZE_BYTES)
        self.actors = {}  # by node id, which is the worker's name

    def add_worker(self, name, *, is_head=False, slot_count=1, **inventory_fields):
        """Return the new worker's `FakeActor`."""
        host = FakeHost(name, BlobCache(self._directory / name, _CACHE_SIZE_BYTES))
        server = SessionServer(
            create_node_settings(name, is_head=is_head, max_slot_count=slot_count),
            create_inventory(name, **inventory_fields),
            FakeHeadConnection(self.outputs),
            lambda *arguments, **keywords: host,
        )
        self.actors[name] = FakeActor(server, host)
        return self.actors[name]

    @contextlib.asynccontextmanager
    async def open_executor(self, **option_fields):
        """Start a driver. `option_fields` set its `RayExecutorOptions`."""
        options = RayExecutorOptions(
            timeouts=TIMEOUTS, worker_wait_timeout_s=WORKER_WAIT_TIMEOUT_S, **option_fields
        )
        async with RayExecutor(self.outputs, self.uploads, options, lambda: dict(self.actors)) as executor:
            yield executor
