"""Chooses the IP address and the ports of a node."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

import psutil

from tvmci_worker.protocol.errors import UsageError

LOOPBACK_IP = "127.0.0.1"


def list_own_ips() -> list[str]:
    """Return the IPv4 addresses of this machine's interfaces."""
    return [
        address.address
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family == socket.AF_INET
    ]


def choose_listen_ip(listen: str, own_ips: list[str]) -> str:
    """Return the single address among `own_ips` that `listen` stands for, since workers are told to use it.

    Raises `UsageError` if there is none, or if `listen` is 0.0.0.0 and there are several.
    """
    external_ips = [ip for ip in own_ips if not ipaddress.ip_address(ip).is_loopback]
    if listen == "0.0.0.0" and len(external_ips) == 1:
        return external_ips[0]
    ip = LOOPBACK_IP if listen == "localhost" else listen
    if ip not in own_ips:
        raise UsageError(f"--listen takes one of this machine's IPv4 addresses: {', '.join(own_ips)}")
    return ip


def find_source_ip(remote_address: str) -> str:
    """Return the address from which this machine reaches `remote_address`, which is HOST:PORT."""
    host = urlsplit(f"//{remote_address}").hostname
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # on a datagram socket this only selects a route, and sends nothing
        return str(probe.getsockname()[0])


def probe_port(ip: str, port: int) -> int:
    """Return `port` if it is free, or any free port if it is 0. Raises `UsageError` otherwise."""
    try:
        with socket.create_server((ip, port)) as server:
            return int(server.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(
            f"cannot listen on port {port}: {reason}. A head takes --port and the next"
        ) from None
