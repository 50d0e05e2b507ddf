"""A run's JSON, JUnit, Markdown and terminal reports."""

import io
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support.records import RUN, TOOLCHAIN_INFO, create_result
from tvmci.analysis.summary import summarize_results
from tvmci.model.comparison import Change, Comparison, ComparisonKind, ComparisonSpec, Verdict
from tvmci.model.job import DeviceClass, JobKey
from tvmci.model.result import FailureReason, Latency
from tvmci.model.side import BySide, Side
from tvmci.reports.commands import format_repeat_command, format_repro_command
from tvmci.reports.document_builder import create_run_report
from tvmci.reports.json_report import encode_document, write_json
from tvmci.reports.junit import write_junit
from tvmci.reports.markdown import write_markdown
from tvmci.reports.phrases import format_run_headline
from tvmci.reports.styles import strip_styles
from tvmci.reports.terminal import format_result, format_run
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Phase, Status

# The public keys, in the order of the first release.
RUN_KEYS = "format run state title started_at seconds jobs toolchain label contrast base tvm_version installation exit_code counts unexpected_passes"
RESULT_KEYS = (
    "id workload target pipeline toolchain status known worker phase message cause signal attempts build_cached reference "
    "max_abs_error max_rel_error phases_s peak_bytes artifact artifact_bytes latency passes kernels operators mismatches "
    "traceback log side target_name command repro"
)
COMPARISON_KEYS = "id workload target pipeline verdict ratio interval confidence ratios same_code size_ratio error_grew dropped builds command base head"

LATENCY = Latency(samples_s=[0.001, 0.002, 0.004], metadata={"threads": 1})
COMPARISON_RUN = replace(
    RUN,
    job_count=2,
    toolchains=BySide(base=TOOLCHAIN_INFO, head=TOOLCHAIN_INFO),
    comparison=ComparisonSpec(kind=ComparisonKind.TOOLCHAIN, base="old", head="new", threshold=0.015),
    repeat_command=["tvmci", "compare", "old", "new", "models", "--threshold", "2%", "--measure-builds"],
)
SLOWER = Comparison(Change(Verdict.SLOWER, ratio=1.25, interval=(1.2, 1.3), confidence=0.99, ratios=[1.25]))


def create_pair(comparison, **head_fields):
    base = create_result(1, side=Side.BASE, peer_number=2, latency=LATENCY)
    head = create_result(2, side=Side.HEAD, peer_number=1, latency=LATENCY, comparison=comparison)
    return [base, replace(head, **head_fields)]


def render_report(write_report, results, run=RUN):
    file = io.StringIO()
    write_report(file, run, summarize_results(results), results)
    return file.getvalue()


def render_terminal_text(results, run=RUN):
    return strip_styles("\n".join(format_run(run, summarize_results(results), location_flags=" --db x")))


def test_a_runs_json_has_the_public_keys_with_one_result_on_each_line():
    text = render_report(write_json, [create_result(1, latency=LATENCY), create_result(2)])
    report = json.loads(text)
    assert list(report) == [*RUN_KEYS.split(), "results"]
    assert report["started_at"] == "2027-01-01T00:00:00+00:00"
    assert list(report["installation"]) == ["name", "version", "code", "python", "lock", "commit", "image"]
    result = report["results"][0]
    assert list(result) == RESULT_KEYS.split()
    assert result["id"] == "1-1"
    assert result["latency"] == {
        "median_s": 0.002,
        "samples_s": LATENCY.samples_s,
        "circumstances": {"threads": 1},
    }
    assert [json.loads(line.removesuffix(",")) for line in text.splitlines()[1:-1]] == report["results"]


def test_a_comparisons_json_has_the_public_keys():
    comparison = replace(SLOWER, build_changes={Metric.COMPILE_TIME: Change(Verdict.SAME)}, is_detuned=True)
    report = json.loads(render_report(write_json, create_pair(comparison), COMPARISON_RUN))
    assert list(report) == [*RUN_KEYS.split(), "geometric_mean", "comparisons"]
    assert list(report["contrast"]) == ["kind", "base", "head", "threshold", "budget_s", "builds"]
    assert report["counts"] == {"slower": 1}
    assert report["geometric_mean"] == {"ratio": pytest.approx(1.25), "included": 1, "left_out": 0}
    [entry] = report["comparisons"]
    assert list(entry) == COMPARISON_KEYS.split()
    assert {name: change["verdict"] for name, change in entry["builds"].items()} == {
        "compile_time": "same",
        "tuning": "detuned",
    }


@pytest.mark.parametrize(
    ("run", "results"),
    [(RUN, []), (RUN, [create_result(latency=LATENCY)]), (COMPARISON_RUN, create_pair(SLOWER))],
)
def test_the_typed_report_encodes_to_the_streamed_json(run, results):
    report = create_run_report(run, summarize_results(results), results)
    assert encode_document(report) == json.loads(render_report(write_json, results, run))


