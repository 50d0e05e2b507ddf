"""Finds the address of a cluster's head, and the token for it."""

import os
import re

from tvmci.cluster.records import read_node_records
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError

DEFAULT_PORT = 8470
TOKEN_VARIABLE = "TVMCI_TOKEN"

_HTTPS_PORT = 443
_MAX_PORT = 65_535
_ADDRESS_PATTERN = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[a-z\d][a-z\d_.-]*)(?::(?P<port>\d{1,5}))?/?"
)
_TOKEN_PATTERN = re.compile(r"[\w.~+/=-]{16,256}", re.ASCII)


def parse_address(text: str) -> str:
    """Return `text` in the canonical form `SCHEME://HOST:PORT`. https is for a proxy in front of the head.

    Raises `UsageError` if `text` is not a host with an optional scheme and port.
    """
    match = _ADDRESS_PATTERN.fullmatch(text.strip().lower())
    if not match or int(match["port"] or 0) > _MAX_PORT:
        example = f"http://10.0.0.5:{DEFAULT_PORT}"
        raise UsageError(f"{strip_credentials(text)!r} is not a cluster's address, such as {example}")
    scheme = match["scheme"] or "http"
    host = "127.0.0.1" if match["host"] == "localhost" else match["host"]
    default_port = _HTTPS_PORT if scheme == "https" else DEFAULT_PORT
    return f"{scheme}://{host}:{int(match['port'] or default_port)}"


def find_default_address() -> str:
    """Return TVMCI_CLUSTER, or else the head's address in this home's node records.

    Raises `UsageError` if there is neither.
    """
    if address := os.environ.get("TVMCI_CLUSTER"):
        return address
    if nodes := read_node_records():
        return nodes[-1].head_address
    raise UsageError("this machine is in no cluster; name one with --cluster, or `tvmci cluster start` one")


def read_token_variable(name: str = TOKEN_VARIABLE) -> str:
    """Return the token in the environment variable `name`, or "" if it is unset.

    Raises `UsageError` if the value is not a valid token.
    """
    token = os.environ.get(name, "").strip()
    if token and not _TOKEN_PATTERN.fullmatch(token):
        raise UsageError(f"{name} is not a token: one has 16 to 256 letters, digits or any of _.~+/=-")
    return token


def find_token(address: str) -> str:
    """Return TVMCI_TOKEN, or else the token of a node of this home whose head is at the canonical `address`.

    A node's token is never sent to another address. Raises `UsageError` if there is no token.
    """
    if token := read_token_variable():
        return token
    for node in read_node_records():
        if node.head_address == address and node.token_path.exists():
            return node.token_path.read_text()
    raise UsageError(
        f"set TVMCI_TOKEN to the token of the cluster at {address}; it is in cluster/token in the head's home"
    )
