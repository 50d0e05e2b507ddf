"""Starts and stops this machine's nodes. Each runs in the background, under its own `supervisor`."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tvmci.cluster.address import DEFAULT_PORT, TOKEN_VARIABLE, find_token, parse_address, read_token_variable
from tvmci.cluster.admission import request_admission
from tvmci.cluster.client import HeadClient
from tvmci.cluster.network import LOOPBACK_IP, choose_listen_ip, find_source_ip, list_own_ips, probe_port
from tvmci.cluster.processes import stop_supervised_processes, stop_supervisor
from tvmci.cluster.records import (
    get_log_path,
    get_record_path,
    get_saved_token_path,
    is_supervisor_running,
    read_node_records,
)
from tvmci.common.errors import suggest_name
from tvmci.common.home import get_cache_size_bytes, get_home
from tvmci_worker.host.locks import try_lock
from tvmci_worker.node.head_connection import HeadConnection, HeadUnreachableError
from tvmci_worker.node.ray_node import RAY_DIRECTORY_VARIABLE
from tvmci_worker.node.settings import SETTINGS_VARIABLE, NodeSettings, encode_node_settings
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.toolchain import IsolationKind

_SUPERVISOR_COMMAND = [sys.executable, "-P", "-m", "tvmci.cluster.supervisor"]
# What Ray accepts as a label's value.
_NAME_PATTERN = re.compile(r"[A-Za-z\d]([A-Za-z\d_.-]{0,61}[A-Za-z\d])?", re.ASCII)
_MAX_HOST_NAME_LENGTH = 56  # leaves room for a numeric suffix
_LABEL_PATTERN = re.compile(r"[^\s,]+")
_POLL_INTERVAL_S = 0.2
_MAX_SHOWN_LOG_LENGTH = 2_000


@dataclass(frozen=True)
class WorkerOptions:
    """A node's name, and what it offers as a worker. None means the host name, or one slot for each CPU."""

    name: str | None = None
    slot_count: int | None = None
    labels: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """The settings of a new cluster.

    Attributes:
        listen: An IPv4 address of this machine, `localhost`, or 0.0.0.0 for its only external address.
        port: Of the HTTP service. Ray takes the next one.
        is_worker: Whether the head runs jobs too.
        worker_wait_timeout_s: How long a job waits after all its matching workers have left.
    """

    database_url: str
    listen: str = LOOPBACK_IP
    port: int = DEFAULT_PORT
    isolation: IsolationKind = "docker"
    is_worker: bool = True
    worker_wait_timeout_s: float = 120
    timeouts: ClusterTimeouts = field(default_factory=ClusterTimeouts)


class StartedNode:
    """A node whose supervisor is a child of this process. It keeps running if this process exits."""

    def __init__(self, settings: NodeSettings, supervisor: subprocess.Popen[bytes]) -> None:
        self.settings = settings
        self._supervisor = supervisor

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def address(self) -> str:
        """The address of its head."""
        return self.settings.head_address

    @property
    def is_loopback(self) -> bool:
        return self.settings.ip.startswith("127.")

    @property
    def has_failed(self) -> bool:
        """Whether the supervisor has exited, or has had to restart a process."""
        return self._supervisor.poll() is not None or self.settings.failure_marker_path.exists()

    def wait_for_exit(self) -> None:
        self._supervisor.wait()

    def stop(self) -> None:
        _stop_node(self.settings)
        self._supervisor.poll()  # reaps it


