"""Finding where two builds' IR differs, and which kernels are slower."""

import pytest

from tvmci.analysis.ir_diff import FunctionNames, create_diffs, find_first_difference
from tvmci.analysis.kernel_timings import compare_kernel_timings
from tvmci_worker.protocol.build_tasks import TraceStep
from tvmci_worker.protocol.pair_tasks import KernelSamples

OLD_PRINTING = """
@R.function
def main(x: R.Tensor((6,), dtype="float32")):
    lv: R.Tensor((6,)) = R.conv(x, metadata["relax.expr.Constant"][0], out_dtype="void")
    lv1 = R.call_tir(minus, (lv, x), out_sinfo=R.Tensor((6,)))
    return lv1
"""
NEW_PRINTING = """
@R.function(private=True)
def other(y: R.Tensor((6,), dtype="float32")):
    a = R.conv(y, metadata["ir.GenericConst"][3], out_dtype=None)
    b = R.call_tir(minus7, (a, y), out_ty=R.Tensor((6,)))
    return b
"""
SWAPPED_OPERANDS = NEW_PRINTING.replace("(a, y)", "(y, a)")


def create_step(name, functions):
    return TraceStep(name=name, duration_s=0, functions=functions)


def create_steps(**script_by_pass):
    return [create_step(name, {"main": script} if script else {}) for name, script in script_by_pass.items()]


BASE_STEPS = create_steps(importer=OLD_PRINTING, Fold=None, Lower=None)


def test_names_and_printing_are_no_difference():
    head_steps = create_steps(importer=NEW_PRINTING, Renamed=None, Lower=None)
    assert find_first_difference(BASE_STEPS, head_steps) is None


def test_an_added_pass_that_changes_the_ir_is_named():
    head_steps = create_steps(
        importer=NEW_PRINTING, Fold=None, Tidy=NEW_PRINTING + " ", Swap=SWAPPED_OPERANDS, Lower=None
    )
    [diff] = create_diffs(find_first_difference(BASE_STEPS, head_steps))
    assert diff.after_pass == "Swap"
    assert "+    b = R.call_tir(minus7, (y, a)" in diff.text
    assert "+    a = R.conv" not in diff.text


def test_a_named_function_is_compared_alone():
    base_steps = [create_step("importer", {"main": OLD_PRINTING, "kernel": OLD_PRINTING})]
    head_steps = [create_step("importer", {"main": SWAPPED_OPERANDS, "kernel1": NEW_PRINTING})]
    assert find_first_difference(base_steps, head_steps, FunctionNames("kernel", "kernel1")) is None
    assert (
        find_first_difference(base_steps, head_steps, FunctionNames("main", "main")).pass_name == "importer"
    )


def test_a_long_diff_is_truncated():
    body = "".join(f"    x = R.add(x, {index})\n" for index in range(300))
    head_steps = create_steps(importer=f"def main(x):\n{body}")
    [diff] = create_diffs(find_first_difference(create_steps(importer="def main(x):\n    pass"), head_steps))
    assert diff.text.splitlines()[200:] == ["@@ 102 more lines"]


def test_slower_and_new_kernels_are_suspects_and_come_first():
    def create_process(**call_s_by_name):
        return {
            name: KernelSamples(name=name, call_count=2, samples_s=[call_s] * 4)
            for name, call_s in call_s_by_name.items()
        }

    base = create_process(same=1.0, slower=0.1, faster=9.0, gone=0.5)
    head = create_process(same=1.0, slower=0.2, faster=1.0, new=0.01)
    timings = [item.timing for item in compare_kernel_timings([(base, head)] * 20, lambda names: False)]
    assert [timing.name for timing in timings] == ["slower", "new", "faster", "gone", "same"]
    assert [timing.is_suspect for timing in timings] == [True, True, False, False, False]
    assert timings[0].added_s == pytest.approx(0.2)
