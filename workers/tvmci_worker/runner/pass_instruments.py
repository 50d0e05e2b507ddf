"""The pass instruments through which a pipeline skips passes and records what they did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from tvmci_worker.runner.compat import ir

APPLY_DATABASE_PASS = "MetaScheduleApplyDatabase"
_CODEGEN_PASS = "RunCodegen"


@tvm.instrument.pass_instrument
class PassSkipper:
    """Skips the passes in `names`. Unlike `disabled_pass`, it also stops one called outside a Sequential."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def should_run(self, module: Any, info: Any) -> bool:
        return str(info.name) not in self._names


@tvm.instrument.pass_instrument
class PassRecorder:
    """Appends each Relax pass to `pass_names` as it starts, and sorts kernels into the lists of `kernels`.

    `PassReport` describes both containers.
    """

    def __init__(self, pass_names: list[str], kernels: dict[str, list[str]]) -> None:
        self._pass_names = pass_names
        self._kernels = kernels
        self._unscheduled_before: set[str] = set()
        self._marked_for_offload: set[str] = set()

    def run_before_pass(self, module: Any, info: Any) -> None:
        name = str(info.name)
        if name[0].isupper() and "." not in name:  # TIR passes have dotted names, and containers lower case
            self._pass_names.append(name)
        if name == APPLY_DATABASE_PASS:
            self._unscheduled_before = _find_function_names(module, _is_unscheduled_kernel)
        elif name == _CODEGEN_PASS:
            self._marked_for_offload = _find_function_names(module, _is_marked_for_offload)

    def run_after_pass(self, module: Any, info: Any) -> None:
        name = str(info.name)
        if name == APPLY_DATABASE_PASS:
            unscheduled_after = _find_function_names(module, _is_unscheduled_kernel)
            self._kernels["untuned"] = sorted(unscheduled_after)
            self._add_kernels("tuned", self._unscheduled_before - unscheduled_after)
        elif name == _CODEGEN_PASS:
            relax_names = _find_function_names(module, lambda function: isinstance(function, relax.Function))
            self._add_kernels("offloaded", self._marked_for_offload - relax_names)

    def _add_kernels(self, category: str, names: set[str]) -> None:
        self._kernels[category] = sorted(names.union(self._kernels.get(category, ())))


def _find_function_names(module: Any, predicate: Callable[[Any], bool]) -> set[str]:
    return {
        str(ir.get_variable_name(variable))
        for variable, function in module.functions_items()
        if predicate(function)
    }


def _is_unscheduled_kernel(function: Any) -> bool:
    return ir.is_prim_func(function) and not ir.is_scheduled(function)


def _is_marked_for_offload(function: Any) -> bool:
    return bool(function.attrs and "Codegen" in function.attrs)
