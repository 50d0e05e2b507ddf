"""How responses from the head become exceptions, against a mock transport."""

import httpx
import pytest

from tvmci_worker.node.head_connection import (
    PROTOCOL_HEADER,
    PROTOCOL_VERSION,
    HeadConnection,
    HeadError,
    HeadUnreachableError,
    retry_while_unreachable,
)
from tvmci_worker.protocol.errors import BlobMissingError, UsageError

HEAD_HEADERS = {PROTOCOL_HEADER: PROTOCOL_VERSION}


def create_connection(handle_request):
    return HeadConnection("http://head.invalid:8470", "token", httpx.MockTransport(handle_request))


@pytest.mark.parametrize(
    ("status", "headers", "error_type"),
    [
        (400, HEAD_HEADERS, UsageError),
        (401, HEAD_HEADERS, UsageError),
        (410, HEAD_HEADERS, BlobMissingError),
        (503, HEAD_HEADERS, HeadError),
        (502, {}, HeadUnreachableError),  # from a proxy
        (200, {}, HeadUnreachableError),  # from another server
    ],
)
def test_the_status_and_the_protocol_header_choose_the_exception(status, headers, error_type):
    connection = create_connection(lambda request: httpx.Response(status, headers=headers, text="reason"))
    with pytest.raises(error_type) as caught:
        connection.request_json("GET", "/cluster")
    assert type(caught.value) is error_type


def test_a_refused_connection_suggests_starting_the_cluster():
    def refuse_connection(request):
        raise httpx.ConnectError("refused")

    with pytest.raises(HeadUnreachableError, match="refused; is `tvmci cluster start` running there"):
        create_connection(refuse_connection).request_json("GET", "/cluster")


def test_only_an_unreachable_head_is_retried():
    errors = [HeadUnreachableError(), HeadUnreachableError(), HeadError("disk full"), AssertionError()]

    def send_request():
        raise errors.pop(0)

    with pytest.raises(HeadError, match="disk full"):
        retry_while_unreachable(send_request, timeout_s=600, interval_s=0)
