"""Locks on CPU cores and devices, which all tvmci processes on a machine share, whoever runs them."""

import asyncio
import contextlib
import logging
import os
from pathlib import Path

from tvmci_worker.host.locks import try_lock

# Not under TVMCI_HOME or TMPDIR, since all users must use the same directory.
_DEFAULT_DIRECTORY = "/tmp/tvmci-leases"
_POLL_INTERVAL_S = 0.01
_FIRST_WARNING_DELAY_S = 10
_WARNING_INTERVAL_S = 600
_logger = logging.getLogger(__name__)


class MachineLocks:
    """Named reader-writer locks, as files in the directory that TVMCI_LEASES names."""

    def __init__(self) -> None:
        self._directory = Path(os.environ.get("TVMCI_LEASES") or _DEFAULT_DIRECTORY)
        with contextlib.suppress(FileExistsError):
            self._directory.mkdir()
            self._directory.chmod(0o1777)

    def is_locked(self, name: str) -> bool:
        """Return whether any process holds the lock `name`, in either mode."""
        descriptor = self._open_lock_file(name)
        try:
            return not try_lock(descriptor, exclusive=True)
        finally:
            os.close(descriptor)

    async def acquire_lock(self, name: str, cleanup: contextlib.ExitStack, *, exclusive: bool) -> None:
        """Wait for the lock `name`, and hold it until `cleanup` closes.

        A waiter holds a gate lock meanwhile, so that a stream of readers cannot starve a writer.
        """
        lock = self._open_lock_file(name)
        cleanup.callback(os.close, lock)
        gate = self._open_lock_file(f"{name}.gate")
        loop = asyncio.get_running_loop()
        next_warning_s = loop.time() + _FIRST_WARNING_DELAY_S
        try:
            for descriptor in gate, lock:
                while not try_lock(descriptor, exclusive=exclusive):
                    if loop.time() > next_warning_s:
                        next_warning_s += _WARNING_INTERVAL_S
                        _logger.warning("Waiting for %s, which another tvmci on this machine is using.", name)
                    await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            os.close(gate)

    def _open_lock_file(self, name: str) -> int:
        path = f"{self._directory}/{name}"
        flags = os.O_RDONLY | os.O_NOFOLLOW
        # In a sticky directory, Linux refuses O_CREAT on another user's file.
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, flags)
        descriptor = os.open(path, flags | os.O_CREAT)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, 0o644)
        return descriptor
