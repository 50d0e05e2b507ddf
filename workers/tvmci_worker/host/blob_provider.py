"""Makes sure that the cache has the blobs that tasks need, fetching those that are missing or damaged."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping

from tvmci_worker.host.blob_cache import BlobCache, is_blob_damaged, run_file_reader
from tvmci_worker.protocol.errors import BlobMissingError

# Adds the blob with the given digest to the cache, if it can be obtained.
type FetchBlob = Callable[[BlobCache, str], Awaitable[object]]


class BlobProvider:
    """Calls `fetch_blob` once for a missing blob, however many tasks are waiting for it."""

    def __init__(self, cache: BlobCache, fetch_blob: FetchBlob) -> None:
        self.cache = cache
        self._fetch_blob = fetch_blob
        self._fetches: dict[str, asyncio.Future[object]] = {}

    async def ensure_blob(self, digest: str) -> bool:
        """Fetch the blob unless the cache has it intact, and return whether it does then."""
        if await self._is_cached(digest):
            return True
        if digest not in self._fetches:
            self._fetches[digest] = asyncio.ensure_future(self._fetch_blob(self.cache, digest))
            self._fetches[digest].add_done_callback(lambda _: self._fetches.pop(digest))
        await asyncio.shield(self._fetches[digest])
        return await self._is_cached(digest)

    async def require_blobs(self, digests: Iterable[str]) -> None:
        """Ensure all of `digests`, even after one is missing, so that a single retry can repair them all.

        Raises `BlobMissingError` for the first that is missing.
        """
        missing_digests = [digest for digest in digests if not await self.ensure_blob(digest)]
        if missing_digests:
            raise BlobMissingError(missing_digests[0])

    async def verify_task_inputs(self, path_by_digest: Mapping[str, str]) -> None:
        """Hash the files that a failed task was given, since a blob may be damaged after its first check.

        Raises `BlobMissingError` if one is damaged, after fetching it again for the task's retry.
        """
        damaged_digests = [
            digest
            for digest, path in path_by_digest.items()
            if await run_file_reader(path, functools.partial(is_blob_damaged, path))
        ]
        if damaged_digests:
            self.cache.reset_verification()
            for digest in damaged_digests:
                await self.ensure_blob(digest)
            raise BlobMissingError(damaged_digests[0])

    async def cancel_fetches(self) -> None:
        """Cancel the fetches in progress, and wait for them to end."""
        fetches = list(self._fetches.values())
        for fetch in fetches:
            fetch.cancel()
        await asyncio.gather(*fetches, return_exceptions=True)

    async def _is_cached(self, digest: str) -> bool:
        path = self.cache.get_path(digest)
        if not os.path.exists(path):
            return False
        return await run_file_reader(path, lambda: self.cache.has_intact_blob(digest))
