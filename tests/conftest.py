"""Fixtures of every tier. Those that start a server or TVM import it only when a test asks for them."""

import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings

from tests.support.command_line import TvmciCommand
from tests.support.dependencies import report_missing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A script's `&` makes its command ignore Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_USER_VARIABLES = ("TVMCI_DB", "TVMCI_CACHE_SIZE", "TVMCI_CLUSTER", "TVMCI_TOKEN", "TVMCI_LABELS")


@pytest.fixture(scope="session", autouse=True)
def private_leases():
    """Keep this process's leases apart: a test that blocks a job would stall another process's timing."""
    with (
        tempfile.TemporaryDirectory(prefix="tvmci-leases-") as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(directory, 0o1777)
        patch.setenv("TVMCI_LEASES", directory)
        yield


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Give each test an empty working directory and its own TVMCI_HOME, which is the fixture's value."""
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("TVMCI_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for name in _USER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def template_home(tmp_path_factory, private_leases):
    """A home with a migrated database, a verified TVM, and a shared directory for the built-in suites."""
    from tvmci.store.database import Database

    home = tmp_path_factory.mktemp("template")
    (home / "builtin").mkdir()
    Database(str(home / "tvmci.db")).close()
    installed = TvmciCommand()("toolchain", "install", "current", TVMCI_HOME=str(home))
    assert installed.exit_code == 0, installed.stderr
    return home


@pytest.fixture
def initialized_home(private_home, template_home):
    """The test's home, as a copy of the template. Tests of the Python API ask for this."""
    ignored = shutil.ignore_patterns("builtin", "toolchains")
    shutil.copytree(template_home, private_home, ignore=ignored, dirs_exist_ok=True)
    (private_home / "builtin").symlink_to(template_home / "builtin")
    return private_home


@pytest.fixture
def tvmci(initialized_home):
    """Runs the `tvmci` executable, and kills what is still running after the test."""
    command = TvmciCommand()
    yield command
    command.kill_processes()


@pytest.fixture(scope="session")
def docker_engine():
    """The engine that DOCKER_HOST names, with TVMCI_BASE_IMAGE in it. scripts/private-docker sets both."""
    import docker

    if not os.environ.get("TVMCI_BASE_IMAGE"):
        report_missing("Docker with a base image")
    return docker.from_env(timeout=600)


@pytest.fixture(scope="session")
def shared_toolchains(tmp_path_factory):
    """One directory of installed toolchains for all of xdist's processes."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = base_directory / "toolchains"
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture
def toolchains(private_home, shared_toolchains):
    """Let the test reuse the toolchains that other tests have installed."""
    private_home.mkdir(exist_ok=True)
    (private_home / "toolchains").symlink_to(shared_toolchains)


@pytest.fixture(scope="session")
def image(docker_engine, shared_toolchains, tmp_path_factory):
    """The tag of the image of tvmci's own TVM."""
    home = tmp_path_factory.mktemp("home")
    (home / "toolchains").symlink_to(shared_toolchains)
    built = TvmciCommand()("image", "build", TVMCI_HOME=str(home))
    assert built.exit_code == 0, built.stderr
    return built.stdout.strip()


@pytest.fixture(scope="session")
def postgres_server():
    from tests.support.postgres import find_binaries, run_private_server

    binaries = find_binaries()
    if not binaries:
        report_missing("PostgreSQL")
    with run_private_server(binaries) as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.create_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres_url")
    return f"{tmp_path}/test.db"


@pytest.fixture
def database(database_url):
    from tvmci.store.database import Database

    opened_database = Database(database_url)
    yield opened_database
    opened_database.close()
