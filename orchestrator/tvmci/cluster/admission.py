"""What the head tells a worker that asks to join, and the check that their versions match."""

import importlib.metadata
import platform
from dataclasses import dataclass

from tvmci_worker.host.runner_digest import compute_runner_digest
from tvmci_worker.node.head_connection import HeadConnection
from tvmci_worker.node.timeouts import ClusterTimeouts
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import decode
from tvmci_worker.protocol.toolchain import IsolationKind


@dataclass(frozen=True, kw_only=True)
class JoinResponse:
    """The settings of the head that a worker must share."""

    isolation: IsolationKind
    versions: dict[str, str]  # the head's `get_own_versions()`
    ray_address: str
    timeouts: ClusterTimeouts


def get_own_versions() -> dict[str, str]:
    """Return the versions that must be equal on all nodes, by the name that an error message shows."""
    return {
        "Python": platform.python_version(),
        "Ray": importlib.metadata.version("ray"),
        "tvmci": f"{importlib.metadata.version('tvmci')} ({compute_runner_digest()[:8]})",
    }


def request_admission(head: HeadConnection) -> JoinResponse:
    """Ask `head` to admit this machine. Raises `UsageError` if a version differs from the head's."""
    response = decode(JoinResponse, head.request_json("POST", "/join"))
    for name, own_version in get_own_versions().items():
        head_version = response.versions[name]
        if head_version != own_version:
            raise UsageError(
                f"the head has {name} {head_version}, and this machine {own_version}; they must match"
            )
    return response
