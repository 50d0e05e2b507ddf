"""Fetching the blobs that a cache lacks."""

import asyncio
import hashlib
import os

import pytest

from tests.support.fake_clock import FakeClock
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.blob_provider import BlobProvider
from tvmci_worker.protocol.errors import BlobMissingError

CONTENT = b"content"
DIGEST = hashlib.sha256(CONTENT).hexdigest()
ABSENT_DIGEST = "0" * 64


@pytest.fixture
def fetched_digests():
    return []


@pytest.fixture
def provider(tmp_path, fetched_digests):
    async def fetch_blob(cache, digest):
        fetched_digests.append(digest)
        await asyncio.sleep(1)
        if digest == DIGEST:
            cache.add_bytes(CONTENT)

    return BlobProvider(BlobCache(tmp_path, 1 << 20), fetch_blob)


def test_waiters_share_one_fetch_which_outlives_a_cancelled_waiter(provider, fetched_digests):
    async def main():
        cancelled, *others = [asyncio.create_task(provider.ensure_blob(DIGEST)) for _ in range(3)]
        await asyncio.sleep(0.5)
        cancelled.cancel()
        return await asyncio.gather(*others)

    assert FakeClock().run(main()) == [True, True]
    assert fetched_digests == [DIGEST]


def test_the_blobs_after_a_missing_one_are_still_fetched(provider):
    with pytest.raises(BlobMissingError) as raised:
        FakeClock().run(provider.require_blobs([ABSENT_DIGEST, DIGEST]))
    assert raised.value.digest == ABSENT_DIGEST
    assert provider.cache.has_intact_blob(DIGEST)


def test_a_damaged_input_is_reported_and_fetched_again(provider, fetched_digests):
    path = provider.cache.get_path(provider.cache.add_bytes(CONTENT))
    FakeClock().run(provider.verify_task_inputs({DIGEST: path}))
    assert fetched_digests == []

    os.chmod(path, 0o644)
    os.truncate(path, 1)
    with pytest.raises(BlobMissingError):
        FakeClock().run(provider.verify_task_inputs({DIGEST: path}))
    assert os.path.getsize(path) == len(CONTENT)
