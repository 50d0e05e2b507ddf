"""What nights raise and close, with real git and databases, given how the jobs truly behave."""

import asyncio
import http.server
import json
import random
import threading
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest
import sqlalchemy as sa

from tests.support.dashboard import read_dashboard_page
from tests.support.history import JobBehavior, SimulatedTrack
from tvmci.model.alert import AlertMark
from tvmci.model.nightly import Webhook
from tvmci.store import schema
from tvmci.store.alerts import list_findings, list_raised_alerts, mark_alert
from tvmci.store.database import Database
from tvmci.store.tracks import raise_missed_night_alerts, read_nights, try_lock_track
from tvmci_worker.protocol.errors import InfrastructureError, UsageError


class AlertSummary(NamedTuple):
    kind: str
    workloads: str
    base_night: int | None
    night: int | None
    state: str


@pytest.fixture
def sqlite():
    with Database(None) as database:
        yield database


def list_alerts(track):
    night_by_commit = {commit: night for night, commit in enumerate(track.commits)}
    return sorted(
        AlertSummary(
            kind=alert.kind,
            workloads=alert.workloads,
            base_night=night_by_commit.get(alert.base_revision),
            night=night_by_commit.get(alert.revision),
            state=alert.state,
        )
        for alert in list_raised_alerts(track.database, "main", 0)
    )


def fail_on(nights_by_workload, status="crash"):
    """Return the behavior of jobs that have `status` on the listed nights, and pass on the others."""

    def get_behavior(night, workload, *_):
        return JobBehavior(status if night in nights_by_workload.get(workload, ()) else "pass")

    return get_behavior


def test_one_cause_is_one_alert_which_is_raised_once_and_closes_when_all_is_fixed(database):
    behavior = fail_on({"a": range(3, 6), "b": range(3, 7), "c": range(4, 99)}, "mismatch")
    track = SimulatedTrack(database, behavior)
    assert [track.run_nightly(night).exit_code for night in range(1, 7)] == [0, 0, 1, 1, 0, 0]
    assert list_alerts(track)[:2] == [("broke", "a, b", 2, 3, "open"), ("broke", "c", 3, 4, "open")]

    track.run_nightly(7)
    assert list_alerts(track) == [
        ("broke", "a, b", 2, 3, "closed"),
        ("broke", "c", 3, 4, "open"),
        ("fixed", "a", 5, 6, "news"),
        ("fixed", "b", 6, 7, "news"),
    ]

    request_count = len(track.requests)
    assert track.run_nightly(7).nights == []
    assert len(track.requests) == request_count


def test_what_does_not_repeat_raises_and_closes_nothing(sqlite):
    def get_behavior(night, workload, _, request):
        is_outlier = night == 3 and request.keys is None and request.base_position == 2
        if workload == "c":
            return JobBehavior("crash" if night > 1 and not is_outlier else "pass")
        if is_outlier:
            return JobBehavior("crash" if workload == "a" else "pass", latency=2)
        return JobBehavior()

    track = SimulatedTrack(sqlite, get_behavior)
    track.run_nightly(1, 2, 3, 4)
    assert list_alerts(track) == [("broke", "c", 1, 2, "open")]


def test_an_undecided_step_carries_over_and_joins_its_alert_and_a_revert_closes_it(sqlite):
    def get_behavior(night, workload, *_):
        is_slow = workload != "c" and 3 <= night < 6
        return JobBehavior(latency=1.1 if is_slow else 1, is_noisy=workload == "b" and night == 3)

    track = SimulatedTrack(sqlite, get_behavior)
    assert track.run_nightly(1, 2, 3).undecided_count == 1
    assert list_alerts(track) == [("slower", "a", 2, 3, "open")]
    assert "1 job undecided" in read_dashboard_page(sqlite, "/").text

    assert track.run_nightly(4).exit_code == 0
    assert list_alerts(track) == [("slower", "a, b", 2, 3, "open")]

    track.run_nightly(5, 6)
    assert list_alerts(track) == [("faster", "a, b", 5, 6, "news"), ("slower", "a, b", 2, 3, "closed")]


