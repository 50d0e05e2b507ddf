"""The spool file, in the current format and in format 1."""

import json

import pytest

from tests.support.fake_clock import START_TIME
from tvmci.store.spool import SPOOL_FORMAT, Spool
from tvmci_worker.protocol.errors import UsageError

BATCH = {"results": [{"job": 1}]}


@pytest.fixture
def spool():
    spool = Spool(1, START_TIME)
    spool.path.parent.mkdir()
    return spool


def test_a_line_that_a_kill_cut_short_is_ignored(spool):
    assert list(spool.read_batches()) == []
    spool.append_batch(BATCH)
    spool.append_batch({})
    with spool.path.open("a") as file:
        file.write('{"format": 2, "ro')
    assert list(spool.read_batches()) == [BATCH]


def test_a_failed_append_leaves_nothing_behind(spool, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError("no space")

    spool.append_batch(BATCH)
    monkeypatch.setattr("os.fsync", fail_to_sync)
    with pytest.raises(OSError, match="no space"):
        spool.append_batch({"results": [{"job": 2}]})
    assert list(spool.read_batches()) == [BATCH]


def test_the_format_of_a_newer_tvmci_is_refused(spool):
    spool.path.write_text(json.dumps({"format": SPOOL_FORMAT + 1}) + "\n")
    with pytest.raises(UsageError, match="newer tvmci"):
        list(spool.read_batches())


@pytest.mark.parametrize(
    ("status", "message", "expected_reason", "expected_index"),
    [
        ("mismatch", "in data set 12, output 'y' differs", None, 12),
        ("error", "linking failed: undefined symbol", "link_failed", None),
        ("cancelled", "--maxfail was reached", "maxfail_reached", None),
        ("unschedulable", "on a, the CPU lacks avx2", "missing_hardware", None),
        ("error", "the CPU lacks avx2", None, None),
    ],
)
def test_a_result_in_format_1_gains_its_details(spool, status, message, expected_reason, expected_index):
    spool.path.write_text(json.dumps({"results": [{"status": status, "message": message}]}) + "\n")
    [batch] = spool.read_batches()
    [row] = batch["results"]
    assert row["reason"] == expected_reason
    assert row["data_set_index"] == expected_index


def test_the_builds_of_a_comparison_in_format_1_become_rows(spool):
    change = {"verdict": "slower", "ratio": 2, "interval": [1, 3], "confidence": 0.9, "ratios": [2]}
    comparison = {"run_id": 1, "job": 2, "builds": {"compile_time": change, "tuning": {"verdict": "detuned"}}}
    spool.path.write_text(json.dumps({"comparisons": [comparison]}) + "\n")
    [batch] = spool.read_batches()
    assert batch["comparisons"] == [{"run_id": 1, "job": 2, "is_detuned": True}]
    [row] = batch["build_changes"]
    assert (row["metric"], row["ratio_low"], row["ratio_high"]) == ("compile_time", 1, 3)
