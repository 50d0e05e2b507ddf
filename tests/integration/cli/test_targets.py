"""Targets and pipelines, from the command line to machine code."""

import platform
import shutil
import tarfile

import pytest

from tests.support.dependencies import report_missing
from tests.support.samples import save_model, write_file

ELF_MACHINE_AARCH64 = 183
ELF_MACHINE_CUDA = 190


def read_elf_machines(home, result):
    """Return the `e_machine` field of each file in the tar artifact of `result`."""
    with tarfile.open(home / "cache/blobs" / result["artifact"]) as archive:
        headers = [archive.extractfile(member).read(20) for member in archive]
    return {int.from_bytes(header[18:], "little") for header in headers}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets name x86 CPUs")
def test_equal_targets_give_one_job_and_unschedulable_targets_give_a_reason(tvmci):
    equal_targets = [
        "llvm -mcpu=x86-64-v2",
        '{"kind": "llvm", "mcpu": "x86-64-v2"}',
        '{cpu = "llvm -mcpu x86-64-v2"}',
    ]
    reasons_by_target = {
        "raspberry-pi/4b-aarch64": "aarch64",
        "llvm -mattr=+xop,+avx512f": "lacks",
        "cuda -arch=sm_30": "sm_30",
    }
    target_flags = [f"--target={target}" for target in (*equal_targets, "c", *reasons_by_target)]
    completed = tvmci.run(save_model("m.onnx"), *target_flags)
    assert completed.exit_code == 3
    assert [result["status"] for result in completed.results] == ["pass"] * 2 + ["unschedulable"] * 3
    assert completed.results[0]["target"] == "llvm -mcpu=x86-64-v2"
    for result, reason in zip(completed.results[2:], reasons_by_target.values(), strict=True):
        assert reason in result["message"]


def test_build_only_generates_machine_code_for_another_cpu(tvmci, private_home):
    save_model("m.onnx")
    save_model("no_kernels.onnx", "(float[4] x) => (float[4] y) { y = Identity(x) }")
    write_file(
        "tvmci.toml", '[targets]\narm = { kind = "llvm", mtriple = "aarch64-linux-gnu", build_only = true }'
    )
    completed = tvmci.run()
    assert completed.exit_code == 0
    assert completed.statuses == {"m": "built", "no_kernels": "built"}
    for result in completed.results:
        assert read_elf_machines(private_home, result) == {ELF_MACHINE_AARCH64}


def test_build_only_generates_machine_code_for_cuda(tvmci, private_home):
    if not shutil.which("nvcc"):
        report_missing("nvcc")
    result = tvmci.run(save_model("m.onnx"), "--target", "cuda -arch=sm_90", "--build-only")["m"]
    assert result["status"] == "built"
    assert ELF_MACHINE_CUDA in read_elf_machines(private_home, result)


def test_a_missing_cuda_compiler_is_not_an_error_of_tvm(tvmci, tmp_path):
    model_path = save_model("m.onnx")
    result = tvmci.run(model_path, "--target", "nvidia/nvidia-h100", "--build-only", PATH=str(tmp_path))["m"]
    assert result["status"] == "unschedulable"
    assert "nvcc" in result["message"]


def test_the_pipelines_of_a_suite_run_and_report_their_passes(tvmci):
    save_model("m.onnx", "(float[4] x) => (float[4] y) { t = Neg(x)  y = Exp(t) }")
    write_file(
        "tvmci.toml",
        """
        [pipelines]
        custom = ["LegalizeOps", "AnnotateTIROpPattern", { name = "FuseOps", fuse_opt_level = 2 }, "FuseTIR"]
        unfinished = { passes = ["LegalizeOps"], then_default = false }
        """,
    )
    custom, unfinished = tvmci.run().results
    assert custom["status"] == "pass"
    assert "FuseTIR" in custom["passes"]
    assert unfinished["status"] == "error"
    assert unfinished["phase"] == "compile"
    assert unfinished["passes"][0] == "LegalizeOps"


def test_an_unknown_pass_is_a_usage_error_that_names_the_nearest(tvmci):
    save_model("m.onnx")
    write_file("tvmci.toml", '[pipelines]\ncustom = ["FuseOp"]')
    completed = tvmci.run()
    assert completed.exit_code == 2
    assert "'FuseOps'" in completed.stderr
