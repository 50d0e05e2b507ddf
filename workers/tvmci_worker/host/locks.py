"""File locks that can be awaited, and that the kernel releases when their holder dies."""

import asyncio
import contextlib
import fcntl
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

_POLL_INTERVAL_S = 0.1
_logger = logging.getLogger(__name__)


def try_lock(descriptor: int, *, exclusive: bool) -> bool:
    """Lock the open file `descriptor` without blocking, and return whether that succeeded."""
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.asynccontextmanager
async def hold_file_lock(path: Path, subject: str) -> AsyncIterator[None]:
    """Hold an exclusive lock on `path`. If that means waiting, log a warning that names `subject`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT)
    try:
        if not try_lock(descriptor, exclusive=True):
            _logger.warning("Waiting for another tvmci, which is working on %s", subject)
            while not try_lock(descriptor, exclusive=True):
                await asyncio.sleep(_POLL_INTERVAL_S)
        yield
    finally:
        os.close(descriptor)
