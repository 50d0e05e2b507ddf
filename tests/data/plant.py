"""Injects faults into TVM, as a backend that it loads. FAULTS, or the variable PLANT, lists them as KIND:NAME.

slow:KERNEL        repeats a tenth of the kernel's work
pass:KERNEL        adds a pass that makes the kernel subtract where it should add
import:OPERATOR    makes the ONNX importer scale the operator's result
legalize:OPERATOR  makes legalization scale the operator's result
crash:PASS         adds a pass of that name, which aborts on a matmul
hang:PASS          adds a pass of that name, which hangs on a matmul
mark:TEXT          changes the generated library without changing what it computes
"""

import math
import os
import re
import time

FAULTS = []


def apply():
    """The backend's entry point."""
    for fault in FAULTS + os.environ.get("PLANT", "").split():
        kind, name = fault.split(":")
        _INJECTORS[kind](name)


def _add_pass_after_legalization(name, transform):
    """`transform` takes a module, and returns the new module, or None to keep it."""
    import tvm
    from tvm import relax

    create_legalization = relax.transform.LegalizeOps
    added_pass = tvm.transform.module_pass(
        lambda module, _: transform(module) or module, opt_level=0, name=name
    )

    def create_both_passes(*args, **kwargs):
        return tvm.transform.Sequential([create_legalization(*args, **kwargs), added_pass])

    relax.transform.LegalizeOps = create_both_passes


def _add_kernel_edit(pass_name, kernel, edit_script):
    import tvm
    from tvm.script import tirx

    def transform(module):
        if kernel not in [variable.name_hint for variable in module.get_global_vars()]:
            return None
        module = module.clone()
        module[kernel] = tvm.script.from_source(edit_script(module[kernel].script()), {"T": tirx})
        return module

    _add_pass_after_legalization(pass_name, transform)


def _inject_slowdown(kernel):
    def list_extents(loop_nest):
        return [int(extent) for extent in re.findall(r"int64\((\d+)\)", loop_nest.splitlines()[0])]

    def repeat_part_of_largest_loop(script):
        loop_nests = re.findall(r"^    for .*\n(?:        .*\n?)+", script, re.M)
        largest_nest = max(loop_nests, key=lambda loop_nest: math.prod(list_extents(loop_nest)))
        extent = next(extent for extent in list_extents(largest_nest) if extent >= 8)
        partial_nest = largest_nest.replace(f"int64({extent})", f"int64({round(extent / 10)})", 1)
        return script.replace(largest_nest, partial_nest.rstrip() + "\n" + largest_nest)

    _add_kernel_edit("RepeatSome", kernel, repeat_part_of_largest_loop)


def _inject_wrong_pass(kernel):
    _add_kernel_edit("SwapSigns", kernel, lambda script: script.replace("] + ", "] - "))


def _inject_wrong_import(operator):
    from tvm import relax
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    convert_operator = ONNXGraphImporter._convert_operator

    def convert_and_scale(self, name, *args):
        result = convert_operator(self, name, *args)
        if name != operator:
            return result
        return self.bb.normalize(relax.op.multiply(result, relax.const(1.5)))

    ONNXGraphImporter._convert_operator = convert_and_scale


def _inject_wrong_legalization(operator):
    import tvm
    from tvm import topi
    from tvm.relax.transform.legalize_ops.common import register_legalize

    relax_operator = tvm.ir.Op.get(f"relax.{operator}")
    legalize = relax_operator.get_attr("FLegalize")
    relax_operator.reset_attr("FLegalize")

    def legalize_and_scale(builder, call):
        return builder.call_te(topi.multiply, builder.emit(legalize(builder, call)), 1.5)

    register_legalize(f"relax.{operator}", legalize_and_scale)


def _inject_crash(pass_name):
    def abort_on_matmul(module):
        if "matmul" in module.script():
            os.abort()

    _add_pass_after_legalization(pass_name, abort_on_matmul)


def _inject_hang(pass_name):
    def hang_on_matmul(module):
        if "matmul" in module.script():
            time.sleep(3_600)

    _add_pass_after_legalization(pass_name, hang_on_matmul)


def _inject_marker(text):
    """Put `text` in the first parameter's name, which ends up in the library's error messages."""

    def rename_parameter(module):
        from tvm import relax

        module = module.clone()
        main = module["main"]
        parameter, *other_parameters = main.params
        renamed_parameter = relax.Var(f"x_{text}", parameter.ty)
        body = main.bind_params({parameter: renamed_parameter}).body
        module["main"] = relax.Function([renamed_parameter, *other_parameters], body, attrs=main.attrs)
        return module

    _add_pass_after_legalization("Mark", rename_parameter)


_INJECTORS = {
    "slow": _inject_slowdown,
    "pass": _inject_wrong_pass,
    "import": _inject_wrong_import,
    "legalize": _inject_wrong_legalization,
    "crash": _inject_crash,
    "hang": _inject_hang,
    "mark": _inject_marker,
}
