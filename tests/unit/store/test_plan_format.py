"""Chunks of plans, in the current format and in format 1."""

import gzip
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.old_databases import read_schema_0005_rows
from tests.support.stored_runs import create_job, create_pair, create_test_job, wrap_jobs
from tvmci.store.plan_format import PLAN_FORMAT, decode_chunk, encode_chunk
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status

PAIRS = [
    create_pair(create_job(1, "a")),
    create_pair(replace(create_job(3, "b\udc80"), known_status=Status.CRASH)),
    create_pair(replace(create_test_job(5), known_status=Status.FAIL)),
]
[COMPARISON_PLAN] = [row["jobs"] for row in read_schema_0005_rows("plans") if row["run_id"] == 7]
FORMAT_1_CHUNK = gzip.compress("".join(json.dumps(job) + "\n" for job in COMPARISON_PLAN).encode())
JOB_NUMBERS = st.sets(st.integers(0, 8))


@given(JOB_NUMBERS)
def test_the_number_of_either_side_selects_both(job_numbers):
    expected_pairs = [pair for pair in PAIRS if job_numbers & {pair.base.number, pair.head.number}]
    assert list(decode_chunk(PLAN_FORMAT, encode_chunk(PAIRS), job_numbers)) == expected_pairs


@given(JOB_NUMBERS)
def test_format_1_pairs_consecutive_jobs(job_numbers):
    pairs = decode_chunk(1, FORMAT_1_CHUNK, job_numbers)
    expected_numbers = [numbers for numbers in [(1, 2), (3, 4), (5, 6)] if job_numbers.intersection(numbers)]
    assert [(pair.base.number, pair.head.number) for pair in pairs] == expected_numbers


def test_decoded_jobs_share_the_objects_that_the_planned_ones_shared():
    chunk = encode_chunk(wrap_jobs([create_job(1, "a"), create_job(2, "b")]))
    first, second = (sides.head for sides in decode_chunk(PLAN_FORMAT, chunk, {1, 2}))
    assert first.target is second.target
    assert first.pipeline is second.pipeline


def test_the_format_of_a_newer_tvmci_is_refused():
    with pytest.raises(UsageError, match="newer tvmci"):
        list(decode_chunk(PLAN_FORMAT + 1, b"", {1}))
