"""Reading and updating the known-failures file."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import create_result
from tests.support.samples import write_file
from tvmci.model.job import DeviceClass, JobKey
from tvmci.planning.known_failures import UpdateCounts, read_known_failures, update_known_failures
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.status import Status


def test_an_update_keeps_comments_and_the_entries_that_did_not_run():
    path = write_file(
        "k.toml",
        """
        [llvm.default]
        kept = "error" # the reason
        fixed = "crash"
        changed = "crash"
        stopped = "timeout"
        unplanned = "error"
        """,
    )
    statuses = {
        "kept": Status.ERROR,
        "fixed": Status.PASS,
        "changed": Status.TIMEOUT,
        "stopped": Status.CANCELLED,
        "new": Status.MISMATCH,
        "lost": Status.LOST,
    }
    results = [create_result(workload=name, status=status) for name, status in statuses.items()]

    counts = update_known_failures(path, results)

    assert counts == UpdateCounts(added_count=1, changed_count=1, removed_count=1)
    assert "# the reason" in path.read_text()
    assert {key.workload: status for key, status in read_known_failures(path).items()} == {
        "kept": Status.ERROR,
        "changed": Status.TIMEOUT,
        "stopped": Status.TIMEOUT,
        "unplanned": Status.ERROR,
        "new": Status.MISMATCH,
    }


def test_an_update_without_failures_creates_no_file():
    assert update_known_failures(Path("k.toml"), [create_result()]) == UpdateCounts()
    assert not Path("k.toml").exists()


def test_a_test_is_stored_under_the_pytest_heading():
    path = Path("k.toml")
    key = JobKey.for_test("test_a.py::test_b", DeviceClass.GPU)

    update_known_failures(path, [create_result(key=key, status=Status.FAIL)])

    assert '[gpu.pytest]\n"test_a.py::test_b" = "fail"' in path.read_text()
    assert read_known_failures(path) == {key: Status.FAIL}
    assert update_known_failures(path, [create_result(key=key)]) == UpdateCounts(removed_count=1)


@given(st.text(min_size=1))
def test_any_name_reads_back(name):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "k.toml")
        update_known_failures(path, [create_result(workload=name, status=Status.CRASH)])
        assert read_known_failures(path) == {JobKey(name, "llvm", "default"): Status.CRASH}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a = "error"', "heading"),
        ('[llvm]\na = "error"', "heading"),
        ('[llvm.default]\na = "eror"', "the nearest is 'error'"),
        ('[llvm.default]\na = "pass"', "not a failure's status"),
        ('[llvm.default]\na.b = "error"', "quotes"),
    ],
)
def test_a_malformed_file_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        read_known_failures(write_file("k.toml", text))


def test_an_inline_table_is_not_extended():
    text = '[llvm]\ndefault = { a = "error" }\n'
    path = write_file("k.toml", text)
    with pytest.raises(UsageError, match=r"under a \[heading\]"):
        update_known_failures(path, [create_result(status=Status.ERROR)])
    assert path.read_text() == text


def test_a_full_disk_is_reported_and_leaves_no_file():
    Path(".k.toml.partial").symlink_to("/dev/full")
    with pytest.raises(InfrastructureError, match=r"k\.toml: No space"):
        update_known_failures(Path("k.toml"), [create_result(status=Status.ERROR)])
    assert not list(Path().iterdir())
