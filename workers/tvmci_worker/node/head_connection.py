"""Authenticated HTTP requests to the head's service, and blob transfers. Workers and clients use it."""

import base64
import contextlib
import itertools
import os
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import httpx

from tvmci_worker.protocol.errors import BlobMissingError, InfrastructureError, UsageError

# Raise it when a route changes, or a field of any type that a request or response carries.
PROTOCOL_VERSION = "2"
PROTOCOL_HEADER = "Tvmci-Protocol"
MAX_SMALL_BLOB_BYTES = 256 << 10  # blobs up to this size are sent in batches
CHUNK_BYTES = 1 << 20

_MAX_BATCH_BYTES = 8 << 20
_MAX_BATCH_DIGEST_COUNT = 10_000
_REQUEST_TIMEOUT = httpx.Timeout(120, connect=10)
_RETRY_INTERVAL_S = 1


class BlobStoreName(StrEnum):
    """The head's two blob caches."""

    UPLOADS = "uploads"  # from clients
    OUTPUTS = "outputs"  # from workers


class HeadError(InfrastructureError):
    """The head failed, so the error does not count against the worker that received it."""


class HeadUnreachableError(HeadError):
    """No tvmci service responds at the head's address."""


def retry_while_unreachable[T](
    send_request: Callable[[], T], timeout_s: float, interval_s: float = _RETRY_INTERVAL_S
) -> T:
    """Repeat `send_request` while it raises `HeadUnreachableError`, as it does while the service restarts.

    Raises:
        HeadUnreachableError: The head is still unreachable after `timeout_s`.
    """
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with contextlib.suppress(HeadUnreachableError):
            return send_request()
        time.sleep(interval_s)
    return send_request()


class HeadConnection:
    """Sends requests to the service at `address`. Threads may share it.

    Every request can raise `HeadUnreachableError`, `UsageError` if the head rejects it, or `HeadError` if
    the head fails.
    """

    def __init__(self, address: str, token: str, transport: httpx.BaseTransport | None = None) -> None:
        self.address = address
        self._http = httpx.Client(
            base_url=f"{address}/api",
            headers={"Authorization": f"Bearer {token}", PROTOCOL_HEADER: PROTOCOL_VERSION},
            timeout=_REQUEST_TIMEOUT,
            trust_env=False,  # a proxy from the environment would see the token
            # Loading the system's certificates is slow, so only a TLS address does it.
            verify=ssl.create_default_context() if address.startswith("https:") else False,
            transport=transport,
        )

    def close(self) -> None:
        self._http.close()

    @contextlib.contextmanager
    def stream_response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Send a request, and yield its successful response with the body unread. `options` are httpx's."""
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._create_error(response)
                yield response
        except httpx.HTTPError as error:
            message = f"cannot reach the cluster at {self.address}: {error}"
            if isinstance(error, httpx.ConnectError):
                message += "; is `tvmci cluster start` running there?"
            raise HeadUnreachableError(message) from None

    def request_json(self, method: str, path: str, **options: Any) -> Any:
        """Send a request, and return the parsed body of its response. `options` are httpx's."""
        with self.stream_response(method, path, **options) as response:
            response.read()
            if PROTOCOL_HEADER not in response.headers:
                raise self._create_error(response)
            return response.json()

    @contextlib.contextmanager
    def stream_blob(self, digest: str) -> Iterator[Iterator[bytes]]:
        """Yield the chunks of a blob. Raises `BlobMissingError` if the head does not have it."""
        with self.stream_response("GET", f"/blobs/{digest}") as response:
            yield response.iter_bytes(CHUNK_BYTES)

    def find_missing_blobs(self, store: BlobStoreName, paths_by_digest: Mapping[str, str]) -> dict[str, str]:
        """Return the items of `paths_by_digest` that are not in the head's `store`."""
        missing_digests = []
        for digests in itertools.batched(paths_by_digest, _MAX_BATCH_DIGEST_COUNT, strict=False):
            missing_digests += self.request_json("POST", f"/{store}/missing", json=digests)
        return {digest: paths_by_digest[digest] for digest in missing_digests}

    def upload_blobs(self, store: BlobStoreName, paths_by_digest: Mapping[str, str]) -> None:
        """Add files to the head's `store`: each large one as a stream, and the small ones in batches.

        Raises:
            InfrastructureError: The content of a file no longer has its digest.
        """
        stored_digests = set()
        small_paths = []
        for path in paths_by_digest.values():
            if os.path.getsize(path) > MAX_SMALL_BLOB_BYTES:
                stored_digests.add(self._upload_large_blob(store, path))
            else:
                small_paths.append(path)
        for batch in _encode_batches(small_paths):
            stored_digests.update(self.request_json("POST", f"/{store}/batch", json=batch))
        for digest, path in paths_by_digest.items():
            if digest not in stored_digests:
                raise InfrastructureError(f"{path} changed while it was being sent")

    def _upload_large_blob(self, store: BlobStoreName, path: str) -> str:
        """Return the digest that the head computed."""
        with open(path, "rb") as file:
            chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
            return str(self.request_json("POST", f"/{store}/stream", content=chunks))

    def _create_error(self, response: httpx.Response) -> Exception:
        if PROTOCOL_HEADER not in response.headers:
            return HeadUnreachableError(
                f"{self.address} is not a tvmci cluster: it answers {response.status_code}"
            )
        text = response.read().decode(errors="replace")
        if response.status_code == httpx.codes.GONE:
            return BlobMissingError(text)
        if response.is_client_error:
            return UsageError(text)
        return HeadError(text)


def _encode_batches(paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield the contents of the files at `paths` in Base64, in lists of about `_MAX_BATCH_BYTES`."""
    batch: list[str] = []
    batch_bytes = 0
    for path in paths:
        encoded = base64.b64encode(Path(path).read_bytes()).decode()
        batch.append(encoded)
        batch_bytes += len(encoded)
        if batch_bytes > _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
