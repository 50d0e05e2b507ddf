"""A repository behind a real, password-protected HTTP server on loopback."""

import asyncio
import base64
import functools
import http.server
import threading
from pathlib import Path

import pytest

from tests.support.tvm_fork import commit_file, run_git
from tvmci_worker.host.toolchains.repository import Repository
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

EXPECTED_AUTHORIZATION = "Basic " + base64.b64encode(b"me:p@ssword").decode()


class AuthenticatingHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == EXPECTED_AUTHORIZATION:
            super().do_GET()
            return
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()


@pytest.fixture
def commits():
    """Creates ./repo with three commits. The first has the tag `v1`, and the second the branch `topic`."""
    hashes = [commit_file("repo", "file", text) for text in "abc"]
    run_git("repo", "tag", "--annotate", "--message=v1", "v1", hashes[0])
    run_git("repo", "branch", "topic", hashes[1])
    run_git("repo", "update-server-info")
    return hashes


@pytest.fixture
def location(commits):
    """The repository's URL, without its scheme and credentials."""
    handler = functools.partial(AuthenticatingHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/repo/.git"
        server.shutdown()


@pytest.fixture
def repository(location, tmp_path):
    return Repository(tmp_path / "sources", f"http://me:p%40ssword@{location}")


def test_revisions_resolve_as_they_do_on_the_remote_now(repository, commits):
    first, second, third = commits
    asyncio.run(repository.check_out_commit(first, with_all_submodules=True))
    expected_commits = {"main": third, "v1": first, "HEAD~1": second, "main~2": first, second[:7]: second}
    for revision, expected_commit in expected_commits.items():
        assert asyncio.run(repository.resolve_revision(revision)) == expected_commit

    run_git("repo", "branch", "--delete", "topic")
    run_git("repo", "update-server-info")
    with pytest.raises(UsageError, match="no revision"):
        asyncio.run(repository.resolve_revision("topic"))


def test_the_history_is_fetched_without_storing_the_password(repository, commits, tmp_path):
    history = asyncio.run(repository.read_history("main"))
    assert [(commit.hash, commit.subject) for commit in history] == [(commit, "file") for commit in commits]

    asyncio.run(repository.check_out_commit(commits[0], with_all_submodules=True))
    for path in filter(Path.is_file, (tmp_path / "sources").rglob("*")):
        assert b"ssword@" not in path.read_bytes(), path


def test_a_wrong_password_is_not_in_the_error(location, tmp_path):
    repository = Repository(tmp_path / "sources", f"http://me:wrong-password@{location}")
    with pytest.raises(InfrastructureError) as raised:
        asyncio.run(repository.resolve_revision("main"))
    assert "wrong-password" not in str(raised.value)
