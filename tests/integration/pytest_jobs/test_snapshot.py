"""Which of a pytest project's files containers and workers are given, with real git."""

import tarfile
from pathlib import Path

import pytest

from tests.support.samples import write_file
from tests.support.tvm_fork import commit_file
from tvmci.common.home import get_blob_path
from tvmci.planning.pytest_project import PytestOptions, create_pytest_project
from tvmci_worker.protocol.errors import UsageError

SOURCE_FILES = {"pyproject.toml", "lib/a.py", "tests/pyproject.toml"}


def create_project(**options):
    return create_pytest_project(PytestOptions(**options), None, None, is_in_place=False)


def list_snapshot_files(**options):
    with tarfile.open(get_blob_path(create_project(**options).snapshot_digest)) as archive:
        return {member.name for member in archive if member.isfile()}


@pytest.fixture
def repository():
    """A project with secrets, build products, links and a nested repository."""
    empty_files = (
        *SOURCE_FILES,
        ".env",
        "env/pyvenv.cfg",
        "build/lib.so",
        "lib/secret.bin",
        "tests/data.bin",
        "tests/__pycache__/x",
        "inner/token",
    )
    for name in empty_files:
        write_file(name, "")
    write_file("pyproject.toml", "[tool.pytest.ini_options]")
    Path("tests/loop").symlink_to("..")
    Path("settings").symlink_to(".env")
    Path("outside").symlink_to(write_file("../key", "").resolve())
    commit_file("inner", ".gitignore", "token")
    commit_file(".", ".gitignore", "build\n*.bin\n")


def test_secrets_and_build_products_are_left_out(repository):
    assert list_snapshot_files() == SOURCE_FILES


def test_named_paths_and_patterns_add_ignored_and_hidden_files(repository):
    files = list_snapshot_files(paths=["tests"], include_patterns=[".env", "build"])
    assert files == SOURCE_FILES | {"tests/data.bin", ".env", "build/lib.so"}


def test_the_digest_depends_on_neither_file_times_nor_the_working_directory(repository, monkeypatch):
    expected_digest = create_project(paths=["tests"]).snapshot_digest
    Path("lib/a.py").touch()
    monkeypatch.chdir("lib")
    project = create_project(paths=["../tests"])
    assert project.snapshot_digest == expected_digest
    assert project.path_prefix == "../"
    assert project.args == ["../tests"]


def test_a_pattern_must_match_inside_the_project(repository):
    for pattern in ("missing*", "../key"):
        with pytest.raises(UsageError, match="matches nothing in"):
            create_project(include_patterns=[pattern])


def test_the_users_home_directory_is_never_copied(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write_file("tests/test_a.py", "")
    with pytest.raises(UsageError, match=r"put a pytest\.ini"):
        create_project(paths=["tests/test_a.py"])
