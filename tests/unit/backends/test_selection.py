import pytest

from tvmci.backends.cluster import ClusterBackend
from tvmci.backends.local import LocalBackend
from tvmci.backends.selection import open_backend
from tvmci_worker.protocol.errors import UsageError

ADDRESS = "http://127.0.0.1:8470"  # opening a backend sends nothing


@pytest.fixture(autouse=True)
def cluster_token(monkeypatch):
    monkeypatch.setenv("TVMCI_TOKEN", "t" * 16)


@pytest.mark.parametrize(
    ("variable", "cluster", "db", "expected_type", "expected_flags"),
    [
        ("", None, None, LocalBackend, ""),
        ("", None, "my results.db", LocalBackend, " --db 'my results.db'"),
        ("", ADDRESS, None, ClusterBackend, f" --cluster {ADDRESS}"),
        (ADDRESS, None, None, ClusterBackend, ""),
        (ADDRESS, "", None, LocalBackend, ""),
        (ADDRESS, None, "a.db", LocalBackend, " --db a.db"),
    ],
)
def test_an_option_outranks_the_environment(
    monkeypatch, variable, cluster, db, expected_type, expected_flags
):
    monkeypatch.setenv("TVMCI_CLUSTER", variable)
    with open_backend(cluster=cluster, db=db) as backend:
        assert type(backend) is expected_type
        assert backend.location_flags == expected_flags


def test_a_database_that_overrides_the_default_cluster_gives_a_note(monkeypatch, caplog):
    monkeypatch.setenv("TVMCI_CLUSTER", ADDRESS)
    with open_backend(cluster=None, db="a.db"):
        assert caplog.messages == ["With --db this command works on this machine, and not on TVMCI_CLUSTER."]


def test_location_flags_hold_no_password():
    with open_backend(cluster=None, db="postgresql://me:hunter22@/name") as backend:
        assert "hunter22" not in backend.location_flags


def test_a_cluster_takes_no_database():
    with pytest.raises(UsageError, match="--db does not go with --cluster"):
        open_backend(cluster=ADDRESS, db="a.db")


def test_only_a_cluster_takes_a_detached_run():
    with pytest.raises(UsageError, match="--detach needs --cluster"):
        open_backend(cluster=None, db=None, is_detached=True)
