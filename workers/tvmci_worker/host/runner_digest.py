"""Identifies the code that runs in sandboxes, which is part of every cache key."""

import hashlib
from pathlib import Path

WORKER_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SANDBOXED_PACKAGES = ("protocol", "runner")


def compute_runner_digest(package_directory: Path = WORKER_PACKAGE_DIRECTORY) -> str:
    """Return a digest of the source of the runner and the protocol. It does not depend on their location."""
    hasher = hashlib.sha256()
    for name in _SANDBOXED_PACKAGES:
        for path in sorted((package_directory / name).rglob("*.py")):
            hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()
