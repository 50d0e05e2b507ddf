"""How findings are grouped, and how missing jobs and unneeded toolchains are decided."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import START_TIME
from tests.support.records import create_result
from tvmci.analysis.alert_set import AlertSet
from tvmci.analysis.missing_jobs import update_missing_jobs
from tvmci.model.alert import AlertGroup, AlertKind, AlertMark, Finding
from tvmci.model.job import DeviceClass, JobKey
from tvmci.model.track import Night, Revision, TrackedJob
from tvmci.nightly.retention import list_unneeded_commits
from tvmci_worker.protocol.status import Status


def create_key(workload):
    return JobKey(workload, "llvm", "default")


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 8), st.integers(1, 4)), min_size=1))
def test_one_revision_can_always_explain_all_findings_of_an_alert(additions):
    alerts = AlertSet([])
    for workload, since, length in additions:
        finding = Finding(since=since, until=since + length)
        alerts.add_finding(AlertKind.SLOWER, "", create_key(workload), finding)
    assert all(group.since < group.until for group in alerts.changed_groups)


def test_findings_with_different_causes_stay_apart():
    alerts = AlertSet([])
    for workload, cause in ("a", "crash"), ("b", "error"), ("c", "crash"):
        alerts.add_finding(AlertKind.BROKE, cause, create_key(workload), Finding(since=1, until=2))
    assert [[key.workload for key in group.findings] for group in alerts.changed_groups] == [
        ["a", "c"],
        ["b"],
    ]


def test_a_test_whose_file_fails_to_collect_is_missing_for_that_cause():
    test_key = JobKey.for_test("test_a.py::test_one", DeviceClass.GPU)
    file_key = JobKey.for_test("test_a.py", DeviceClass.CPU)
    file_result = create_result(key=file_key, status=Status.ERROR, cause="SyntaxError")
    alerts = AlertSet([])
    tracked_jobs = {test_key: TrackedJob(status=Status.PASS, status_position=4)}
    update_missing_jobs(alerts, tracked_jobs, {file_key: file_result}, position=5)
    [group] = alerts.changed_groups
    assert group.kind is AlertKind.MISSING
    assert group.cause == "error: SyntaxError"
    assert (group.since, group.until) == (4, 5)


def test_a_test_that_was_always_skipped_is_not_missing():
    key = JobKey.for_test("test_a.py::test_one", DeviceClass.CPU)
    alerts = AlertSet([])
    results = {key: create_result(key=key, status=Status.SKIPPED)}
    update_missing_jobs(alerts, {key: TrackedJob(status=Status.SKIPPED)}, results, position=5)
    assert alerts.changed_groups == []


def test_recent_nights_baselines_and_bases_of_open_alerts_keep_their_toolchains():
    nights = [
        Night(
            revision=Revision(position, f"commit{position}", START_TIME),
            base_position=None,
            run_id=position,
            is_check=False,
            is_complete=True,
            status_counts={},
            finished_at=START_TIME,
        )
        for position in range(1, 11)
    ]
    open_group = AlertGroup(AlertKind.SLOWER, "", {create_key("a"): Finding(since=3, until=4)})
    expected_group = AlertGroup(
        AlertKind.SLOWER, "", {create_key("b"): Finding(since=4, until=5)}, mark=AlertMark.EXPECTED
    )
    commits = list_unneeded_commits(nights, [TrackedJob(baseline_position=1)], [open_group, expected_group])
    assert commits == ["commit2", "commit4", "commit5"]
