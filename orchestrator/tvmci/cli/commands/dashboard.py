"""`tvmci serve`, and what `tvmci nightly --serve` shares with it."""

import contextlib
import gc
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tvmci.cli.flags import DEFAULT_DASHBOARD_HOST, DEFAULT_DASHBOARD_PORT, DbFlag, PortFlag

if TYPE_CHECKING:
    from tvmci.dashboard.server import DashboardServer

# The kernel may deliver a signal to a thread of the server. That does not wake the one that handles it.
_SIGNAL_POLL_INTERVAL_S = 0.5


def serve_dashboard(
    port: PortFlag = DEFAULT_DASHBOARD_PORT,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Anyone who can reach it can read.")
    ] = DEFAULT_DASHBOARD_HOST,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Whose workers to show. Default: $TVMCI_CLUSTER, or this machine's."),
    ] = None,
    db: DbFlag = None,
) -> None:
    """Show the dashboard and its API."""
    from tvmci.dashboard.server import serve

    with serve(db=db, host=host, port=port, cluster=cluster) as server:
        announce_server(server)
        serve_until_interrupted(server)


def announce_server(server: DashboardServer) -> None:
    """Print where a dashboard that has just started is."""
    from tvmci.cli.output import print_note

    gc.freeze()  # or a large page would wait for garbage collections that traverse every module
    print_note(
        f"The dashboard is at {server.url}\nThe token for marking alerts is in {server.token_location}"
    )


def serve_until_interrupted(server: DashboardServer) -> None:
    """Block until Ctrl-C, SIGTERM or SIGHUP."""
    from tvmci.cli.output import print_note
    from tvmci.cli.signals import treat_termination_as_interrupt

    with contextlib.suppress(KeyboardInterrupt), treat_termination_as_interrupt():
        print_note(f"Serving {server.url} until Ctrl-C.")
        while True:
            time.sleep(_SIGNAL_POLL_INTERVAL_S)