def test_lost_tuning_alerts_until_the_kernel_is_tuned_again(database):
    def get_behavior(night, *_):
        if night in (2, 3):
            return JobBehavior(kernels={"tuned": ["add"], "untuned": ["conv"]})
        return JobBehavior(kernels={"tuned": ["add", "conv"], "untuned": []})

    track = SimulatedTrack(database, get_behavior, ["a"])
    report = track.run_nightly(1, 2, 3)
    assert report.exit_code == 1
    assert list_alerts(track) == [("detuned", "a", 1, 2, "open")]
    assert list_findings(database, 1, limit=1)[0].finding.message == "no longer tuned or offloaded: conv"
    for night, verdict in zip(report.nights[1:], ["detuned", "same"], strict=True):
        [cell] = read_dashboard_page(database, f"/api/runs/{night.run_id}/results").json()["items"]
        assert cell["verdict"] == verdict

    track.run_nightly(4)
    assert list_alerts(track) == [("detuned", "a", 1, 2, "closed")]


def test_half_a_fix_leaves_the_alert_open(sqlite):
    latency_by_night = {1: 1, 2: 1.4, 3: 1.2}
    track = SimulatedTrack(sqlite, lambda night, *_: JobBehavior(latency=latency_by_night[night]), ["a"])
    track.run_nightly(1, 2, 3)
    assert list_alerts(track) == [("faster", "a", 2, 3, "news"), ("slower", "a", 1, 2, "open")]


def test_drift_is_found_against_a_baseline_and_a_step_is_not_found_twice(sqlite):
    def get_behavior(night, workload, *_):
        latencies = {"a": 1.002**night, "b": 2 if night > 3 else 1, "c": 1}
        return JobBehavior(latency=latencies[workload])

    track = SimulatedTrack(sqlite, get_behavior)
    track.run_nightly(*range(1, 17))
    assert list_alerts(track) == [("drift", "a", 1, 15, "open"), ("slower", "b", 3, 4, "open")]
    check_nights = {
        night for night, request in track.requests if request.base_position not in (None, night - 1)
    }
    assert check_nights == {8, 15}


def test_missing_results_alert_and_a_break_meanwhile_is_not_lost(sqlite):
    def get_behavior(night, workload, _, request):
        if workload == "a":
            return JobBehavior() if night == 1 else None
        if night in (2, 3) and request.base_position != night:
            return JobBehavior("unschedulable")
        return JobBehavior("crash" if night > 2 else "pass")

    track = SimulatedTrack(sqlite, get_behavior, ["a", "b"])
    assert [track.run_nightly(night).exit_code for night in (1, 2, 3, 4)] == [0, 3, 3, 1]
    assert list_alerts(track) == [
        ("broke", "b", 1, 4, "open"),
        ("missing", "a", 1, 2, "open"),
        ("missing", "b", 1, 2, "closed"),
    ]


@pytest.mark.parametrize(
    ("regression", "kinds"),
    [
        (JobBehavior(compile_s=2), ["faster_build", "slower_build"]),
        (JobBehavior(peak_memory=2), ["less_memory", "more_memory"]),
        (JobBehavior(error=1e-4), ["less_accurate"]),
    ],
)
def test_other_metrics_alert_and_close(sqlite, regression, kinds):
    def get_behavior(night, workload, *_):
        return regression if (night, workload) == (2, "w17") else JobBehavior()

    track = SimulatedTrack(sqlite, get_behavior, [f"w{index}" for index in range(30)])
    track.run_nightly(1, 2, 3)
    alerts = list_alerts(track)
    assert [(alert.kind, alert.workloads) for alert in alerts] == [(kind, "w17") for kind in kinds]
    assert alerts[-1] == (kinds[-1], "w17", 1, 2, "closed")
    assert max(len(request.keys) for _, request in track.requests if request.measures_builds) <= 6


def test_outputs_without_a_reference_are_not_fixed_by_staying_changed(sqlite):
    track = SimulatedTrack(sqlite, lambda night, *_: JobBehavior(reference="", outputs=2 <= night < 9), ["a"])
    track.run_nightly(*range(1, 9))
    assert list_alerts(track) == [("changed", "a", 1, 2, "open")]
    track.run_nightly(9)
    assert list_alerts(track)[0] == ("changed", "a", 1, 2, "closed")


@pytest.mark.parametrize("seed", range(6))
def test_a_backfill_in_any_order_ends_in_the_same_alerts(sqlite, seed):
    def get_behavior(night, workload, *_):
        if workload == "a" and night > 2:
            return JobBehavior("crash")
        return JobBehavior(latency=2 if workload == "b" and night > 3 else 1)

    track = SimulatedTrack(sqlite, get_behavior)
    for night in random.Random(seed).sample(range(1, 6), 5):
        track.run_nightly(night)
    assert list_alerts(track) == [("broke", "a", 2, 3, "open"), ("slower", "b", 3, 4, "open")]
    bases = {night.revision.position: night.base_position for night in read_nights(sqlite, "main")}
    assert bases == {1: None, 2: 1, 3: 2, 4: 3, 5: 4}


