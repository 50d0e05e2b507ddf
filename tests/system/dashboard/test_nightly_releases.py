"""A nightly over real releases of TVM, followed in the browser from the alert to its reproducer."""

import json
import shlex
import signal
from pathlib import Path

from tests.support.browser import open_page, read_dashboard_url
from tests.support.command_line import wait_for_command
from tests.support.samples import CASES_DIRECTORY

CASE_PATTERN = "clip_nan_input or topk or prelu or control_mlp"


def test_real_releases_show_their_breaks_and_fixes_in_the_browser(tvmci, toolchains):
    flags = CASES_DIRECTORY, "-k", CASE_PATTERN, "--no-measure", "--toolchain=0.27.0", "--budget=0.1"
    process = tvmci.start_process(
        "nightly", *flags, "--backfill=2", "--serve", "--port=0", "--json=report.json"
    )
    url = read_dashboard_url(process)
    assert any(line.startswith("Serving") for line in process.stderr)
    report = json.loads(Path("report.json").read_text())
    assert [revision for revision, _ in report["nights"]] == ["0.25.0.post1", "0.26.0", "0.27.0"]
    assert [(alert["kind"], alert["workloads"], alert["revision"]) for alert in report["raised"]] == [
        ("broke", "clip_nan_input", "0.26.0"),
        ("fixed", "topk_index_dtype", "0.26.0"),
        ("fixed", "prelu_low_rank_slope", "0.27.0"),
    ]
    broke_alert = report["raised"][0]
    assert broke_alert["diagnosis"] == "first bad 0.26.0, in importer, operator Clip -> y"

    with open_page() as page:
        page.goto(url)
        assert "prelu_low_rank_slope" in page.inner_text("main")
        page.get_by_role("link", name="1 job broke").click()
        assert "first bad revision is 0.26.0" in page.inner_text("#diagnosis")
        assert "R.isnan(x)" in page.locator(".diff del").first.inner_text()
        page.get_by_role("link", name="Result", exact=False).last.click()
        assert "Clip" in page.inner_text("#diagnosis")
        repeat_command = page.locator(".command code").first.inner_text()
    process.send_signal(signal.SIGINT)
    assert wait_for_command(process).exit_code == 1

    assert tvmci(*shlex.split(repeat_command)[1:], "--json=-").json["counts"] == {"broke": 1}
    outcomes = tvmci("repro", broke_alert["diagnosed"], "--json=-").json["outcomes"]
    assert outcomes["0.25.0.post1"] == "passes"
    assert outcomes["0.26.0"].startswith("fails: AssertionError")
    repeated = tvmci("nightly", *flags)
    assert repeated.exit_code == 0
    assert "nothing to run" in repeated.stdout
