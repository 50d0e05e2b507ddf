"""`tvmci compare` with real toolchains. The changes in latency are large enough to show on any machine."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.command_line import wait_for_command, wait_until
from tests.support.samples import CASES_DIRECTORY, DATA_DIRECTORY, save_model, write_file, write_script

# Two toolchains that differ only in a variable, by which a workload can behave differently on each side.
TWO_SIDES_SUITE = """
[toolchains]
base = { spec = "current", env = { SIDE = "base" } }
head = { spec = "current", env = { SIDE = "head" } }
"""
MATMUL_WORKLOAD = """
import os
import numpy as np
from tvm import relax

def module():
    x = relax.Var("x", R.Tensor(({size}, {size}), "float32"))
    product_count = 4 if os.environ["SIDE"] == {slow_side!r} else 1
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        products = [builder.emit(relax.op.matmul(x, x)) for _ in range(product_count)]
        builder.emit_func_output(products[-1])
    return builder.get()
"""
IF_HEAD = "if os.environ['SIDE'] == 'head': "
# A check makes one or two calls in a process, so only a measurement makes a third.
COUNT_CALL = "sys.call_count = getattr(sys, 'call_count', 0) + 1\n"
IF_TIMED = f"{COUNT_CALL}if sys.call_count > 2: "
IF_TIMED_ON_HEAD = f"{COUNT_CALL}if sys.call_count > 2 and os.environ['SIDE'] == 'head': "
SCALE_OUTPUT = "x = tvm.runtime.tensor(x.numpy() * np.float32({factor}))"
VERDICTS_BY_PASSING_SIDES = {
    (True, True): "same",
    (True, False): "broke",
    (False, True): "fixed",
    (False, False): "still_failing",
}


def get_comparisons(run):
    return {comparison["workload"]: comparison for comparison in run.json["comparisons"]}


def get_verdicts(run):
    return {name: comparison["verdict"] for name, comparison in get_comparisons(run).items()}


def test_two_releases_break_and_fix_what_they_are_known_to(tvmci, toolchains):
    graph = "(float[256, 1024] x) => (float[256, 1] y) { y = ReduceMax(x, axes) }"
    save_model("large_max.onnx", graph, axes=np.array([1]))
    releases = ("0.25.0.post1", "0.27.0.post1")
    flags = ("--threshold=50%", "--json=-", "--junit=r.xml")
    run = tvmci("compare", *releases, CASES_DIRECTORY, "large_max.onnx", *flags)

    verdicts = get_verdicts(run)
    for name, outcomes in json.loads((DATA_DIRECTORY / "outcomes.json").read_text()).items():
        passing_sides = tuple(outcomes[release]["status"] == "pass" for release in releases)
        assert verdicts[name] == VERDICTS_BY_PASSING_SIDES[passing_sides], name
    assert (run.exit_code, verdicts["large_max"]) == (1, "faster")
    counts = run.json["counts"]
    mean = run.json["geometric_mean"]
    assert mean["included"] + mean["left_out"] == len(verdicts)
    assert mean["included"] == counts["same"] + 1
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == str(counts["broke"])

    assert tvmci("show", "--json=-").json["comparisons"] == run.json["comparisons"]
    comparison = get_comparisons(run)["relu_nan"]
    assert tvmci("show", comparison["base"]["id"], "--json=-").json["comparisons"] == [comparison]


def test_more_work_is_slower_at_each_scale_and_the_report_says_how_to_repeat_it(tvmci, database_url):
    long_name = "it's `long`"  # which needs quoting in a shell and in Markdown
    write_file("tvmci.toml", TWO_SIDES_SUITE)
    write_file("short.py", MATMUL_WORKLOAD.format(size=16, slow_side="head"))
    write_file(f"{long_name}.py", MATMUL_WORKLOAD.format(size=200, slow_side="head"))
    write_file("improved.py", MATMUL_WORKLOAD.format(size=100, slow_side="base"))
    run = tvmci(
        "compare", "base", "head", "--threshold=20%", "--json=-", "--markdown=r.md", "--db", database_url
    )
    assert run.exit_code == 1
    assert get_verdicts(run) == {"short": "slower", long_name: "slower", "improved": "faster"}

    comparison = get_comparisons(run)[long_name]
    assert (comparison["base"]["status"], comparison["head"]["reference"]) == ("unchecked", "base")
    assert comparison["interval"][0] > 1.2
    assert comparison["head"]["latency"]["circumstances"]["sliced"]
    assert len(comparison["ratios"]) == len(comparison["base"]["latency"]["samples_s"])
    assert not comparison["same_code"]

    report = Path("r.md").read_text()
    assert report.index("### Slower") < report.index(comparison["command"]) < report.index("### Faster")
    repeated = tvmci(*shlex.split(comparison["command"])[1:], "--no-measure", "--json=-")
    assert list(get_verdicts(repeated)) == [long_name]


def test_mismatches_and_crashes_are_broke_whatever_the_latency(tvmci):
    write_file(
        "tvmci.toml",
        TWO_SIDES_SUITE + "[[workloads]]\npath = '*.py'\n[[workloads]]\npath = 'hangs*'\ntimeout = 8",
    )
    write_script("wrong.py", "del expected", when_run=IF_HEAD + SCALE_OUTPUT.format(factor=2))
    write_script("less_precise.py", when_run=IF_HEAD + SCALE_OUTPUT.format(factor=1.0001))
    write_script("unloadable.py", IF_HEAD + "import a_module_that_head_dropped")
    write_script("crashes_when_timed.py", when_run=IF_TIMED_ON_HEAD + "os.abort()")
    write_script("hangs_when_timed.py", when_run=IF_TIMED_ON_HEAD + "time.sleep(600)")
    write_script("both_crash_when_timed.py", when_run=IF_TIMED + "os.abort()")
    write_script(
        "nondeterministic.py", "del expected", when_run=SCALE_OUTPUT.format(factor="time.time_ns() % 9973")
    )
    write_script("sleeps.py", when_run="time.sleep(0.012 if os.environ['SIDE'] == 'head' else 0.002)")
    run = tvmci("compare", "base", "head", "--threshold=30%", "--budget=4", "--json=-")

    comparisons = get_comparisons(run)
    expected_head_statuses = {
        "wrong": "mismatch",
        "unloadable": "invalid",
        "crashes_when_timed": "crash",
        "hangs_when_timed": "timeout",
    }
    for name, status in expected_head_statuses.items():
        comparison = comparisons[name]
        assert (comparison["verdict"], comparison["head"]["status"], comparison["ratio"]) == (
            "broke",
            status,
            None,
        )
    assert "4 broke" in tvmci("runs").stdout
    assert comparisons["both_crash_when_timed"]["verdict"] == "still_failing"
    assert comparisons["nondeterministic"]["head"]["status"] == "unchecked"
    assert comparisons["less_precise"]["error_grew"]
    assert "still passes, but is 0.0001" in run.stderr
    assert comparisons["sleeps"]["same_code"]
    assert comparisons["sleeps"]["ratio"] > 1.5


def test_a_toolchain_is_the_same_as_itself_and_old_failures_do_not_gate(tvmci):
    cases = (CASES_DIRECTORY / "control_mlp", CASES_DIRECTORY / "relu_nan")
    run = tvmci("compare", "current", "current", *cases, "--json=-")
    assert run.exit_code == 0
    assert get_verdicts(run) == {"control_mlp": "same", "relu_nan": "still_failing"}
    comparison = get_comparisons(run)["control_mlp"]
    assert (comparison["same_code"], comparison["interval"]) == (True, [1, 1])

    write_file("broken.onnx", "not a model")
    assert tvmci("compare", "current", "current", "broken.onnx").exit_code == 1


def test_pipelines_and_targets_are_compared_with_their_builds(tvmci):
    nodes = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(40))
    save_model("chain.onnx", f"(float[64] t0) => (float[64] t40) {{ {nodes} }}")
    flags = ("chain.onnx", "--threshold=30%", "--json=-")

    run = tvmci("compare", "pipeline:default", "pipeline:fused", *flags, "--measure-builds")
    [comparison] = run.json["comparisons"]
    assert (comparison["base"]["pipeline"], comparison["head"]["pipeline"]) == ("default", "fused")
    assert comparison["verdict"] == "faster"
    assert comparison["builds"]["peak_memory"]["verdict"] == "same"
    assert len(comparison["builds"]["compile_time"]["ratios"]) >= 6

    run = tvmci("compare", "target:llvm", "target:c", *flags, "--no-measure")
    [comparison] = run.json["comparisons"]
    assert (comparison["base"]["target"], comparison["head"]["target"]) == ("llvm", "c")
    assert comparison["ratio"] is None
    assert comparison["size_ratio"] != 1


def test_a_newer_run_with_the_label_cancels_the_older_which_can_be_resumed(tvmci, tmp_path):
    blocked_path = tmp_path / "blocked"
    unblock_path = tmp_path / "unblock"
    write_file("tvmci.toml", TWO_SIDES_SUITE)
    write_script("a.py")
    blocking_code = (
        f"open('{blocked_path}', 'w')\nwhile not os.path.exists('{unblock_path}'): time.sleep(0.05)"
    )
    write_script("blocks.py", when_run=blocking_code)
    older_process = tvmci.start_process(
        "compare", "base", "head", "--no-measure", "--label", "pr 7", "--json=-"
    )
    wait_until(blocked_path.exists)

    assert tvmci.run("a.py", "--label", "pr 8").exit_code == 0
    assert older_process.poll() is None
    assert tvmci.run("a.py", "--label", "pr 7").exit_code == 0
    cancelled = wait_for_command(older_process)
    assert (cancelled.exit_code, get_verdicts(cancelled)["blocks"]) == (130, "inconclusive")

    unblock_path.touch()
    resumed = tvmci("resume", 1, "--json=-")
    assert (resumed.exit_code, resumed.json["label"], resumed.json["counts"]) == (0, "pr 7", {"same": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["current", "pipeline:fused"], "two of one kind"),
        (["current", "current", "--toolchain", "0.26.0"], "leave out --toolchain"),
        (["current", "current", "--threshold", "0.05"], "with its sign"),
        (["current", "current", "--budget", "0"], "above 0"),
        (["pipeline:default", "pipeline:fusd"], "'fused'"),
        (["current", "m.onnx"], "name both BASE and HEAD"),
    ],
)
def test_invalid_arguments_are_usage_errors(tvmci, arguments, message):
    command = tvmci("compare", *arguments, save_model("m.onnx"))
    assert command.exit_code == 2
    assert message in command.stderr