def test_a_backfill_keeps_marks_and_closes_what_is_fixed_since(sqlite):
    track = SimulatedTrack(sqlite, fail_on({"a": range(6, 99), "b": [2, 3]}))
    [alert] = track.run_nightly(4, 8).raised_alerts
    mark_alert(sqlite, alert.id, AlertMark.ACKNOWLEDGED, note="mine", link="")
    track.run_nightly(1, 2, 6)
    assert list_alerts(track) == [
        ("broke", "a", 4, 6, "acknowledged"),
        ("broke", "b", 1, 2, "closed"),
        ("fixed", "b", 2, 4, "news"),
    ]


def test_a_diagnosis_that_fails_or_overruns_holds_no_alert_back(database):
    commands = []

    async def diagnose_result(command, _):
        commands.append(command)
        if len(commands) == 1:
            await asyncio.Event().wait()
        raise RuntimeError

    def get_behavior(night, workload, *_):
        return JobBehavior("error" if night > 1 and workload != "c" else "pass", cause=workload)

    track = SimulatedTrack(database, get_behavior, diagnose_result=diagnose_result)
    assert len(track.run_nightly(1, 2, diagnosis_budget_s=1).raised_alerts) == 2
    assert commands == ["bisect"]

    report = track.run_nightly(2, diagnosis_budget_s=300)
    assert all(alert.diagnosed_result_id for alert in report.active_alerts)
    assert commands == ["bisect", "bisect", "explain"]


def test_a_night_that_cannot_run_or_is_not_called_alerts_once(database):
    track = SimulatedTrack(database, fail_on({}), night_count=3, unbuildable_nights=(3,))
    track.run_nightly(1, 2)
    assert [track.run_nightly().exit_code for _ in range(2)] == [3, 3]
    assert list_alerts(track) == [("no_night", "", None, None, "open")]

    track.unbuildable_nights = ()
    assert track.run_nightly().exit_code == 0
    for hours, states in (30, ["closed"]), (40, ["closed", "open"]), (70, ["closed", "open"]):
        called_at = datetime.now(UTC) - timedelta(hours=hours)
        with database.transaction(write=True) as connection:
            connection.execute(sa.update(schema.tracks).values(called_at=called_at))
        raise_missed_night_alerts(database)
        assert [alert.state for alert in list_alerts(track)] == states


def test_a_night_runs_alone_if_its_base_no_longer_installs(sqlite):
    track = SimulatedTrack(sqlite, fail_on({"a": [2]}), ["a"])
    track.run_nightly(1)
    track.unbuildable_nights = (1,)
    assert "cannot compare" in track.run_nightly(2).problems[0]
    assert list_alerts(track) == [("broke", "a", 1, 2, "open")]


def test_a_suite_that_the_night_before_refuses_does_not_stop_the_track(sqlite):
    track = SimulatedTrack(sqlite, lambda night, *_: JobBehavior(latency=2 if night > 2 else 1), ["a"])
    track.get_fault = lambda _, request: UsageError("no such pass") if request.base_position == 1 else None
    assert [track.run_nightly(night).exit_code for night in (1, 2, 3)] == [0, 0, 1]
    assert list_alerts(track) == [("slower", "a", 2, 3, "open")]


@pytest.mark.parametrize("next_night", [2, 3])
@pytest.mark.parametrize("is_job_lost", [False, True])
def test_a_job_or_confirmation_that_did_not_run_is_made_up_for(sqlite, is_job_lost, next_night):
    def get_behavior(night, *_):
        status = "lost" if is_job_lost and night == 2 else "pass"
        return JobBehavior(status, error=1e-3 if night > 1 else 1e-7)

    track = SimulatedTrack(sqlite, get_behavior, ["a"])
    track.get_fault = lambda _, request: InfrastructureError("gone") if request.is_confirmation else None
    assert track.run_nightly(1, 2).exit_code == 3

    track.get_fault = lambda *_: None
    is_job_lost = False
    assert track.run_nightly(next_night).exit_code == 1
    assert list_alerts(track)[0] == ("less_accurate", "a", 1, next_night, "open")


