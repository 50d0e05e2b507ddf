"""Chooses the backend. No command or API function asks which one it got."""

import contextlib
import logging
import os
from contextlib import AbstractContextManager

from tvmci.backends.backend import Backend
from tvmci.backends.local import DETACH_ERROR, LocalBackend
from tvmci_worker.protocol.errors import UsageError

_CLUSTER_VARIABLE = "TVMCI_CLUSTER"
_logger = logging.getLogger(__name__)


def open_backend(
    *, cluster: str | None, db: str | None, is_detached: bool = False
) -> AbstractContextManager[Backend]:
    """Return the backend for the options `cluster` and `db`, as a context manager that closes it.

    Either option outranks TVMCI_CLUSTER, and an empty `cluster` selects this machine.

    Raises `UsageError` if both are given, or if `is_detached` is set without a cluster.
    """
    if cluster and db:
        raise UsageError("--db does not go with --cluster: the cluster has its own database")
    address = cluster
    default_address = os.environ.get(_CLUSTER_VARIABLE)
    if cluster is None and default_address:
        if db:
            _logger.warning("With --db this command works on this machine, and not on %s.", _CLUSTER_VARIABLE)
        else:
            address = default_address
    if address:
        from tvmci.backends.cluster import ClusterBackend

        return contextlib.closing(ClusterBackend(address, is_address_explicit=bool(cluster)))
    if is_detached:
        raise UsageError(DETACH_ERROR)
    return contextlib.closing(LocalBackend(db))
