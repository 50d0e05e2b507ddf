"""`tvmci.serve`, on a real socket."""

import gc
import logging
import signal
import socket
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

import tvmci
from tests.support.command_line import wait_until
from tests.support.history import JobBehavior, SimulatedTrack
from tests.support.stored_runs import update_all_rows
from tvmci.dashboard.server import serve_dashboard
from tvmci.store import schema
from tvmci.store.alerts import list_active_alerts
from tvmci.store.database import Database
from tvmci_worker.protocol.errors import UsageError


def read_process_state():
    signal_handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    log_handlers = [list(logging.getLogger(name).handlers) for name in (None, "uvicorn", "uvicorn.access")]
    return signal_handlers, log_handlers, gc.get_freeze_count()


def test_the_server_leaves_the_process_alone_and_frees_its_port(capfd):
    state_before = read_process_state()
    with tvmci.serve(port=0) as server:
        assert httpx.get(f"{server.url}/api/runs", trust_env=False).json()["total"] == 0
        assert read_process_state() == state_before
        port = urlsplit(server.url).port
        with pytest.raises(UsageError, match="cannot listen"), tvmci.serve(port=port):
            pass
    assert capfd.readouterr() == ("", "")
    socket.create_server(("127.0.0.1", port)).close()


def test_the_token_is_private_and_lasts_unless_a_variable_gives_one(monkeypatch):
    with tvmci.serve(port=0) as server:
        token_path = Path(server.token_location)
        token = token_path.read_text().strip()
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600

    def mark_missing_alert(server):
        url = f"{server.url}/api/alerts/1/mark"
        return httpx.put(
            url, json={"mark": None}, headers={"Authorization": f"Bearer {token}"}, trust_env=False
        )

    with tvmci.serve(port=0) as server:
        assert mark_missing_alert(server).status_code == 404
    monkeypatch.setenv("TVMCI_DASHBOARD_TOKEN", "another-token-that-is-long-enough")
    with tvmci.serve(port=0) as server:
        assert server.token_location == "TVMCI_DASHBOARD_TOKEN"
        assert mark_missing_alert(server).status_code == 401


def test_a_named_database_must_exist():
    with pytest.raises(UsageError, match="there is no database"), tvmci.serve(db=Path("typo.db"), port=0):
        pass


def test_the_server_notices_a_night_that_did_not_run():
    with Database(None) as database:
        SimulatedTrack(database, lambda *_: JobBehavior()).run_nightly(1)
        with serve_dashboard(database, host="127.0.0.1", port=0, cluster_address=None, check_interval_s=0.01):
            update_all_rows(database, schema.tracks, called_at=datetime.now(UTC) - timedelta(days=2))
            wait_until(lambda: list_active_alerts(database, "main"))
        assert [alert.kind for alert in list_active_alerts(database, "main")] == ["no_night"]
