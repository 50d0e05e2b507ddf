"""The files in the home's `cluster` directory: above all a record of each node started from this home.

A record holds the node's settings. The node's supervisor holds a lock on it for as long as it runs.
"""

from pathlib import Path

from tvmci.common.home import get_home
from tvmci_worker.host.locks import try_lock
from tvmci_worker.node.settings import NodeSettings, decode_node_settings


def get_cluster_directory() -> Path:
    """Return the directory, creating it if it is missing."""
    directory = get_home() / "cluster"
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def get_record_path(node_name: str) -> Path:
    return get_cluster_directory() / f"{node_name}.node"


def get_log_path(node_name: str) -> Path:
    return get_cluster_directory() / f"{node_name}.log"


def get_saved_token_path() -> Path:
    """Return the head's token file. It outlasts the head, so that workers and clients can return."""
    return get_cluster_directory() / "token"


def get_joined_marker_path() -> Path:
    """Return the file that exists on a head once any worker has asked to join it."""
    return get_cluster_directory() / "joined"


def read_node_records() -> list[NodeSettings]:
    """Return the settings of every recorded node, running or not: the workers by name, and then the head."""
    texts = [path.read_text() for path in sorted(get_cluster_directory().glob("*.node"))]
    nodes = [decode_node_settings(text) for text in texts if text]  # a record is empty while its node starts
    return sorted(nodes, key=lambda node: node.is_head)


def is_supervisor_running(node: NodeSettings) -> bool:
    with open(get_record_path(node.name), "a") as record:
        return not try_lock(record.fileno(), exclusive=False)
