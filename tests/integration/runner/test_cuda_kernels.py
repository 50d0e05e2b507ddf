"""Compiling CUDA kernels with nvcc."""

import shutil
from types import SimpleNamespace

import pytest
import tvm

from tests.support.dependencies import report_missing
from tvmci_worker.protocol.workload import ResolvedTargetMap
from tvmci_worker.runner.cuda_kernels import compile_kernels


def test_a_compile_error_is_reported_without_the_warnings(tmp_path, monkeypatch):
    if not shutil.which("nvcc"):
        report_missing("nvcc")
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    kernels_with_warnings = [f"__global__ void k{index}() {{ int unused = 1; }}\n" for index in range(50)]
    source = "".join(kernels_with_warnings) + "int x = y;"
    module = SimpleNamespace(inspect_source=lambda _: source)
    executable = SimpleNamespace(mod=SimpleNamespace(_collect_from_import_tree=lambda _: [module]))
    target_config = {"kind": "cuda", "arch": "sm_90"}
    target_map = ResolvedTargetMap(devices={"cuda": target_config}, host={"kind": "llvm"})
    with tvm.target.Target(target_config), pytest.raises(RuntimeError) as raised:
        compile_kernels(executable, target_map, tmp_path)
    assert str(raised.value) == 'tvm_kernels.cu(51): error: identifier "y" is undefined'
