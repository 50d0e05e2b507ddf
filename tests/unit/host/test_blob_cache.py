"""The blob cache: content addressing, damage and eviction."""

import hashlib
import os

import pytest

from tests.support.samples import write_file
from tvmci_worker.host.blob_cache import BlobCache

LARGE_CAPACITY_BYTES = 1 << 20


def damage_blob(cache, digest):
    os.chmod(cache.get_path(digest), 0o644)
    os.truncate(cache.get_path(digest), 1)


def test_a_file_bytes_and_chunks_with_equal_contents_are_one_read_only_blob(tmp_path):
    cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    digest = hashlib.sha256(b"content").hexdigest()

    assert cache.add_file(str(write_file("file", "content"))) == digest
    assert cache.add_bytes(b"content") == digest
    assert cache.add_chunks([b"con", b"tent"]) == digest
    assert os.listdir(tmp_path / "blobs") == [digest]
    assert os.stat(cache.get_path(digest)).st_mode & 0o222 == 0


def test_an_interrupted_write_leaves_no_file(tmp_path):
    def generate_chunks():
        yield b"start"
        raise ConnectionError

    cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    with pytest.raises(ConnectionError):
        cache.add_chunks(generate_chunks())
    assert os.listdir(tmp_path / "blobs") == []


def test_a_damaged_blob_is_deleted_once_it_is_verified_again(tmp_path):
    cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    digest = cache.add_bytes(b"content")
    damage_blob(cache, digest)
    assert cache.has_intact_blob(digest)

    cache.reset_verification()
    assert not cache.has_intact_blob(digest)
    assert not os.path.exists(cache.get_path(digest))


def test_the_least_recently_used_blob_is_evicted_first(tmp_path):
    cache = BlobCache(tmp_path, max_bytes=2_500)
    digests = [cache.add_bytes(letter * 1_000) for letter in (b"a", b"b", b"c")]
    for last_used_s, digest in enumerate(digests):
        os.utime(cache.get_path(digest), (last_used_s, last_used_s))
    assert cache.has_intact_blob(digests[0])

    cache.close()
    assert [os.path.exists(cache.get_path(digest)) for digest in digests] == [True, False, True]


def test_a_recent_blob_stays_while_another_process_has_the_cache_open(tmp_path):
    other_cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    digest = other_cache.add_bytes(b"content")
    BlobCache(tmp_path, max_bytes=1).close()
    assert other_cache.has_intact_blob(digest)


def test_a_killed_writers_partial_file_is_deleted_below_the_capacity(tmp_path):
    cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    digest = cache.add_bytes(b"content")
    write_file(tmp_path / "blobs/.partial", "start")
    cache.close()
    assert os.listdir(tmp_path / "blobs") == [digest]


def test_a_torn_outcome_reads_as_missing(tmp_path):
    cache = BlobCache(tmp_path, LARGE_CAPACITY_BYTES)
    content = b"x" * 100 + b"\n"
    cache.write_outcome("intact", content)
    cache.write_outcome("torn", content)
    os.truncate(tmp_path / "outcomes/torn", 100)

    assert cache.read_outcome("intact") == content
    assert cache.read_outcome("torn") is None
    assert cache.read_outcome("absent") is None
