"""Serves the dashboard from a background thread, and meanwhile watches for nights that did not run."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from tvmci.api.option_reader import OptionReader, check_integer, convert_to_text
from tvmci.cluster.address import find_default_address, read_token_variable
from tvmci.cluster.client import HeadClient, connect_to_head
from tvmci.common.home import get_home
from tvmci.dashboard.app import create_app
from tvmci.model.nightly import Webhook
from tvmci.nightly.webhook import announce_alerts, read_url_variable, read_webhook
from tvmci.store.database import Database
from tvmci.store.tracks import raise_missed_night_alerts
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

# It is not the cluster's token, whose holders can run code.
_TOKEN_VARIABLE = "TVMCI_DASHBOARD_TOKEN"
_TOKEN_BYTES = 24
_MAX_PORT = 65_535
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DashboardServer:
    """A running dashboard.

    Attributes:
        url: Its address, such as `http://127.0.0.1:8480`.
        token_location: The file or the environment variable that holds the token for marking alerts.
    """

    url: str
    token_location: str


@dataclass(frozen=True)
class _Token:
    value: str
    location: str


@contextlib.contextmanager
def serve(
    *,
    db: str | os.PathLike[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8480,
    cluster: str | None = None,
) -> Iterator[DashboardServer]:
    """Serve the dashboard and its API in the background, for the duration of a `with` block.

    Args:
        db: The database's path or URL, which must exist. Default: `TVMCI_DB`, or the one in `TVMCI_HOME`.
        host: The address to listen on. Anyone who can reach it can read everything.
        port: 0 takes a free one.
        cluster: The head whose workers are shown. Default: `TVMCI_CLUSTER`, or this machine's cluster.

    Raises:
        UsageError: An argument is wrong, or the port is taken.
        InfrastructureError: The database does not answer.
    """
    reader = OptionReader(db=db, cluster=cluster)
    location = reader.read_text("db") or None
    cluster = reader.read_text("cluster")
    host = convert_to_text("host", host)
    port = check_integer("port", port, minimum=0, maximum=_MAX_PORT)
    with (
        Database(location, must_exist=location is not None) as database,
        serve_dashboard(database, host=host, port=port, cluster_address=cluster) as server,
    ):
        yield server


@contextlib.contextmanager
def serve_dashboard(
    database: Database, *, host: str, port: int, cluster_address: str | None, check_interval_s: float = 60
) -> Iterator[DashboardServer]:
    """Like `serve`, for an open `database`. It looks for missed nights every `check_interval_s`."""
    webhook = read_webhook()
    token = _load_or_create_token()
    public_host = urlsplit(read_url_variable("TVMCI_URL")).hostname
    with contextlib.ExitStack() as stack:
        head = _connect_to_cluster(cluster_address)
        if head:
            stack.enter_context(head)
        listener = stack.enter_context(_open_listener(host, port))
        bound_ip, bound_port = listener.getsockname()[:2]
        allowed_hosts = None
        if ipaddress.ip_address(bound_ip).is_loopback:
            allowed_hosts = {"localhost", bound_ip, host, public_host or bound_ip}
        app = create_app(database, token.value, head=head, allowed_hosts=allowed_hosts)
        stack.enter_context(_run_http_server(app, listener))

        stop_event = threading.Event()
        stack.callback(stop_event.set)
        # A daemon that is never joined, since a webhook that hangs must not delay the exit.
        watcher_arguments = (database, webhook, check_interval_s, stop_event)
        threading.Thread(target=_watch_for_missed_nights, args=watcher_arguments, daemon=True).start()

        url_host = f"[{bound_ip}]" if ":" in bound_ip else bound_ip
        yield DashboardServer(url=f"http://{url_host}:{bound_port}", token_location=token.location)


def _load_or_create_token() -> _Token:
    if value := read_token_variable(_TOKEN_VARIABLE):
        return _Token(value, _TOKEN_VARIABLE)
    path = get_home() / "dashboard-token"
    with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        value = file.read().strip()
        if not value:
            value = secrets.token_urlsafe(_TOKEN_BYTES)
            file.write(f"{value}\n")
    return _Token(value, str(path))


def _connect_to_cluster(address: str | None) -> HeadClient | None:
    """Return a client for the head at `address` or else the default one, or None if there is no cluster."""
    if not address:
        try:
            address = find_default_address()
        except UsageError:
            return None
    return connect_to_head(address)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host} port {port}: {error.strerror}; --port 0 takes a free one"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


@contextlib.contextmanager
def _run_http_server(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Run uvicorn in a thread, where it installs no signal handlers."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,  # the default, like any `log_level`, would reconfigure the caller's logging
        log_level=None,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="tvmci-dashboard")
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _watch_for_missed_nights(
    database: Database, webhook: Webhook | None, interval_s: float, stop_event: threading.Event
) -> None:
    """Raise and announce the alert of a track whose nightly has stopped, which cannot do that itself."""
    while not stop_event.is_set():
        try:
            raise_missed_night_alerts(database)
            if webhook:
                announce_alerts(database, webhook, None)
        except InfrastructureError as error:
            _log.warning("%s", error)
        stop_event.wait(interval_s)
