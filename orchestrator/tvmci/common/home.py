"""The home directory (`TVMCI_HOME`), which holds the default database, the cache and the toolchains."""

import contextlib
import os
from pathlib import Path

import platformdirs

from tvmci.common.units import parse_bytes
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

_DEFAULT_CACHE_SIZE = "20G"


def get_home() -> Path:
    """Return the home directory, creating it if it is missing.

    Raises `InfrastructureError` if it is not writable.
    """
    location = os.environ.get("TVMCI_HOME") or platformdirs.user_data_dir("tvmci")
    home = Path(location).expanduser().absolute()
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise InfrastructureError(f"cannot write to {home}; set TVMCI_HOME to a directory of your own")
    return home


def get_blob_path(digest: str) -> str:
    """Return where this machine's cache keeps the blob `digest`."""
    return f"{get_home()}/cache/blobs/{digest}"


def get_cache_size_bytes() -> int:
    """Return the cache's size limit. Raises `UsageError` if `TVMCI_CACHE_SIZE` is not a size."""
    try:
        return parse_bytes(os.environ.get("TVMCI_CACHE_SIZE") or _DEFAULT_CACHE_SIZE)
    except ValueError as error:
        raise UsageError(f"TVMCI_CACHE_SIZE: {error}") from None
