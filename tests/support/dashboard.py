"""Calls the dashboard in this process, without a server."""

from starlette.testclient import TestClient

from tvmci.dashboard.app import create_app

TOKEN = "token"


def create_dashboard_client(database, head=None):
    """Return an HTTP client for a dashboard of `database`, whose token is `TOKEN`."""
    return TestClient(create_app(database, TOKEN, head=head, allowed_hosts={"testserver"}))


def read_dashboard_page(database, path):
    """Return the response to a GET of `path`."""
    return create_dashboard_client(database).get(path)
