"""The settings that a node was started with, and their stored form.

The same JSON is in the node's record on disk, and in the environment of each of the node's processes.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.protocol.json_codec import JsonObject, decode, to_json_value
from tvmci_worker.protocol.toolchain import IsolationKind

SETTINGS_VARIABLE = "TVMCI_NODE"
USER_HOME_VARIABLE = "TVMCI_USER_HOME"


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """One node: a head, a worker, or both.

    Attributes:
        head_address: The URL of the head's HTTP service.
        ip: The node's own address.
        home: Its TVMCI_HOME.
        runtime_directory: Holds the token and Ray's files. It is private, and removed when the node stops.
        max_slot_count: Limits the tasks that run at once. None allows one for each CPU.
        docker_version: None if the node cannot reach a Docker engine.
        isolation: On the head, whether the cluster runs jobs in containers.
        worker_wait_timeout_s: On the head, how long a job waits after all its matching workers have left.
        jobs_api_port: On the head, the port of Ray's Jobs API, which listens only on loopback.
    """

    name: str
    head_address: str
    ip: str
    home: Path
    runtime_directory: Path
    cache_size_bytes: int
    max_slot_count: int | None
    docker_version: str | None
    timeouts: ClusterTimeouts = field(default_factory=ClusterTimeouts)
    is_worker: bool = True
    is_head: bool = False
    isolation: IsolationKind = "docker"
    worker_wait_timeout_s: float = 0
    jobs_api_port: int = 0

    @property
    def token_path(self) -> Path:
        return self.runtime_directory / "token"

    @property
    def restart_marker_path(self) -> Path:
        """Touched when Ray starts on a head to which earlier workers may return."""
        return self.runtime_directory / "restarted"

    @property
    def failure_marker_path(self) -> Path:
        """Exists once the supervisor has seen Ray or the head's service exit."""
        return self.runtime_directory / "failed"

    @property
    def service_port(self) -> int:
        return int(self.head_address.rpartition(":")[2])

    @property
    def ray_port(self) -> int:
        return self.service_port + 1

    @property
    def ray_address(self) -> str:
        """On the head, the address that Ray's nodes and drivers connect to."""
        return f"{self.ip}:{self.ray_port}"


def encode_node_settings(settings: NodeSettings) -> str:
    """Return the stored form of `settings`.

    Default timeouts are omitted, because release 0.1.0, which may share the home, rejects unknown keys.
    """
    stored: JsonObject = {
        "name": settings.name,
        "address": settings.head_address,
        "ip": settings.ip,
        "home": str(settings.home),
        "folder": str(settings.runtime_directory),
        "cache_bytes": settings.cache_size_bytes,
        "slots": settings.max_slot_count,
        "docker": settings.docker_version,
        "is_worker": settings.is_worker,
        "is_head": settings.is_head,
        "isolation": settings.isolation,
        "patience_s": settings.worker_wait_timeout_s,
        "jobs_port": settings.jobs_api_port,
    }
    if settings.timeouts != ClusterTimeouts():
        stored["timeouts"] = to_json_value(settings.timeouts)
    return json.dumps(stored)


def decode_node_settings(text: str) -> NodeSettings:
    """Invert `encode_node_settings`."""
    stored = json.loads(text)
    return NodeSettings(
        name=stored["name"],
        head_address=stored["address"],
        ip=stored["ip"],
        home=Path(stored["home"]),
        runtime_directory=Path(stored["folder"]),
        cache_size_bytes=stored["cache_bytes"],
        max_slot_count=stored["slots"],
        docker_version=stored["docker"],
        timeouts=decode(ClusterTimeouts, stored.get("timeouts", {})),
        is_worker=stored["is_worker"],
        is_head=stored["is_head"],
        isolation=stored["isolation"],
        worker_wait_timeout_s=stored["patience_s"],
        jobs_api_port=stored["jobs_port"],
    )


def initialize_node_process() -> NodeSettings:
    """Return the settings of the node that this process belongs to, and restore the user's HOME.

    Ray is started with a private HOME (see `ray_node`), but uv, git and libpq must read the user's.
    """
    os.environ["HOME"] = os.environ.get(USER_HOME_VARIABLE, str(Path.home()))
    return decode_node_settings(os.environ[SETTINGS_VARIABLE])
