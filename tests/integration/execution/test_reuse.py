"""Which builds come from the cache, and which are repeated."""

import shutil
from pathlib import Path

import numpy as np
import tvm

from tests.support.samples import save_model, write_file, write_script

ADDITION_GRAPH = "(float[4] x) => (float[4] y) { y = Add(x, w) }"
FLAGS_THAT_CHANGE_A_BUILD = [
    ["--no-cache"],
    ["--env", "A=1"],
    ["--pipeline", "fused"],
    ["--target", "llvm -opt-level=1"],
]


def get_cached_workloads(run):
    return {result["workload"] for result in run.results if result["build_cached"]}


def test_builds_are_reused_until_anything_in_them_changes(tvmci, tmp_path):
    outside_path = tmp_path / "outside"  # of the suite's directory, so no cache key covers it
    counter_path = tmp_path / "counter"
    save_model("external.onnx", ADDITION_GRAPH, external="w.bin", w=np.ones(4, "float32"))
    save_model("unsupported.onnx", "(float[2, 2] x) => (float y) { y = Det(x) }")
    write_file("_helper.py", "FACTOR = 2")
    write_script("imports.py", "import _helper\ndef expected(x): return x * _helper.FACTOR")
    np.save("factor.npy", np.float32(2))
    write_script("reads.py", "def expected(x): return x * np.load('factor.npy')")
    write_file(outside_path, "2")
    write_script(
        "reads_outside.py",
        f"factor = int(open({str(outside_path)!r}).read())\ndef expected(x): return x * factor",
    )
    write_script("counts.py", when_run=f"open({str(counter_path)!r}, 'a').write('x')")
    write_script("crashes.py", "passes = [lambda module: os.abort()]")

    first_run = tvmci.run(".")
    second_run = tvmci.run(".")
    assert first_run.statuses == second_run.statuses
    assert get_cached_workloads(first_run) == set()
    assert get_cached_workloads(second_run) == {"external", "unsupported", "imports", "reads", "counts"}
    assert second_run["unsupported"]["traceback"] == first_run["unsupported"]["traceback"] != ""
    assert counter_path.read_text() == "xx"  # an execution is never cached

    Path("w.bin").write_bytes(np.full(4, 2, "float32").tobytes())
    write_file("_helper.py", "FACTOR = 3")
    np.save("factor.npy", np.float32(3))
    write_file(outside_path, "3")
    third_run = tvmci.run(".")
    assert get_cached_workloads(third_run) == {"unsupported", "counts"}
    assert third_run.statuses["external"] == "pass"
    assert {third_run.statuses[name] for name in ("imports", "reads", "reads_outside")} == {"mismatch"}
    for flags in FLAGS_THAT_CHANGE_A_BUILD:
        assert get_cached_workloads(tvmci.run("external.onnx", *flags)) == set(), flags


def test_an_edit_to_the_loaded_tvm_invalidates_its_builds_and_runs(tvmci, tmp_path):
    checkout = tmp_path / "checkout"
    installed_package = Path(tvm.__file__).parent
    ignored = shutil.ignore_patterns("lib", "3rdparty", "include", "web", "src")
    shutil.copytree(installed_package, checkout / "tvm", ignore=ignored)
    (checkout / "tvm/lib").symlink_to(installed_package / "lib")
    save_model("m.onnx")
    assert tvmci.run("m.onnx", PYTHONPATH=str(checkout)).statuses == {"m": "pass"}

    with open(checkout / "tvm/relax/frontend/onnx/onnx_frontend.py", "a") as file:
        file.write("\nNeg._impl_v13 = Abs._impl_v13\n")
    assert tvmci.run("m.onnx", PYTHONPATH=str(checkout)).statuses == {"m": "mismatch"}
    resumed = tvmci("resume", "1", PYTHONPATH=str(checkout))
    assert resumed.exit_code == 2
    assert "has changed" in resumed.stderr


def test_a_damaged_or_tiny_cache_changes_no_result(tvmci, private_home):
    cache_directory = private_home / "cache"
    save_model("m.onnx")
    artifact_digest = tvmci.run("m.onnx")["m"]["artifact"]
    blob_paths = list((cache_directory / "blobs").iterdir())
    assert artifact_digest in {path.name for path in blob_paths}
    for path in blob_paths:
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:20])
    assert tvmci.run("m.onnx").statuses == {"m": "pass"}

    assert tvmci.run("m.onnx", "--no-cache", TVMCI_CACHE_SIZE="1K").statuses == {"m": "pass"}
    assert sum(path.stat().st_size for path in cache_directory.rglob("*") if path.is_file()) <= 1024


def test_a_killed_linker_is_not_tvms_error(tvmci, tmp_path):
    marker_path = tmp_path / "killed"
    linker_killed_once = f"""\
        #!/bin/sh
        if mkdir {marker_path} 2>/dev/null; then kill -9 $$; fi
        exec {shutil.which("ld")} "$@"
    """
    write_file(tmp_path / "bin/ld", linker_killed_once).chmod(0o755)
    assert tvmci.run(save_model("m.onnx"), PATH=f"{tmp_path}/bin:/bin").statuses == {"m": "pass"}
    assert marker_path.exists()
