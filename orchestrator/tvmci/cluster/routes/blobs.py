"""Routes that store and serve blobs by digest: uploads from clients, and outputs from workers."""

import base64
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated

import anyio.from_thread
from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, PlainTextResponse, Response
from pydantic import StringConstraints

from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.node.head_connection import CHUNK_BYTES, BlobStoreName

Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


def create_router(stores: Mapping[BlobStoreName, BlobCache]) -> APIRouter:
    router = APIRouter()

    @router.get("/blobs/{digest}")
    def download_blob(digest: Digest) -> Response:
        for cache in stores.values():
            if cache.has_intact_blob(digest):
                response = FileResponse(cache.get_path(digest))
                response.chunk_size = CHUNK_BYTES
                return response
        return PlainTextResponse(digest, HTTPStatus.GONE)

    @router.post("/{store}/missing")
    def find_missing_blobs(store: BlobStoreName, digests: list[Digest]) -> list[str]:
        return [digest for digest in digests if not stores[store].has_intact_blob(digest)]

    @router.post("/{store}/batch")
    def add_blob_batch(store: BlobStoreName, encoded_blobs: list[str]) -> list[str]:
        """Store blobs that are given in Base64, and return their digests."""
        return [stores[store].add_bytes(base64.b64decode(blob)) for blob in encoded_blobs]

    @router.post("/{store}/stream")
    def add_blob_stream(store: BlobStoreName, request: Request) -> str:
        """Store the body as one blob, and return its digest. It runs in a thread, as it writes to disk."""
        body = request.stream()

        async def receive_chunk() -> bytes:
            return await anext(body, b"")

        return stores[store].add_chunks(iter(lambda: anyio.from_thread.run(receive_chunk), b""))

    return router
