"""Results read back as they were saved, on SQLite and PostgreSQL."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from tests.support.stored_runs import (
    PROJECT,
    count_table_rows,
    create_job,
    create_pair,
    create_test_job,
    finish_job,
    read_all_results,
    save_batch,
    start_run,
)
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.diagnosis import Bisection, Diagnosis
from tvmci.model.pytest_project import TestHistory
from tvmci.model.result import FailureReason, Latency, ResultId
from tvmci.model.run import RunState
from tvmci.store import schema
from tvmci.store.diagnoses import read_diagnosis, save_diagnosis
from tvmci.store.results import read_result, read_results
from tvmci.store.runs import count_results, get_run, list_runs
from tvmci.store.test_histories import read_test_histories
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Phase, Status


def test_every_field_of_a_result_is_stored(database):
    job = replace(
        create_job(1, "'; DROP TABLE results; -- \u6a21\u578b" + "x" * 9_000), known_status=Status.CRASH
    )
    earliest_start = datetime.now(UTC)
    with start_run(database, [job]) as writer:
        _, result = finish_job(
            writer,
            job,
            status=Status.MISMATCH,
            known_status=Status.CRASH,
            worker="w",
            attempt_count=2,
            phase=Phase.CHECK,
            message="message",
            cause="cause",
            reason=FailureReason.LINK_FAILED,
            signal="SIGSEGV",
            traceback="traceback",
            log="log",
            is_build_cached=True,
            artifact="digest",
            artifact_bytes=1 << 33,
            passes=["A"],
            kernels={"tuned": ["k"]},
            operators=["Add"],
            reference="stored",
            max_abs_error=1e300,
            max_rel_error=0.5,
            mismatches=[{"actual": "nan"}],
            data_set_index=0,
            phases_s={"import": 1.0, "compile": 2.0, "run": 0.25, "check": 0.0, "measure": 3.0},
            peak_bytes=1 << 40,
            latency=Latency([0.1, 1e-9], {"cpus": [1]}),
        )
        save_batch(writer, (job, result))

    assert read_all_results(database, writer.run_id) == [result]
    [counted] = list_runs(database, 5)
    assert counted.run.state is RunState.FINISHED
    assert counted.counts == {"mismatch": 1}
    assert earliest_start <= counted.run.started_at <= datetime.now(UTC)
    brief_result = replace(result, traceback="", log="", mismatches=[], passes=[], operators=[])
    assert list(read_results(database, counted.run, with_details=False)) == [brief_result]


def test_a_comparison_is_stored_with_its_build_metrics(database):
    pair = create_pair(create_job(1))
    build_changes = {
        Metric.COMPILE_TIME: Change(Verdict.FASTER, 0.5, (0.4, 0.6), 0.99, [0.5, 0.5]),
        Metric.PEAK_MEMORY: Change(Verdict.INCONCLUSIVE),
    }
    change = Change(Verdict.SLOWER, 1.5, (1.4, 1.6), 0.9, [1.5])
    comparison = Comparison(change, has_same_code=True, build_changes=build_changes, is_detuned=True)
    with start_run(database, [pair]) as writer:
        batch = [finish_job(writer, pair.base), finish_job(writer, pair.head, comparison=comparison)]
        save_batch(writer, *batch)

    results = read_all_results(database, writer.run_id)
    assert results == [result for _, result in batch]
    assert list(results[1].comparison.build_changes) == [Metric.COMPILE_TIME, Metric.PEAK_MEMORY]
    assert count_results(database, writer.run_id) == {"slower": 1}


def test_a_comparison_needs_both_its_results(database):
    pair = create_pair(create_job(1))
    with start_run(database, [pair]) as writer:
        save_batch(writer, finish_job(writer, pair.head))
    row = {
        "run_id": writer.run_id,
        "job": 2,
        "base_job": 1,
        "verdict": "same",
        "ratios": [],
        "same_code": True,
    }
    with (
        pytest.raises(InfrastructureError, match=r"(?i)foreign key"),
        database.transaction(write=True) as connection,
    ):
        connection.execute(sa.insert(schema.comparisons), row)


def test_text_that_a_database_refuses_is_escaped(database):
    job = create_job(1)
    with start_run(database, [job]) as writer:
        save_batch(
            writer, finish_job(writer, job, message="a\0b\udc80", log="\0", mismatches=[{"message": "\0"}])
        )
    assert read_all_results(database, writer.run_id)[0].message == "a\\x00b\\udc80"


def test_a_job_without_a_result_is_cancelled_only_once_its_run_has_ended(database):
    with start_run(database, [create_job(1)]) as writer:
        assert read_result(database, get_run(database, writer.run_id), 1) is None
    run = get_run(database, writer.run_id)
    assert read_result(database, run, 1).status is Status.CANCELLED
    assert read_result(database, run, 2) is None


def test_other_bytes_or_threads_start_a_new_series(database):
    for job in (create_job(1), create_job(1), create_job(1, digest="other"), create_job(1, thread_count=2)):
        with start_run(database, [job]) as writer:
            save_batch(writer, finish_job(writer, job, worker="w"))
    assert count_table_rows(database, schema.results) == 4
    assert count_table_rows(database, schema.series) == 3


def test_a_tests_history_counts_each_run_once(database):
    job = create_test_job(1)
    for status in (Status.FAIL, Status.FLAKY, Status.PASS, Status.SKIPPED):
        with start_run(database, [job], project=PROJECT) as writer:
            finished_job = finish_job(writer, job, status=status, phases_s={"run": float(writer.run_id)})
            save_batch(writer, finished_job)
            save_batch(writer, finished_job)

    expected_history = TestHistory(duration_s=4, result_count=3, flaky_count=1, results_since_failure=2)
    assert read_test_histories(database, PROJECT.name) == {job.node_id: expected_history}
    assert read_all_results(database, writer.run_id)[0].is_test


def test_a_diagnosis_replaces_the_earlier_one(database):
    job = create_job(1)
    with start_run(database, [job]) as writer:
        save_batch(writer, finish_job(writer, job))
    result_id = ResultId(writer.run_id, 1)
    assert read_diagnosis(database, result_id) == Diagnosis(result_id)
    for bisection in (Bisection(is_finished=False), Bisection(first_bad="b")):
        save_diagnosis(database, Diagnosis(result_id, bisection), "")
        assert read_diagnosis(database, result_id).bisection == bisection