def test_a_speedup_does_not_hide_an_earlier_slowdown(sqlite):
    latency_by_night = {4: 2, 5: 2, 6: 1.9, 7: 1.9, 8: 1.9}

    def get_behavior(night, *_):
        return JobBehavior("crash" if night == 3 else "pass", latency=latency_by_night.get(night, 1))

    track = SimulatedTrack(sqlite, get_behavior, ["a"])
    track.run_nightly(*range(1, 9))
    assert ("drift", "a", 1, 8, "open") in list_alerts(track)


def test_a_job_that_left_the_suite_as_expected_lets_its_alerts_close(sqlite):
    def get_behavior(night, workload, *_):
        if workload == "b" or night == 1:
            return JobBehavior()
        return JobBehavior("crash") if night == 2 else None

    track = SimulatedTrack(sqlite, get_behavior, ["a", "b"])
    missing_alert = track.run_nightly(1, 2, 3).raised_alerts[-1]
    mark_alert(sqlite, missing_alert.id, AlertMark.EXPECTED, note="", link="")
    assert track.run_nightly(4).active_alerts == []
    assert track.run_nightly(4).raised_alerts == []


def test_a_backfill_separates_two_causes_and_corrects_their_sizes(sqlite):
    step_nights = {"a": (2, 4), "b": (5,)}

    def get_behavior(night, workload, *_):
        step_count = sum(night >= step_night for step_night in step_nights[workload])
        return JobBehavior(latency=1.1**step_count)

    track = SimulatedTrack(sqlite, get_behavior, ["a", "b"])
    track.run_nightly(1, 5)
    alerts = track.run_nightly(2, 3, 4).active_alerts
    assert [alert.workloads for alert in alerts] == ["a", "a", "b"]
    assert {alert.title for alert in alerts} == {"1 job got slower: +10.0%"}


def test_a_backfill_leaves_nothing_open_that_a_later_night_has_fixed(sqlite):
    def get_behavior(night, workload, *_):
        if workload == "a" and night in (2, 3, 6):
            return JobBehavior("crash")
        return JobBehavior(latency=2 if workload == "b" and night in (2, 3) else 1)

    track = SimulatedTrack(sqlite, get_behavior)
    track.run_nightly(3, 4, 5, 6)
    report = track.run_nightly(1, 2)
    assert report.exit_code == 0
    assert [alert.state for alert in report.raised_alerts] == ["closed", "closed"]
    assert len(report.active_alerts) == 1


def test_calls_for_one_track_do_not_overlap(database, database_url):
    track = SimulatedTrack(database, fail_on({}))
    with Database(database_url) as other_connection, try_lock_track(other_connection, "main") as is_locked:
        assert is_locked
        assert track.run_nightly(1).is_busy
        assert not track.run_nightly(1, track="other").is_busy
    assert track.run_nightly(1).nights


def test_the_webhook_receives_each_alert_once_even_after_it_was_down(sqlite):
    payloads = []
    status_codes = [500, 200]

    class WebhookHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            payloads.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status_codes.pop(0))
            self.end_headers()

    workload = "<!channel> `&"
    track = SimulatedTrack(sqlite, fail_on({workload: [2]}), [workload])
    with http.server.HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        webhook = Webhook(f"http://127.0.0.1:{server.server_port}/secret", "https://ci.example.org")
        reports = [track.run_nightly(1, 2, webhook=webhook) for _ in range(3)]
        server.shutdown()

    assert [report.exit_code for report in reports] == [3, 0, 0]
    assert "secret" not in reports[0].problems[0]
    _, payload = payloads
    assert payload["alerts"][0]["url"] == "https://ci.example.org/alerts/1"
    assert "<https://ci.example.org/alerts/1|Alert 1> `1 job broke" in payload["text"]
    assert "&lt;!channel&gt; '&amp;" in payload["text"]


def test_the_executor_removes_only_toolchains_that_no_night_needs(sqlite):
    def get_behavior(night, workload, *_):
        return JobBehavior(latency=2 if workload == "a" and night > 3 else 1)

    track = SimulatedTrack(sqlite, get_behavior)
    track.run_nightly(*range(1, 11))
    # Night 1 is a baseline, night 3 is the base of an open alert, and the last five are recent.
    assert track.removed_commits == {track.commits[night] for night in (2, 4, 5)}
