"""The `Program` of a workload that defines `calls`: a generator of calls that share state, such as a cache.

A job stands for one of the calls. To recreate the state that it would find, the earlier calls run again.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import KernelSet
from tvmci_worker.runner.engines.vm_program import LoadedVm
from tvmci_worker.runner.failures import InvalidInputError, blame
from tvmci_worker.runner.tvm_values import from_tvm, to_tvm
from tvmci_worker.runner.values import Shape, Value
from tvmci_worker.runner.workloads.python_workload import CALL_NAMES_ADVICE, PythonWorkload
from tvmci_worker.runner.workloads.user_code import attribute_errors

_MIN_SAMPLE_S = 1e-7
_ANY_VALUE = object()  # in place of an expected value: the output is kept, whatever its structure


class WorkloadVm:
    """The `vm` argument of a workload's `calls`. `vm[name]` is a function of the module or of the runtime."""

    def __init__(self, vm: LoadedVm, module_functions: list[str]) -> None:
        self._vm = vm
        self._module_functions = module_functions

    def __getitem__(self, name: str) -> Callable[..., Any]:
        def call_function(*arguments: Any) -> Any:
            device_arguments = self.copy_arguments(arguments)
            if name in self._module_functions:
                self._vm.bind_call(name, device_arguments)
                return self._vm.call_for_result()
            with blame(Status.ERROR):
                return self._vm.session.call_runtime_function(name, device_arguments)

        return call_function

    def copy_arguments(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Return the workload's `arguments` on the first device."""
        device = self._vm.devices[0]
        with blame(Status.ERROR):
            return [
                self._vm.session.copy_to_device(_normalize_argument(value), device) for value in arguments
            ]


class CallSequenceProgram:
    """Runs the workload's generator up to the job's call. The only input is the workload's weights."""

    is_stateful = True

    def __init__(
        self,
        vm: LoadedVm,
        description: ProgramDescription,
        context: TaskContext,
        load_workload: Callable[[], PythonWorkload],
    ) -> None:
        self._vm = vm
        self._description = description
        self._context = context
        self._load_workload = load_workload
        self._workload_vm = WorkloadVm(vm, description.module_functions)
        self._weights: Any = None
        self._generator: Any = None
        self._call_counts: Counter[str] = Counter()

    def set_inputs(self, arguments: Value, before_allocation: Callable[[], None] | None = None) -> None:
        if before_allocation:
            before_allocation()
        with blame(Status.ERROR):
            weights = to_tvm(arguments[0], self._vm.devices[0])
        weight_names = self._description.weight_names
        self._weights = weights if weight_names is None else dict(zip(weight_names, weights, strict=True))

    def reset_state(self) -> None:
        self._generator = self._load_workload().create_call_generator(
            vm=self._workload_vm, weights=self._weights, device=self._vm.devices[0]
        )
        self._call_counts.clear()
        if not self._run_calls(previous_result=None, stop_at=self._description.function):
            raise InvalidInputError(f"`calls` never reaches its {self._description.function!r}")

    def call(self) -> Any:
        return self._vm.call()

    def compute_output(self, expected: Value = None) -> Any:
        """Return a tuple with the result of each occurrence of the job's call that `expected` covers."""
        function_name = self._description.function
        self.reset_state()
        outputs = []
        result = None
        for index, expected_result in enumerate(expected or [_ANY_VALUE]):
            if index > 0 and not self._run_calls(result, stop_at=function_name):
                raise InvalidInputError(f"`calls` yields {function_name!r} less often than `expected` does")
            result = self._vm.call_for_result()
            outputs.append(_copy_result(result, expected_result))  # now, since later calls may overwrite it
        # The job of the last call runs the generator to its end, so that no call goes unchecked.
        if function_name == self._description.workload.calls[-1]:
            self._run_calls(result, stop_at=None)
            self._check_call_counts()
        return tuple(outputs)

    def convert_output(self, output: Any) -> Value:
        return from_tvm(output)

    def time_calls(self, calls_per_sample: int, sample_count: int) -> list[float]:
        """Time single calls from Python: TVM's timer would make an extra call first, and change the state."""
        samples_s = []
        for _ in range(sample_count):
            self.reset_state()
            started_at = time.perf_counter()
            self._vm.call()
            elapsed_s = time.perf_counter() - started_at
            overhead_s = self._vm.session.measure_overhead_s(len(self._vm.devices))
            samples_s.append(max(elapsed_s - overhead_s, _MIN_SAMPLE_S))
        return samples_s

    def capture_kernels(self, on_call: Callable[[str], None] | None = None) -> KernelSet:
        self.reset_state()
        return self._vm.capture_kernels(on_call)

    def _run_calls(self, previous_result: Any, stop_at: str | None) -> bool:
        """Make the generator's calls until it yields `stop_at`, and bind that call without making it.

        Returns:
            False if the generator ended first.
        """
        result = previous_result
        while True:
            with attribute_errors(self._context):
                try:
                    step = self._generator.send(result)
                except StopIteration:
                    return False
            name, *arguments = step if isinstance(step, tuple) else (step,)
            if not isinstance(name, str) or name not in self._description.workload.calls:
                raise InvalidInputError(f"`calls` {CALL_NAMES_ADVICE}")
            self._call_counts[name] += 1
            if name == stop_at:
                self._vm.bind_call(name, self._workload_vm.copy_arguments(tuple(arguments)))
                return True
            result = self._workload_vm[name](*arguments)

    def _check_call_counts(self) -> None:
        for name, expected_count in self._description.expected_call_counts.items():
            if self._call_counts[name] > expected_count:
                raise InvalidInputError(f"`calls` yields {name!r} more often than `expected` does")


def _normalize_argument(value: Any) -> Any:
    """Convert lists to tuples, and NumPy scalars to tensors."""
    if isinstance(value, list) or type(value) is tuple:
        return tuple(_normalize_argument(item) for item in value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _copy_result(result: Any, expected: Any) -> Value:
    """Return `result` as a value tree, with None where `expected` has None and for opaque state."""
    if expected is None:
        return None
    if isinstance(result, tvm_ffi.Array) or type(result) is tuple:
        has_same_structure = type(expected) is tuple and len(expected) == len(result)
        expected_items = expected if has_same_structure else [_ANY_VALUE] * len(result)
        return tuple(map(_copy_result, result, expected_items))
    if isinstance(result, tvm.runtime.Tensor | tvm_ffi.Shape | Shape | bool | int | float | str):
        return from_tvm(result)
    return None
