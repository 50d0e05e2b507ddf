"""How a pytest project's root and settings are chosen."""

from pathlib import Path

import pytest

from tests.support.samples import write_file
from tvmci.planning.pytest_project import PytestOptions, create_pytest_project, find_parent_suite_file
from tvmci.planning.suite_paths import load_suite
from tvmci_worker.protocol.errors import UsageError

SUITE = """
timeout = 10
memory = "1G"
[tests]
path = "checks"
args = "-m fast"
timeout = 20
retries = 2
targets = ["llvm"]
"""


def create_project(suite_path=None, **options):
    suite = load_suite(suite_path) if suite_path else None
    return create_pytest_project(PytestOptions(**options), suite, suite_path, is_in_place=True)


@pytest.fixture(autouse=True)
def without_pytest_addopts(monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)


def test_options_override_the_tests_table_which_overrides_the_top_level():
    write_file("checks/test_a.py", "")
    suite_path = write_file("tvmci.toml", SUITE)

    project = create_project(suite_path)
    assert project.args == ["checks", "-m", "fast", "--tvmci-target=llvm"]
    assert (project.timeout_s, project.memory_bytes, project.retry_count) == (20, 1 << 30, 2)

    project = create_project(suite_path, args=["-x"], targets=["c"], timeout_s=30, retry_count=0)
    assert project.args == ["checks", "-m", "fast", "--tvmci-target=c", "-x"]
    assert (project.timeout_s, project.retry_count) == (30, 0)
    assert project.repeat_args == ["--", "-x"]


def test_the_selection_does_not_depend_on_the_working_directory(monkeypatch):
    write_file("pytest.ini", "")
    write_file("checks/test_a.py", "")
    digest_from_root = create_project(paths=["checks/test_a.py"]).selection_digest
    monkeypatch.chdir("checks")
    assert create_project(paths=["test_a.py"]).selection_digest == digest_from_root
    assert create_project(paths=["test_a.py"], args=["-k", "x"]).selection_digest != digest_from_root


def test_pytests_configuration_outranks_a_nearer_pyproject_without_it():
    write_file("tox.ini", "[pytest]")
    write_file("package/pyproject.toml", "[project]")
    assert create_project(paths=["package"]).root == str(Path.cwd())


def test_the_suite_file_is_found_from_a_subdirectory(monkeypatch):
    write_file("tvmci.toml", "")
    write_file("checks/deep/test_a.py", "")
    assert find_parent_suite_file() is None
    monkeypatch.chdir("checks/deep")
    assert find_parent_suite_file() == "../../tvmci.toml"


def test_an_argument_with_a_password_is_rejected():
    with pytest.raises(UsageError, match="holds a password"):
        create_project(args=["--index=https://user:secret@example.org/"])