def start_head(options: HeadOptions, worker_options: WorkerOptions) -> StartedNode:
    """Start a head, and wait until it is ready.

    Raises:
        UsageError: An option is invalid, a port is taken, or this home already runs a head.
        InfrastructureError: Docker is required and unreachable, or the node did not start.
    """
    running_nodes = _list_running_nodes()
    for node in running_nodes:
        if node.is_head:
            raise UsageError(
                f"a head is running already, at {node.head_address}; `tvmci cluster stop` ends it"
            )
    ip = choose_listen_ip(options.listen, list_own_ips())
    probe_port(ip, options.port)
    probe_port(ip, options.port + 1)
    token = _choose_and_save_token()
    docker_version = _find_docker_version(
        is_required=options.is_worker and options.isolation == "docker",
        advice=", or pass --isolation process or --no-worker",
    )
    settings = _create_settings(
        worker_options,
        head_address=f"http://{ip}:{options.port}",
        ip=ip,
        docker_version=docker_version,
        timeouts=options.timeouts,
        taken_names={node.name for node in running_nodes},
    )
    settings = replace(
        settings,
        is_head=True,
        is_worker=options.is_worker,
        isolation=options.isolation,
        worker_wait_timeout_s=options.worker_wait_timeout_s,
        jobs_api_port=probe_port(LOOPBACK_IP, 0),
    )
    env = _create_environment(worker_options.labels)
    env["TVMCI_DB"] = options.database_url
    return _start_node(settings, token, env)


def join_cluster(address_text: str, worker_options: WorkerOptions) -> StartedNode:
    """Start a worker of the head at `address_text`, and wait until the head lists it.

    Raises:
        UsageError: An option is invalid, the token is missing or wrong, or a version differs from the head's.
        InfrastructureError: The head or a required Docker is unreachable, or the node did not start.
    """
    address = parse_address(address_text)
    token = find_token(address)
    connection = HeadConnection(address, token)
    with HeadClient(connection) as client:
        admission = request_admission(connection)
        ip = find_source_ip(admission.ray_address)
        present_names = {worker.name for worker in client.list_workers() if worker.details}
    settings = _create_settings(
        worker_options,
        head_address=address,
        ip=ip,
        docker_version=_find_docker_version(is_required=admission.isolation == "docker"),
        timeouts=admission.timeouts,
        taken_names=present_names | {node.name for node in _list_running_nodes()},
    )
    return _start_node(settings, token, _create_environment(worker_options.labels))


def stop_nodes(name: str | None = None) -> list[str]:
    """Stop the node `name`, or all that were started from this home, and return their names.

    Raises `UsageError` if no node is called `name`.
    """
    recorded_nodes = read_node_records()
    nodes = [node for node in recorded_nodes if name in (None, node.name)]
    if name and not nodes:
        suggestion = suggest_name(name, [node.name for node in recorded_nodes])
        raise UsageError(f"no node here is called {name!r}{suggestion}")
    for node in reversed(nodes):  # the head first, so that its runs are interrupted and lose no job
        _stop_node(node)
    return [node.name for node in nodes]


def choose_node_name(requested_name: str | None, host_name: str, taken_names: Collection[str]) -> str:
    """Return `requested_name`, or else a free name derived from `host_name`.

    Raises `UsageError` if `requested_name` is invalid or taken.
    """
    if requested_name is None:
        short_host_name = re.sub(r"[^A-Za-z0-9]+", "-", host_name.partition(".")[0])
        stem = short_host_name[:_MAX_HOST_NAME_LENGTH].strip("-") or "worker"
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in candidates if name not in taken_names)
    if not _NAME_PATTERN.fullmatch(requested_name):
        raise UsageError(
            f"{requested_name!r} cannot be a name: use up to 63 letters and digits, with _ . or - between"
        )
    if requested_name in taken_names:
        raise UsageError(f"there is a node called {requested_name} already")
    return requested_name


def _stop_node(node: NodeSettings) -> None:
    stop_supervisor(node)
    stop_supervised_processes(node)  # in case the supervisor was killed
    shutil.rmtree(node.runtime_directory, ignore_errors=True)
    if node in read_node_records():  # a later node may have taken the name
        get_record_path(node.name).unlink(missing_ok=True)


def _list_running_nodes() -> list[NodeSettings]:
    """Return this home's running nodes, after cleaning up those whose supervisor was killed."""
    for node in read_node_records():
        if not is_supervisor_running(node):
            _stop_node(node)
    return read_node_records()


