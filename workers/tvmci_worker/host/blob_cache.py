"""The on-disk cache: blobs under their SHA-256 digests, and task outcomes under their keys.

Any number of processes can share one cache. A file's modification time records its last use, and the least
recently used files are evicted first.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tvmci_worker.host.locks import try_lock

_DEFAULT_MIN_RETENTION_S = 600
_MAX_VERIFIED_DIGESTS = 100_000
_MAX_INLINE_READ_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 16
_EVICTIONS_PER_CAPACITY = 10  # evict whenever a tenth of the capacity has been added
_PARTIAL_PREFIX = "."


class _CachedFile(NamedTuple):
    last_used_s: float
    size_bytes: int
    path: str


class BlobCache:
    """The cache in the directory `root`, which is kept to about `max_bytes`.

    While any process has it open, files that were used in the last `min_retention_s` are not evicted.
    Paths are strings, because `pathlib` costs too much for each job.
    """

    def __init__(self, root: Path, max_bytes: int, min_retention_s: float = _DEFAULT_MIN_RETENTION_S) -> None:
        self._max_bytes = max_bytes
        self._min_retention_s = min_retention_s
        self._blobs_directory = f"{root}/blobs"
        self._outcomes_directory = f"{root}/outcomes"
        self._verified_digests: set[str] = set()
        self._bytes_since_eviction = 0
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.makedirs(self._blobs_directory, exist_ok=True)
        os.makedirs(self._outcomes_directory, exist_ok=True)
        self._use_lock = os.open(root, os.O_RDONLY)
        fcntl.flock(self._use_lock, fcntl.LOCK_SH)

    def get_path(self, digest: str) -> str:
        """Return where the blob `digest` is, if the cache has it."""
        return f"{self._blobs_directory}/{digest}"

    def touch_blob(self, digest: str) -> bool:
        """Mark the blob as just used, and return whether it exists."""
        try:
            os.utime(self.get_path(digest))
        except FileNotFoundError:
            return False
        return True

    def has_intact_blob(self, digest: str) -> bool:
        """Return whether the blob exists and matches its digest. A damaged one is deleted.

        Each blob is hashed once, because a damaged artifact would look like a bug in TVM.
        """
        if not self.touch_blob(digest):
            return False
        if digest not in self._verified_digests:
            path = self.get_path(digest)
            if is_blob_damaged(path):
                os.unlink(path)
                return False
            self._verified_digests.add(digest)
        return True

    def reset_verification(self) -> None:
        """Make `has_intact_blob` hash every blob again."""
        self._verified_digests.clear()

    def add_file(self, path: str) -> str:
        """Copy the file at `path` into the cache, and return its digest."""
        with open(path, "rb") as file:
            return self.add_chunks(iter(lambda: file.read(_CHUNK_BYTES), b""))

    async def add_file_async(self, path: str) -> str:
        """As `add_file`, without blocking the event loop on a large file."""
        return await run_file_reader(path, lambda: self.add_file(path))

    def add_bytes(self, content: bytes) -> str:
        """Store `content`, unless the cache has it, and return its digest."""
        digest = hashlib.sha256(content).hexdigest()
        return digest if self.touch_blob(digest) else self.add_chunks([content])

    def add_chunks(self, chunks: Iterable[bytes]) -> str:
        """Store the concatenation of `chunks` atomically, as a read-only file, and return its digest."""
        hasher = hashlib.sha256()
        partial_path = f"{self._blobs_directory}/{_PARTIAL_PREFIX}{uuid.uuid4().hex}"
        try:
            with open(os.open(partial_path, os.O_WRONLY | os.O_CREAT, 0o444), "wb") as file:
                for chunk in chunks:
                    hasher.update(chunk)
                    self._bytes_since_eviction += file.write(chunk)
            digest = hasher.hexdigest()
            os.replace(partial_path, self.get_path(digest))
        except BaseException:
            Path(partial_path).unlink(missing_ok=True)
            raise
        if len(self._verified_digests) > _MAX_VERIFIED_DIGESTS:
            self._verified_digests.clear()
        self._verified_digests.add(digest)
        if self._bytes_since_eviction > self._max_bytes / _EVICTIONS_PER_CAPACITY:
            self._evict_files(self._min_retention_s)
        return digest

    def read_outcome(self, key: str) -> bytes | None:
        """Return what `write_outcome` stored under `key`, unless that is missing or damaged."""
        try:
            with open(f"{self._outcomes_directory}/{key}", "rb", buffering=0) as file:
                checksum, _, content = file.readall().partition(b"\n")
                os.utime(file.fileno())
        except FileNotFoundError:
            return None
        return content if checksum == _compute_checksum(content) else None

    def write_outcome(self, key: str, content: bytes) -> None:
        """Store an encoded outcome. The write need not be atomic, since a torn one fails its checksum."""
        with open(f"{self._outcomes_directory}/{key}", "wb") as file:
            self._bytes_since_eviction += file.write(_compute_checksum(content) + b"\n" + content)

    def close(self) -> None:
        """Evict what exceeds the capacity. The last process to close may evict recently used files too."""
        is_last_user = try_lock(self._use_lock, exclusive=True)
        with contextlib.suppress(OSError):
            self._evict_files(0 if is_last_user else self._min_retention_s)
        os.close(self._use_lock)

    def _evict_files(self, min_retention_s: float) -> None:
        """Delete the least recently used files until the rest fit, and killed writers' partial files."""
        self._bytes_since_eviction = 0
        files = self._list_files()
        excess_bytes = sum(file.size_bytes for file in files) - self._max_bytes
        cutoff_s = time.time() - min_retention_s
        partial_prefix = f"{self._blobs_directory}/{_PARTIAL_PREFIX}"
        for file in sorted(files):
            if file.last_used_s <= cutoff_s and (excess_bytes > 0 or file.path.startswith(partial_prefix)):
                Path(file.path).unlink(missing_ok=True)
                excess_bytes -= file.size_bytes

    def _list_files(self) -> list[_CachedFile]:
        files = []
        for directory in self._blobs_directory, self._outcomes_directory:
            for entry in os.scandir(directory):
                try:
                    status = entry.stat()
                except FileNotFoundError:  # another process has evicted it
                    continue
                files.append(_CachedFile(status.st_mtime, status.st_size, entry.path))
        return files


def is_blob_damaged(path: str) -> bool:
    """Return whether the file at `path`, whose name is a digest, has contents with another digest."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != os.path.basename(path)


async def run_file_reader[T](path: str, read_file: Callable[[], T]) -> T:
    """Call `read_file`, which reads `path`: in a thread, if the file is large enough to delay other tasks."""
    if os.path.getsize(path) > _MAX_INLINE_READ_BYTES:
        return await asyncio.to_thread(read_file)
    return read_file()


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
