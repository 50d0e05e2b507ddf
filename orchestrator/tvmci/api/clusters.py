"""Starts, joins and stops a cluster. A node outlives the process that started it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.api.option_reader import OptionReader, check_integer, convert_to_text
from tvmci.api.options import (
    DEFAULT_HEAD_PORT,
    DEFAULT_LISTEN_ADDRESS,
    DEFAULT_WORKER_WAIT_TIMEOUT_S,
    MAX_HEAD_PORT,
    Isolation,
    PathArgument,
    ValueOrList,
)

if TYPE_CHECKING:
    from tvmci.cluster.nodes import StartedNode, WorkerOptions


@dataclass(frozen=True, kw_only=True)
class WorkerNode:
    """A node that this process has started."""

    address: str  # the head's
    name: str
    _node: StartedNode = field(repr=False)

    def wait_for_exit(self) -> None:
        """Block until the node has been stopped."""
        self._node.wait_for_exit()

    def stop(self) -> None:
        """Stop the node. Its runs can be resumed."""
        self._node.stop()


@dataclass(frozen=True, kw_only=True)
class HeadNode(WorkerNode):
    """A head that this process has started."""

    token_file: Path
    database_name: str  # without a password
    is_loopback: bool  # only this machine can reach it

    @property
    def join(self) -> str:
        """The shell command that adds a worker. It reads the token from `token_file`."""
        return f"TVMCI_TOKEN=$(cat {shlex.quote(str(self.token_file))}) tvmci cluster join {self.address}"


def start_cluster(
    *,
    listen: str = DEFAULT_LISTEN_ADDRESS,
    port: int = DEFAULT_HEAD_PORT,
    isolation: Isolation = "docker",
    patience: int = DEFAULT_WORKER_WAIT_TIMEOUT_S,
    no_worker: bool = False,
    name: str | None = None,
    label: ValueOrList[str] | None = None,
    jobs: int | None = None,
    db: PathArgument | None = None,
) -> HeadNode:
    """Make this machine the head of a cluster and, unless `no_worker` is set, its first worker."""
    from tvmci.cluster.nodes import HeadOptions, start_head
    from tvmci.cluster.records import get_saved_token_path
    from tvmci.store.database import Database

    reader = OptionReader(isolation=isolation, no_worker=no_worker, db=db)
    worker_options = _read_worker_options(OptionReader(name=name, label=label, jobs=jobs))
    listen = convert_to_text("listen", listen)
    port = check_integer("port", port, minimum=1, maximum=MAX_HEAD_PORT)
    worker_wait_timeout_s = check_integer("patience", patience, minimum=0)
    with Database(reader.read_text("db")) as database:  # migrates it, or fails, before any node starts
        head_options = HeadOptions(
            database_url=database.url,
            listen=listen,
            port=port,
            isolation=reader.read_isolation() or "docker",
            is_worker=not reader.read_flag("no_worker"),
            worker_wait_timeout_s=worker_wait_timeout_s,
        )
    node = start_head(head_options, worker_options)
    return HeadNode(
        address=node.address,
        name=node.name,
        token_file=get_saved_token_path(),
        database_name=database.name,
        is_loopback=node.is_loopback,
        _node=node,
    )


def join_cluster(
    address: str, *, name: str | None = None, label: ValueOrList[str] | None = None, jobs: int | None = None
) -> WorkerNode:
    """Make this machine a worker of the head at `address`, whose token is in TVMCI_TOKEN."""
    from tvmci.cluster import nodes

    worker_options = _read_worker_options(OptionReader(name=name, label=label, jobs=jobs))
    node = nodes.join_cluster(convert_to_text("address", address), worker_options)
    return WorkerNode(address=node.address, name=node.name, _node=node)


def stop_cluster(*, name: str | None = None) -> list[str]:
    """Stop the node `name`, or all that tvmci has started on this machine, and return their names."""
    from tvmci.cluster.nodes import stop_nodes

    return stop_nodes(OptionReader(name=name).read_text("name"))


def _read_worker_options(reader: OptionReader) -> WorkerOptions:
    from tvmci.cluster.nodes import WorkerOptions

    return WorkerOptions(
        name=reader.read_text("name"),
        slot_count=reader.read_integer("jobs", minimum=1),
        labels=reader.read_texts("label"),
    )
