"""Whole runs from the command line, with real TVM."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.command_line import wait_for_command, wait_until
from tests.support.samples import (
    CASES_DIRECTORY,
    assert_known_outcomes,
    save_case,
    save_model,
    write_file,
    write_script,
)

NEGATION_OF_PAIR = "(float[2] x) => (float[2] y) { y = Neg(x) }"


def list_workloads_without_status(command, status):
    return {workload for workload, actual_status in command.statuses.items() if actual_status != status}


def test_smoke_passes_and_is_timed_stored_and_reported(tvmci, private_home):
    command = tvmci("run", "builtin:smoke", "--json", "-", "--junit", "out/j.xml", "--markdown", "m.md")
    assert command.exit_code == 0
    assert set(command.statuses.values()) == {"pass"}
    for result in command.results:
        latency = result["latency"]
        artifact_path = private_home / "cache/blobs" / result["artifact"]
        assert list(result["phases_s"]) == ["import", "compile", "run", "check", "measure"]
        assert min(latency["samples_s"]) <= latency["median_s"] < 1
        assert len(latency["circumstances"]["cpus"]) == 1
        assert artifact_path.stat().st_size == result["artifact_bytes"]
        assert result["peak_bytes"] > 1 << 20
        assert result["max_abs_error"] < 1e-4
        assert "LegalizeOps" in result["passes"]
        assert not result["build_cached"]

    assert len(ElementTree.parse("out/j.xml").findall(".//testcase")) == 6
    assert "6 pass" in Path("m.md").read_text()
    assert tvmci("show", "1", "--json", "-").json == command.json
    assert "6 pass" in tvmci("runs").stdout
    assert "the median of" in tvmci("show", "1-2").stdout
    with closing(sqlite3.connect(private_home / "tvmci.db")) as connection:
        assert connection.execute("SELECT count(*) FROM results JOIN samples USING (job)").fetchone() == (6,)


def test_real_faults_of_tvm_get_their_status_and_phase(tvmci):
    command = tvmci.run(CASES_DIRECTORY, "-k", "not scatter_elements_symbolic")
    assert command.exit_code == 1
    assert_known_outcomes(command, command.json["tvm_version"])
    assert command["div_int_by_zero"]["signal"] == "SIGFPE"
    assert "from_onnx" in command["reshape_runtime_shape"]["traceback"]
    assert "Error converting operator Reshape" in command["reshape_runtime_shape"]["log"]
    mismatch = command["relu_nan"]["mismatches"][0]
    assert mismatch["count"] == 2
    assert mismatch["expected"] == "nan"


def test_the_vm_suite_has_only_its_known_failures(tvmci):
    command = tvmci.run("builtin:vm", "-j2")
    assert command.exit_code == 0
    assert command.json["unexpected_passes"] == []
    recursion_pipelines = {
        result["pipeline"] for result in command.results if result["workload"] == "recursion"
    }
    assert recursion_pipelines == {"default", "default:compiled"}
    plans_memory_by_pipeline = {
        result["pipeline"]: "StaticPlanBlockMemory" in result["passes"]
        for result in command.results
        if result["workload"] == "memory_reuse"
    }
    assert plans_memory_by_pipeline == {
        "default": True,
        "default:compiled": True,
        "unplanned": False,
        "unplanned:compiled": False,
    }


def test_no_onnx_node_case_is_blamed_on_its_files_or_on_tvmci(tvmci):
    command = tvmci.run("builtin:onnx-node", "-j2")
    counts = command.json["counts"]
    statuses = command.statuses
    assert set(counts) <= {"pass", "mismatch", "unsupported", "error", "unchecked"}
    assert counts["pass"] > 760
    for workload in "test_abs", "test_shape", "test_if_seq":
        assert statuses[workload] == "pass"
    for workload in "test_det_2d", "test_identity_sequence":
        assert statuses[workload] == "unsupported"
    assert statuses["test_training_dropout"] == "unchecked"


def test_real_architectures_pass_under_each_pipeline(tvmci):
    pipeline_flags = ["--pipeline=default", "--pipeline=fused", "--pipeline=nhwc"]
    pattern = "convnet or bert_tiny[batch=1,sequence=16]"
    command = tvmci.run("builtin:models", "builtin:smoke", "-k", pattern, *pipeline_flags)
    assert [result["status"] for result in command.results] == ["pass"] * 6
    assert len({result["artifact"] for result in command.results if result["workload"] == "convnet"}) == 3
    assert tvmci.run("builtin:models", "-k", "squeezenet").statuses == {"squeezenet": "pass"}


def test_onnx_files_of_every_form_are_run_and_checked(tvmci):
    table = np.arange(12, dtype="float32").reshape(3, 4)
    gather_graph = "(int64[n] i) => (float[n, 4] y) { y = Gather(table, i) }"
    save_model("external/m.onnx", gather_graph, external="weights.bin", table=table)
    save_model("sized.onnx", "(float[batch, 3] x) => (float[batch, 3] y) { y = Tanh(x) }")
    save_model("divide.onnx", "(int32[64] a, int32[64] b) => (int32[64] y) { y = Div(a, b) }")
    save_model("bf16.onnx", "(bfloat16[4] x) => (bfloat16[4] y) { y = Neg(x) }")
    save_model("given.onnx")
    np.savez("in.npz", x=np.float32([1, 2, 3, 4]))
    np.savez("out.npz", y=np.float32([-1, -2, -3, 5]))
    pair = np.float32([1, 2])
    save_case("second_set_wrong", NEGATION_OF_PAIR, ([pair], [-pair]), ([pair], [pair]))
    save_case("no_outputs", NEGATION_OF_PAIR, ([pair], []))
    write_file(
        "tvmci.toml",
        """
        [[workloads]]
        path = ["external", "divide.onnx", "bf16.onnx", "second_set_wrong", "no_outputs"]
        [[workloads]]
        path = "sized.onnx"
        dims = { batch = [1, 8] }
        [[workloads]]
        path = "sized.onnx"
        dims = { batch = [1, 8] }
        symbolic = true
        [[workloads]]
        path = "given.onnx"
        inputs = "in.npz"
        expected = "out.npz"
        """,
    )
    command = tvmci.run()
    assert list_workloads_without_status(command, "pass") == {"given", "second_set_wrong"}
    assert "1 of 4 elements; worst at [3]: -4.0, expected 5.0" in command["given"]["message"]
    assert command["second_set_wrong"]["message"].startswith("in data set 1, output 'y'")
    assert command["given"]["reference"] == "stored"
    assert command["no_outputs"]["reference"] == "onnxruntime"
    assert command["bf16"]["reference"] == "evaluator"
    assert command["sized[batch=1]"]["artifact"] != command["sized[batch=8]"]["artifact"]
    assert command["sized[batch=1,symbolic]"]["artifact"] == command["sized[batch=8,symbolic]"]["artifact"]


def write_broken_models():
    model_bytes = save_model("truncated.onnx").read_bytes()
    Path("truncated.onnx").write_bytes(model_bytes[:30])
    Path("empty.onnx").touch()
    Path("dangling.onnx").symlink_to("nowhere")
    write_file("pointer.onnx", "version https://git-lfs.github.com/spec/v1")
    addition_graph = "(float[4] x) => (float[4] y) { y = Add(x, w) }"
    save_model("lost_data.onnx", addition_graph, external="gone.bin", w=np.ones(4, "float32"))
    Path("gone.bin").unlink()
    save_model(
        "unsuited.onnx", "(int32[9] a, int32[9] b) => (int32[9] y) { zero = Sub(b, b)  y = Div(a, zero) }"
    )


def write_broken_cases():
    save_case("wrong_dtype", NEGATION_OF_PAIR, ([np.float64([1, 2])], []))
    save_case("wrong_shape", NEGATION_OF_PAIR, ([np.float32([1])], []))
    save_case("no_inputs", NEGATION_OF_PAIR, ([], []))
    save_case("wrong_output", NEGATION_OF_PAIR, ([np.float32([1, 2])], [np.float64([-1, -2])]))
    Path("no_model/test_data_set_0").mkdir(parents=True)


def write_broken_scripts():
    write_script("syntax.py", "def (")
    write_script("raises.py", "1 / 0")
    write_script("float64.py", "inputs = [np.ones(4)]")
    write_script("no_entry.py", "entry = 'other'")
    write_script("no_return.py", "def expected(x): x * 2")
    write_script("expected_aborts.py", "def expected(x): os.abort()")
    write_script("bad_pass.py", "passes = [lambda module: undefined]")


def test_broken_files_are_invalid_and_affect_no_other_job(tvmci):
    save_model("good.onnx")
    write_broken_models()
    write_broken_cases()
    write_broken_scripts()
    command = tvmci.run(".")
    assert command.exit_code == 1
    assert len(command.results) == 19
    assert list_workloads_without_status(command, "invalid") == {"good"}
    assert "tvmci accept" not in command.stderr
    assert "git lfs pull" in command["pointer"]["message"]
    assert "division by zero" in command["unsuited"]["message"]
    assert "gone.bin" in command["lost_data"]["message"]
    assert "float64" in command["float64"]["message"]
    assert "line" in command["syntax"]["message"]
    assert "1 / 0" in command["raises"]["traceback"]
    assert "scratch" not in command["raises"]["traceback"]


def test_python_workloads_are_checked_against_their_expected_function(tvmci):
    write_script("plain.py")
    write_script("wrong.py", "def expected(x): return (x * 2,)")
    write_script("unchecked.py", "del expected")
    write_script(
        "in_place.py", "inputs = [np.ones(4, 'float32')]\ndef expected(x):\n    x *= 2\n    return x"
    )
    write_script("scaled.py", "def expected(x, factor): return x * factor")
    write_script(
        "rejected.py",
        "module = tvm.relax.BlockBuilder().normalize(R.add(R.const([1, 2]), R.const([1, 2, 3])))",
    )
    write_file("_weights.py", "import numpy as np\nW = np.random.default_rng().random(4, 'float32')")
    write_file(
        "unseeded.py",
        """
        from _weights import W
        @I.ir_module
        class Module:
            @R.function
            def main(x: R.Tensor((4,), "float32")):
                return R.add(x, R.const(W))
        def expected(x): return x + W
        """,
    )
    write_file(
        "tvmci.toml",
        """
        [[workloads]]
        path = "[!s]*.py"
        [[workloads]]
        path = "scaled.py"
        params.factor = [2, 3]
        """,
    )
    assert tvmci.run().statuses == {
        "plain": "pass",
        "unseeded": "pass",
        "in_place": "pass",
        "wrong": "mismatch",
        "unchecked": "unchecked",
        "rejected": "error",
        "scaled[factor=2]": "pass",
        "scaled[factor=3]": "mismatch",
    }


def test_with_known_failures_only_a_new_failure_is_a_finding(tvmci):
    write_script("a.py", "del expected")
    write_script("b.py", "def expected(x): return x")
    assert tvmci.run(".").exit_code == 1
    assert "2 added" in tvmci("accept").stdout
    assert tvmci.run(".").exit_code == 0

    write_script("a.py")
    command = tvmci.run(".")
    assert command.exit_code == 0
    assert command.json["unexpected_passes"] == ["3-1"]
    assert "unexpected pass" in command.stderr

    write_script("b.py", "os.abort()")
    assert tvmci.run(".").exit_code == 1
    assert "1 changed, 1 removed" in tvmci("accept").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no tvmci.toml"),
        (["builtin:smoek"], "'smoke'"),
        (["n.onnx"], "'m.onnx'"),
        (["m.onnx", "-k", "zzz"], "matches none"),
        (["m.onnx", "--pipeline", "fussed"], "'fused'"),
        (["m.onnx", "--target", "llvm -mcpu=haswel", "--target", "cuda"], "architecture"),
        (["m.onnx", "--memory", "4"], "4G"),
        (["m.onnx", "--timeout", "0"], "above 0"),
        (["m.onnx", "--dim", "batch"], "batch=1,8"),
        (["m.onnx", "--env", "NOT_SET_ANYWHERE"], "not set"),
        (["--json", "other.onnx", "m.onnx"], "would overwrite"),
        (["m.onnx", "--dim", "bach=1"], "no workload has"),
        (["m.onnx", "--toolchain", "0.26.0/none"], "no wheel or Python"),
        (["m.onnx", "--db", "postgresql://me:a@b@host/name"], "%40"),
        (["m.onnx", "--json", "."], "cannot write"),
        (["m.onnx", "--db", "mysql://host/name"], "postgresql://"),
    ],
)
def test_bad_usage_exits_2_before_any_job(tvmci, arguments, message):
    save_model("m.onnx")
    command = tvmci("run", *arguments)
    assert command.exit_code == 2
    assert message in command.stderr
    assert tvmci("runs", "--json", "-").json["runs"] == []


def test_an_unreachable_database_exits_3_without_showing_its_password(tvmci, tmp_path):
    command = tvmci.run(save_model("m.onnx"), "--db", f"postgresql://me:hunter22@/name?host={tmp_path}")
    assert command.exit_code == 3
    assert "database" in command.stderr
    assert "hunter22" not in command.stderr


def test_doctor_names_what_is_missing(tvmci, tmp_path):
    assert tvmci("doctor").exit_code == 0
    command = tvmci("doctor", PATH=str(tmp_path))
    assert command.exit_code == 3
    assert "apt install binutils" in command.stdout
    assert "binutils" in tvmci.run(save_model("m.onnx"), PATH=str(tmp_path))["m"]["message"]


def test_timing_does_not_push_a_slow_job_over_its_timeout(tvmci):
    # One call fits the timeout, with seconds to spare for a loaded machine, and two do not.
    workload = write_script("slow.py", when_run="time.sleep(5)")
    result = tvmci("run", workload, "--timeout", "9.5", "--json", "-")["slow"]
    assert result["status"] == "pass"
    assert result["latency"]["median_s"] >= 5


def test_a_closed_standard_output_does_not_change_the_exit_code(tvmci):
    process = tvmci.start_process("run", save_model("m.onnx"), "--no-measure")
    process.stdout.close()
    assert process.wait() == 0


def test_inputs_that_give_only_nan_check_nothing(tvmci):
    graph = "(float[4] x) => (float[4] y) { e = Exp(x)  n = Neg(e)  y = Sqrt(n) }"
    assert tvmci.run(save_model("m.onnx", graph)).statuses == {"m": "unchecked"}


def test_sigterm_stops_a_run_in_order_and_its_report_is_printed(tvmci, tmp_path):
    marker = tmp_path / "started"
    workload = write_script("blocked.py", when_run=f"open({str(marker)!r}, 'w').close()\ntime.sleep(600)")
    process = tvmci.start_process("run", workload, "-j1", "--json", "-")
    wait_until(marker.exists)
    process.send_signal(signal.SIGTERM)
    command = wait_for_command(process)
    assert command.exit_code == 130
    assert command.json["state"] == "interrupted"
    assert command.statuses == {"blocked": "cancelled"}
    assert "tvmci resume 1" in command.stderr
