"""The head's routes for blobs and runs, with real caches and a real database, but without Ray or a socket."""

import asyncio
import hashlib

import httpx
import pytest

from tests.support.samples import save_model
from tvmci.cluster.client import HeadClient
from tvmci.cluster.guard import create_guarded_app
from tvmci.cluster.routes import blobs, runs
from tvmci.model.diagnosis import Diagnosis
from tvmci.store.database import Database
from tvmci.store.plans import read_planned_toolchains
from tvmci.store.results import read_results
from tvmci.store.runs import list_runs
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.node.head_connection import (
    MAX_SMALL_BLOB_BYTES,
    PROTOCOL_HEADER,
    PROTOCOL_VERSION,
    BlobStoreName,
    HeadConnection,
)
from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError, UsageError

TOKEN = "a-token-for-tests-only"


def create_connection(router, token=TOKEN):
    """Return a connection that calls an app with `router` in this process."""
    app_transport = httpx.ASGITransport(create_guarded_app([router], TOKEN))

    async def call_app(request):
        response = await app_transport.handle_async_request(request)
        headers = {PROTOCOL_HEADER: PROTOCOL_VERSION}  # which uvicorn adds
        return httpx.Response(response.status_code, headers=headers, content=await response.aread())

    transport = httpx.MockTransport(lambda request: asyncio.run(call_app(request)))
    return HeadConnection("http://head.invalid:8470", token, transport)


@pytest.fixture
def blob_router(tmp_path):
    return blobs.create_router({name: BlobCache(tmp_path / name, 1 << 30) for name in BlobStoreName})


def write_blob(directory, content):
    """Return the digest and the path of a new file."""
    digest = hashlib.sha256(content).hexdigest()
    (directory / digest).write_bytes(content)
    return digest, str(directory / digest)


def test_small_and_large_blobs_are_uploaded_to_one_store_and_downloaded(blob_router, tmp_path):
    head = create_connection(blob_router)
    contents = [b"", b"small", b"L" * (MAX_SMALL_BLOB_BYTES + 1)]
    paths_by_digest = dict(write_blob(tmp_path, content) for content in contents)
    assert head.find_missing_blobs(BlobStoreName.UPLOADS, paths_by_digest) == paths_by_digest

    head.upload_blobs(BlobStoreName.UPLOADS, paths_by_digest)
    assert head.find_missing_blobs(BlobStoreName.UPLOADS, paths_by_digest) == {}
    assert head.find_missing_blobs(BlobStoreName.OUTPUTS, paths_by_digest) == paths_by_digest
    for digest, content in zip(paths_by_digest, contents, strict=True):
        with head.stream_blob(digest) as chunks:
            assert b"".join(chunks) == content


def test_a_missing_blob_and_a_changed_file_are_reported(blob_router, tmp_path):
    head = create_connection(blob_router)
    with pytest.raises(BlobMissingError), head.stream_blob("0" * 64):
        pass
    _, path = write_blob(tmp_path, b"new content")
    with pytest.raises(InfrastructureError, match="changed while it was being sent"):
        head.upload_blobs(BlobStoreName.UPLOADS, {"0" * 64: path})


def test_a_wrong_token_or_an_earlier_protocol_version_is_rejected(blob_router):
    with pytest.raises(UsageError, match="refuses the token"):
        create_connection(blob_router, token="another-token").request_json(
            "POST", "/uploads/missing", json=[]
        )
    with pytest.raises(UsageError, match="too old or too new"):
        create_connection(blob_router).request_json(
            "POST", "/uploads/missing", json=[], headers={PROTOCOL_HEADER: "1"}
        )


def test_a_client_reads_the_same_runs_and_results_as_the_database_has(tvmci):
    save_model("m.onnx")
    compared = tvmci("compare", "pipeline:default", "pipeline:fused", "m.onnx", "--no-measure", "-j1")
    assert compared.exit_code == 0, compared.stderr
    with Database(None) as database:
        client = HeadClient(create_connection(runs.create_router(database)))
        [counted_run] = list_runs(database, 5)
        run = counted_run.run
        assert client.list_runs(5) == [counted_run]
        assert client.find_run("last") == run
        assert client.read_toolchain_specs(run.id) == read_planned_toolchains(database, run.id)

        base, head = read_results(database, run, with_details=True)
        assert list(client.read_results(run.id, range(1, 3), with_details=True)) == [base, head]
        assert list(client.read_results(run.id, range(2, 3), with_details=True)) == [head]
        assert client.read_diagnosis(head.id) == Diagnosis(head.id)
        with pytest.raises(UsageError, match="is not a run's id"):
            client.find_run("\udce8")
