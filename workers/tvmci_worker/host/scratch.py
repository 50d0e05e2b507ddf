"""A host's scratch directory, which holds its sandboxes' directories and named pipes."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvmci_worker.host.locks import try_lock


class ScratchDirectory:
    """A new directory under `parent`, locked until `close`. Creating it removes those of dead hosts."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(exist_ok=True)
        # The parent's lock keeps another host from removing the new directory before it is locked.
        with _open_directory(parent) as parent_lock:
            fcntl.flock(parent_lock, fcntl.LOCK_EX)
            for directory in parent.iterdir():
                with contextlib.suppress(OSError), _open_directory(directory) as lock:
                    if try_lock(lock, exclusive=True):
                        remove_tree(directory)
            self.path = Path(tempfile.mkdtemp(dir=parent))
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def close(self) -> None:
        """Remove the directory."""
        remove_tree(self.path)
        os.close(self._lock)


def remove_tree(directory: Path) -> None:
    """Remove `directory`, ignoring errors. A job may have nested directories deeper than `shutil` can go."""
    subprocess.run(["/bin/rm", "-rf", "--", directory], stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
