"""The texts and the public JSON of alerts, nights and diagnoses."""

import pytest

from tests.support.fake_clock import START_TIME
from tvmci.model.alert import Alert, AlertGroup, AlertKind, AlertState, Finding
from tvmci.model.diagnosis import (
    Bisection,
    BisectionStep,
    Diagnosis,
    Explanation,
    IrDiff,
    KernelTiming,
    Reduction,
    StepVerdict,
)
from tvmci.model.job import JobKey
from tvmci.model.nightly import NightlyReport, NightRun
from tvmci.model.result import ResultId
from tvmci.reports.alerts import format_alert_line, format_alert_title, format_alert_workloads
from tvmci.reports.diagnoses import describe_diagnosis, format_diagnosis, format_headline
from tvmci.reports.diagnosis_documents import (
    create_bisect_report,
    create_explain_report,
    create_reduce_report,
)
from tvmci.reports.document_builder import create_nightly_document
from tvmci.reports.json_report import encode_document
from tvmci.reports.nights import format_nightly_report
from tvmci.reports.styles import strip_styles

ALERT_KEYS = "id track kind state title cause workloads size base revision closed_by raised_at mark note link marked_at diagnosed diagnosis"
COMMIT = "0123456789" * 4
ALERT = Alert(
    id=4,
    track="main",
    kind=AlertKind.BROKE,
    state=AlertState.OPEN,
    title="1 job broke",
    cause="crash",
    workloads="conv",
    finding_count=1,
    base_revision="0.26.0",
    revision=COMMIT,
    closing_revision=None,
    raised_at=START_TIME,
    mark=None,
    note=None,
    link=None,
    marked_at=None,
    diagnosed_result_id=ResultId(3, 2),
    diagnosis_headline="in FuseOps",
)
NIGHTLY_REPORT = NightlyReport(
    track="main", nights=[NightRun(COMMIT, 3)], raised_alerts=[ALERT], active_alerts=[ALERT]
)
DIAGNOSIS = Diagnosis(
    ResultId(3, 2),
    bisection=Bisection(
        last_good="0.26.0",
        first_bad=COMMIT,
        remaining=[COMMIT],
        steps=[BisectionStep(COMMIT, StepVerdict.BAD, "it crashes")],
    ),
    explanation=Explanation(
        toolchains=["old", "new"],
        stage="FuseOps",
        kernel="conv",
        kernels=[KernelTiming(name="conv", call_count=2, head_s=0.003, base_s=0.002)],
        diffs=[IrDiff(function="main", after_pass="FuseOps", text="-a\n\n+b")],
    ),
    reduction=Reduction(
        original_node_count=9, nodes=["Conv"], compilation_count=5, status="crash", message=""
    ),
)


def create_group(ratios):
    findings = {
        JobKey(f"w{index}", "llvm", "default"): Finding(since=1, until=2, ratio=ratio)
        for index, ratio in enumerate(ratios)
    }
    return AlertGroup(AlertKind.SLOWER, "", findings)


@pytest.mark.parametrize(
    ("ratios", "expected_title"),
    [
        ([None], "1 job got slower"),
        ([1.1, 1.1], "2 jobs got slower: +10.0%"),
        ([1.5, 1.1, 1.2], "3 jobs got slower: +10.0% to +50.0%"),
        ([1.1, 4], "2 jobs got slower: x1.1 to x4"),
    ],
)
def test_an_alerts_title_has_the_range_of_its_ratios_in_one_notation(ratios, expected_title):
    assert format_alert_title(create_group(ratios)) == expected_title


def test_an_alert_names_the_largest_changes_first():
    assert format_alert_workloads(create_group([1.1, 0.25, 2, 1.2, None])) == "w1, w2, w3 and 2 more"


def test_an_alerts_line_has_its_revisions_and_details():
    assert format_alert_line(ALERT) == "1 job broke (0.26.0 to 0123456789): conv; in FuseOps; crash"


def test_a_nightlys_json_has_the_public_keys():
    report = encode_document(create_nightly_document(NIGHTLY_REPORT))
    expected_keys = "track is_busy nights newest raised active undecided problems exit_code"
    assert list(report) == expected_keys.split()
    assert report["nights"] == [[COMMIT, 3]]
    [alert] = report["raised"]
    assert list(alert) == ALERT_KEYS.split()
    assert alert["raised_at"] == "2027-01-01T00:00:00Z"
    assert alert["diagnosed"] == "3-2"


def test_a_nightlys_text_ends_with_its_counts():
    lines = list(format_nightly_report(create_nightly_document(NIGHTLY_REPORT)))
    assert strip_styles(lines[-1]) == "main: 1 night ran; 1 new alert, 1 open"


def test_a_headline_names_the_revision_the_stage_and_the_kernel():
    assert format_headline(DIAGNOSIS) == "first bad 0123456789, in FuseOps, kernel conv"


def test_an_unfinished_bisection_says_so():
    bisection = Bisection(last_good="0.25.0", remaining=["0.26.0", "0.27.0"], is_finished=False)
    diagnosis = Diagnosis(ResultId(3, 2), bisection=bisection)
    [sentence] = describe_diagnosis(diagnosis)
    assert sentence.endswith("is one of 0.26.0, 0.27.0: the search has not finished.")
    assert create_bisect_report(diagnosis).problem == "the search has not finished"


def test_an_explanation_shows_what_each_kernel_adds():
    lines = [strip_styles(line) for line in format_diagnosis(DIAGNOSIS)]
    assert lines[:2] == ["kernel  calls  time  change  adds", "conv    2      3 ms  +50.0%  +1 ms"]
    assert "main, after FuseOps: old to new" in lines


def test_each_diagnosis_command_has_its_public_keys():
    bisect_report = encode_document(create_bisect_report(DIAGNOSIS))
    assert " ".join(bisect_report) == "result last_good first_bad subject remaining steps problem"
    assert bisect_report["steps"] == [{"revision": COMMIT, "verdict": "bad", "why": "it crashes"}]

    explain_report = encode_document(create_explain_report(DIAGNOSIS))
    assert " ".join(explain_report) == "result toolchains summary operator stage kernel kernels passes diffs"
    assert " ".join(explain_report["kernels"][0]) == "name calls seconds base_seconds interval is_suspect"
    assert " ".join(explain_report["diffs"][0]) == "function after text"

    reduce_report = encode_document(create_reduce_report(DIAGNOSIS, "out"))
    assert " ".join(reduce_report) == "result nodes_before nodes compilations status message output"