def _choose_and_save_token() -> str:
    """Return TVMCI_TOKEN, or else the previous head's token, or else a new one."""
    path = get_saved_token_path()
    saved_token = path.read_text().strip() if path.exists() else ""
    token = read_token_variable() or saved_token or secrets.token_hex(32)
    path.touch(0o600)
    path.write_text(token)
    return token


def _find_docker_version(*, is_required: bool, advice: str = "") -> str | None:
    """Return None if the engine is unreachable. If it `is_required`, raise an error that ends in `advice`."""
    from tvmci_worker.host.containers import get_docker_version

    try:
        return get_docker_version()
    except InfrastructureError as error:
        if is_required:
            raise InfrastructureError(
                f"this cluster runs jobs in containers, but tvmci {error}{advice}"
            ) from None
        return None


def _create_settings(
    worker_options: WorkerOptions,
    *,
    head_address: str,
    ip: str,
    docker_version: str | None,
    timeouts: ClusterTimeouts,
    taken_names: Collection[str],
) -> NodeSettings:
    """Return a worker's settings. `_start_node` sets `runtime_directory`."""
    return NodeSettings(
        name=choose_node_name(worker_options.name, socket.gethostname(), taken_names),
        head_address=head_address,
        ip=ip,
        home=get_home(),
        runtime_directory=Path(),
        cache_size_bytes=get_cache_size_bytes(),
        max_slot_count=worker_options.slot_count,
        docker_version=docker_version,
        timeouts=timeouts,
    )


def _create_environment(labels: Sequence[str]) -> dict[str, str]:
    """Return the supervisor's environment, without its settings. Raises `UsageError` for an invalid label."""
    for label in labels:
        if not _LABEL_PATTERN.fullmatch(label):
            raise UsageError(
                f"the label {label!r} is empty, or has a space or a comma; repeat --label for several"
            )
    env = dict(os.environ)
    env["TVMCI_HOME"] = str(get_home())
    env["TVMCI_LABELS"] = " ".join([env.get("TVMCI_LABELS", ""), *labels])
    env.pop(TOKEN_VARIABLE, None)
    env.pop(RAY_DIRECTORY_VARIABLE, None)  # its absence identifies the supervisor
    return env


def _start_node(settings: NodeSettings, token: str, env: dict[str, str]) -> StartedNode:
    """Record and start a node, and wait until it is ready. Any exception during the wait stops it."""
    with open(get_record_path(settings.name), "a") as record:
        if not try_lock(record.fileno(), exclusive=True):
            raise UsageError(f"another command is starting the node {settings.name}")
        # Not under TMPDIR, since Ray's sockets need a short path.
        settings = replace(settings, runtime_directory=Path(tempfile.mkdtemp(prefix="tvmci-", dir="/tmp")))
        settings.token_path.write_text(token)
        env[SETTINGS_VARIABLE] = encode_node_settings(settings)
        record.write(env[SETTINGS_VARIABLE])
        record.flush()
        with open(get_log_path(settings.name), "w") as log:
            supervisor = subprocess.Popen(
                _SUPERVISOR_COMMAND,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[record.fileno()],  # the supervisor inherits the lock
                start_new_session=True,
            )
    node = StartedNode(settings, supervisor)
    try:
        with HeadClient(HeadConnection(settings.head_address, token)) as client:
            _wait_until_ready(node, client)
    except BaseException:
        node.stop()
        raise
    return node


def _wait_until_ready(node: StartedNode, client: HeadClient) -> None:
    """Wait until the head responds and, if `node` is a worker, lists it as present."""
    deadline_s = time.monotonic() + node.settings.timeouts.node_start_timeout_s
    while not node.has_failed and time.monotonic() < deadline_s:
        with contextlib.suppress(HeadUnreachableError):
            present_names = [worker.name for worker in client.list_workers() if worker.details]
            if node.name in present_names or not node.settings.is_worker:
                return
        time.sleep(_POLL_INTERVAL_S)
    log_path = get_log_path(node.name)
    log_tail = log_path.read_text(errors="replace")[-_MAX_SHOWN_LOG_LENGTH:]
    raise InfrastructureError(f"the node did not start. The end of {log_path}:\n{log_tail}")
