"""Reading, waiting for, cancelling and accepting a stored run."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import tvmci
from tests.support.fake_clock import FakeClock
from tests.support.records import create_result
from tvmci import RunState, Status
from tvmci.api.report_files import ReportFiles
from tvmci.api.stored_run import StoredRun
from tvmci.model.side import Side
from tvmci.reports.json_report import encode_document


@pytest.fixture
def active_run(backend):
    backend.run = replace(backend.run, state=RunState.RUNNING, job_count=2)
    return StoredRun(backend, backend.run, FakeClock())


def test_a_reports_attributes_are_the_keys_of_its_json(backend):
    backend.results = [create_result(status=Status.MISMATCH, cause="differs")]
    report = tvmci.get_run(json=Path("out/report.json"))
    assert report.exit_code == 1
    assert report.results[0].status == "mismatch"
    assert json.loads(Path("out/report.json").read_text()) == encode_document(report)


def test_a_report_on_a_full_disk_says_where_the_results_are(backend):
    with pytest.raises(tvmci.InfrastructureError, match=r"/dev/full: No space.*\n.*tvmci show 1"):
        tvmci.get_run(json="/dev/full")


def test_a_report_omits_results_that_arrive_after_its_summary(backend, active_run):
    summary = active_run.summarize_results()
    backend.results.append(create_result(job_number=2))
    active_run.write_reports(ReportFiles(json="report.json"), summary)
    assert [result["id"] for result in json.loads(Path("report.json").read_text())["results"]] == ["1-1"]


def test_a_result_is_found_by_its_id(backend):
    assert tvmci.get_result("1-1").workload == "w"
    assert tvmci.get_diagnosis("last-1").result == "1-1"


@pytest.mark.parametrize(
    ("result_id", "message"),
    [
        (1, "not the id of a result"),
        ("1", "not the id of a result"),
        ("1-3", "has 1-1 to 1-2"),
        ("1-x", "there is no result"),
        ("1-2", "has not finished"),
    ],
)
def test_a_missing_result_is_a_usage_error(active_run, result_id, message):
    with pytest.raises(tvmci.UsageError, match=message):
        tvmci.get_result(result_id)


def test_waiting_survives_a_short_outage(backend, active_run):
    def find_run(name):
        if active_run.clock.elapsed_s < 200:
            return backend.run
        if active_run.clock.elapsed_s < 300:
            raise tvmci.InfrastructureError("unreachable")
        return replace(backend.run, state=RunState.FINISHED)

    backend.find_run = find_run
    assert active_run.wait_for_end(outage_timeout_s=120).run.state is RunState.FINISHED


def test_waiting_gives_up_after_a_long_outage(backend, active_run):
    def raise_outage(name):
        raise tvmci.InfrastructureError("unreachable")

    backend.find_run = raise_outage
    with pytest.raises(tvmci.InfrastructureError, match="unreachable"):
        active_run.wait_for_end(outage_timeout_s=120)
    assert active_run.clock.elapsed_s == pytest.approx(120, abs=1)


def test_cancelling_returns_the_stopped_run(active_run):
    assert tvmci.cancel(1).state is RunState.INTERRUPTED


def test_cancelling_does_not_wait_forever_for_a_driver(backend, active_run):
    backend.request_cancel = lambda run_id: None
    assert active_run.request_cancel(timeout_s=15).is_running
    assert active_run.clock.elapsed_s == pytest.approx(15, abs=1)


def test_a_finished_run_is_not_cancelled(backend):
    assert tvmci.cancel("last").state is RunState.FINISHED


def test_accepting_a_comparison_takes_only_its_head_side(backend):
    backend.results = [
        create_result(job_number=1, workload="fixed", status=Status.CRASH, side=Side.BASE),
        create_result(job_number=2, workload="broken", status=Status.ERROR, side=Side.HEAD),
    ]
    assert tvmci.accept() == tvmci.AcceptReport(run=1, file="known.toml", added=1, changed=0, removed=0)
    assert "broken" in Path("known.toml").read_text()