@given(st.text(min_size=1))
@example("<b>`a`|\\|[x](y)\n# ]]>\0\x1b]0;title\x07")
def test_a_users_text_never_becomes_markup(text):
    result = create_result(
        workload=text, status=Status.ERROR, message=text, cause=text, log=text, traceback=text
    )

    assert json.loads(render_report(write_json, [result]))["results"][0]["log"] == text

    junit = ElementTree.fromstring(render_report(write_junit, [result]))
    assert len(junit.findall("testsuite/testcase/failure")) == 1

    tokens = MarkdownIt("commonmark").enable("table").parse(render_report(write_markdown, [result]))
    assert sum(token.type == "td_open" for token in tokens) == 6
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "code_inline"}

    terminal_text = "".join([*format_run(RUN, summarize_results([result])), *format_result(RUN, result)])
    assert "\x1b]" not in terminal_text
    assert "\0" not in terminal_text


def test_junit_shows_a_job_that_did_not_run_as_an_error():
    results = [
        create_result(1),
        create_result(2, status=Status.CRASH, known_status=Status.CRASH),
        create_result(3, status=Status.CANCELLED),
    ]
    [suite] = ElementTree.fromstring(render_report(write_junit, results))
    assert [[child.tag for child in case] for case in suite] == [[], ["skipped"], ["error"]]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "0", "1", "1"]


@pytest.mark.parametrize(
    ("verdict", "head_status", "expected_tags"),
    [
        (Verdict.SAME, Status.PASS, []),
        (Verdict.SLOWER, Status.PASS, ["failure"]),
        (Verdict.INCONCLUSIVE, Status.PASS, ["skipped"]),
        (Verdict.INCONCLUSIVE, Status.LOST, ["error"]),
    ],
)
def test_junit_shows_a_comparison_as_one_case(verdict, head_status, expected_tags):
    pair = create_pair(Comparison(Change(verdict)), status=head_status)
    [[case]] = ElementTree.fromstring(render_report(write_junit, pair, COMPARISON_RUN))
    assert [child.tag for child in case] == expected_tags


def test_the_summaries_of_a_large_run_stay_short():
    results = [
        create_result(number, "w" * 300, Status.ERROR, message="m" * 2000, cause=f"cause {number % 500}")
        for number in range(1_000)
    ]
    assert len(render_terminal_text(results).splitlines()) < 60
    assert len(render_report(write_markdown, results)) < 65_536  # GitHub's limit for a comment


def test_uncommitted_work_is_not_credited_to_its_commit():
    toolchain = replace(TOOLCHAIN_INFO, commit="0123456789" * 4 + "-dirty")
    assert "0.27 at 0123456789-dirty" in format_run_headline(replace(RUN, toolchains=BySide(head=toolchain)))


def test_the_advice_for_an_unschedulable_job_follows_its_reason_and_kind():
    result = create_result(status=Status.UNSCHEDULABLE, message="the CPU lacks avx512f")
    assert "--build-only" not in render_terminal_text([result])
    assert "--build-only" in render_terminal_text([replace(result, reason=FailureReason.MISSING_HARDWARE)])
    assert "not gpu" not in render_terminal_text([replace(result, key=JobKey("w", "gpu", "pytest"))])
    assert "not gpu" in render_terminal_text([replace(result, key=JobKey.for_test("t", DeviceClass.GPU))])


def test_a_regression_is_shown_with_its_interval_and_the_next_steps():
    text = render_terminal_text(create_pair(SLOWER), COMPARISON_RUN)
    assert "slower   +25.0% (+20.0% to +30.0%), from 2 ms" in text
    assert "tvmci explain 1-2 --db x" in text


def test_the_repro_command_omits_timing_flags_and_runs_a_failed_base_alone():
    base, head = create_pair(SLOWER)
    selection = "-k '=w' --target llvm --pipeline default"
    assert format_repro_command(COMPARISON_RUN, head) == f"tvmci repro old new models {selection}"
    assert format_repro_command(COMPARISON_RUN, base) is None
    failed_base = replace(base, status=Status.CRASH, phase=Phase.COMPILE)
    assert (
        format_repro_command(COMPARISON_RUN, failed_base) == f"tvmci repro --toolchain old models {selection}"
    )


def test_the_repeat_command_quotes_the_workloads_name():
    run = replace(RUN, repeat_command=["tvmci", "run", "my models"])
    command = format_repeat_command(run, create_result(workload="it's"))
    assert command == "tvmci run 'my models' -k '=it'\\''s' --target llvm --pipeline default"
