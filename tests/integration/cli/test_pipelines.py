"""Running pipelines that apply a tuning database or the user's own Python."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.samples import save_model, write_file

TWO_KERNEL_GRAPH = "(float[8,16] x) => (float[8,16] y) { a = MatMul(x, w)\n y = Softmax(a) }"
# Writes a database as MetaSchedule does, without the minutes of measuring.
TUNING_SCRIPT = """
import onnx, tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import Schedule, meta_schedule as ms

module = relax.get_pipeline("zero")(from_onnx(onnx.load("m.onnx")))
database = ms.database.JSONDatabase(work_dir="logs")
target = tvm.target.Target("llvm")
for task in sorted(ms.relax_integration.extract_tasks(module, target), key=lambda task: task.task_name):
    schedule = Schedule(task.dispatched[0])
    block = schedule.get_child_blocks(schedule.get_sblock("root"))[0]
    schedule.split(schedule.get_loops(block)[0], [None, 2])
    workload = database.commit_workload(task.dispatched[0])
    database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [1.0], target))
"""
VENDOR_BACKEND = """
import tvm, tvm_ffi
from tvm import relax, te

@tvm.register_global_func("relax.ext.vendor")
def compile_for_vendor(functions, options, constants):
    x = te.placeholder((4,), "float32")
    kernel = te.create_prim_func([x, te.compute((4,), lambda index: -x[index])])
    symbols = [function.attrs["global_symbol"] for function in functions]
    return [tvm.tirx.build(kernel.with_attr("global_symbol", symbol), "llvm") for symbol in symbols]

def offload(target, enabled):
    assert target.kind.name == "llvm"
    assert tvm.transform.PassContext.current().config["relax.FuseOps.max_depth"] == 3
    pattern = relax.dpl.is_op("relax.negative")(relax.dpl.wildcard())
    patterns = [("vendor.neg", pattern)] if enabled else []
    return [relax.transform.FuseOpsByPattern(patterns, annotate_codegen=True), relax.transform.RunCodegen()]
"""
VENDOR_PIPELINE = """
[pipelines.{name}]
imports = "backends/vendor.py"
function = "vendor:offload"
args.enabled = {enabled}
config.relax.FuseOps.max_depth = 3
dlight = "cpu.GEMV"
"""


def compare_pipelines(tvmci, base, head, *flags):
    return tvmci("compare", f"pipeline:{base}", f"pipeline:{head}", "--no-measure", "--json", "-", *flags)


def test_a_lost_tuning_record_is_a_finding_that_names_its_kernel(tvmci):
    save_model("m.onnx", TWO_KERNEL_GRAPH, w=np.eye(16, dtype="float32"))
    Path("logs").mkdir()
    subprocess.run([sys.executable, "-c", TUNING_SCRIPT], check=True, capture_output=True)
    matmul_record, softmax_record = Path("logs/database_tuning_record.json").read_text().splitlines()
    write_file("edited/database_workload.json", Path("logs/database_workload.json").read_text())
    Path("edited/database_tuning_record.json").write_bytes(f"\ufeff{softmax_record}\r\n\r\n".encode())
    write_file("tvmci.toml", 'pipelines = { tuned.database = "logs", edited.database = "edited" }')

    compared = compare_pipelines(tvmci, "tuned", "edited", "--junit", "junit.xml")

    [comparison] = compared.json["comparisons"]
    assert compared.exit_code == 1
    assert comparison["dropped"] == ["matmul"]
    assert comparison["builds"]["tuning"]["verdict"] == "detuned"
    assert comparison["head"]["kernels"] == {"tuned": ["softmax"], "untuned": ["matmul"]}
    assert 'failure type="detuned"' in Path("junit.xml").read_text()
    assert "lost matmul: from 2 of 2 tuned to 1 of 2 tuned" in tvmci("show", "1").stdout

    write_file("edited/database_tuning_record.json", f"{matmul_record}\n{softmax_record}")
    [restored] = tvmci.run("--pipeline", "edited").results
    assert not restored["build_cached"]
    assert restored["kernels"]["untuned"] == []


def test_a_function_gets_its_arguments_and_options_and_its_files_are_in_the_cache_key(tvmci):
    save_model("m.onnx")
    write_file("backends/vendor.py", VENDOR_BACKEND)
    enabled_pipeline = VENDOR_PIPELINE.format(name="on", enabled="true")
    disabled_pipeline = VENDOR_PIPELINE.format(name="off", enabled="false")
    write_file("tvmci.toml", enabled_pipeline + disabled_pipeline)

    [comparison] = compare_pipelines(tvmci, "on", "off").json["comparisons"]

    base = comparison["base"]
    assert base["status"] == comparison["head"]["status"] == "pass", comparison
    assert comparison["dropped"] == base["kernels"]["offloaded"] == ["fused_relax_negative_vendor"]
    assert "ApplyDefaultSchedule" in base["passes"]

    write_file("backends/vendor.py", VENDOR_BACKEND.replace("-x[index]", "x[index]"))
    reproducer = tvmci("repro", "m.onnx", "--pipeline", "on", "--json", "-").json
    assert reproducer["is_faithful"], reproducer
    assert "AssertionError" in reproducer["outcomes"]["current"]


def test_mistakes_in_pipelines_are_reported_before_any_job_runs(tvmci):
    save_model("m.onnx")
    write_file("lower.py", "def make(): pass")
    write_file(
        "tvmci.toml",
        """
        [pipelines]
        a.function = "lower.py:mak"
        b.dlight = "gpu.Matmull"
        c.config."tirx.disable_vectorise" = true
        d.imports = "no_such_backend"
        """,
    )

    run = tvmci.run()

    assert run.exit_code == 2
    for hint in "'make'", "'gpu.Matmul'", "'tirx.disable_vectorize'", "No module named 'no_such_backend'":
        assert hint in run.stderr

    write_file("tvmci.toml", 'pipelines.a.database = "logs"')
    assert "logs/database_tuning_record.json: No such file" in tvmci.run().stderr
