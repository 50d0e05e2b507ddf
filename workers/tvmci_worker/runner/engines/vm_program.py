"""A virtual machine with an artifact loaded, and the `Program` that calls one of its functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.engines.engine import KernelSet
from tvmci_worker.runner.engines.sessions import VmSession
from tvmci_worker.runner.engines.vm_kernels import VmKernelSet
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.tvm_values import from_tvm
from tvmci_worker.runner.values import Value


class LoadedVm:
    """TVM's `VirtualMachine` on its devices. `bind_call` selects the call that the other methods make."""

    def __init__(self, vm: Any, devices: list[Any], session: VmSession) -> None:
        self.devices = devices
        self.session = session
        self._vm = vm
        # On a board, each lookup is a round trip.
        self._get_function = functools.cache(vm.__getitem__)
        self._get_timer = functools.cache(vm.time_evaluator)

    def bind_call(self, function_name: str, arguments: list[Any]) -> None:
        """Select a function of the module. `arguments` come from the session's `copy_to_device`."""
        with blame(Status.ERROR):
            self._bound_call = self.session.bind_call(self._vm, function_name, arguments)
        self._bound_function_name = function_name

    def call(self) -> Any:
        """Make the bound call and wait for the devices. On a board, this does not fetch the result."""
        with blame(Status.ERROR):
            returned = self._get_function(self._bound_call.function_name)(*self._bound_call.arguments)
            for device in self.devices:
                device.sync()
        return returned

    def call_for_result(self) -> Any:
        """Make the bound call, and return its result."""
        returned = self.call()
        with blame(Status.ERROR):
            return self.session.get_result(self._vm, self._bound_function_name, returned)

    def time_calls(self, calls_per_sample: int, sample_count: int) -> list[float]:
        """Run TVM's timer, which makes one untimed call first, loops in C++, and waits for the device."""
        call = self._bound_call
        with blame(Status.ERROR):
            timer = self._get_timer(call.function_name, self.devices[0], calls_per_sample, sample_count)
            return list(timer(*call.arguments).results)

    def capture_kernels(self, on_call: Callable[[str], None] | None) -> KernelSet:
        """Make the bound call, and record the kernels that it runs."""
        kernels = VmKernelSet(self.devices, on_call)
        self._vm.set_instrument(kernels.record_call)
        self.call()
        return kernels


class VmProgram:
    """The `Program` of a workload that has one entry function."""

    is_stateful = False

    def __init__(self, vm: LoadedVm, description: ProgramDescription) -> None:
        self._vm = vm
        self._function_name = description.function
        self._argument_device_indexes = description.placement.argument_device_indexes

    def set_inputs(self, arguments: Value, before_allocation: Callable[[], None] | None = None) -> None:
        device_arguments = []
        with blame(Status.ERROR):
            for index, value in enumerate(arguments):
                if before_allocation:
                    before_allocation()
                device_index = self._argument_device_indexes[index] if self._argument_device_indexes else 0
                device_arguments.append(
                    self._vm.session.copy_to_device(value, self._vm.devices[device_index])
                )
        self._vm.bind_call(self._function_name, device_arguments)

    def reset_state(self) -> None:
        pass

    def call(self) -> Any:
        return self._vm.call()

    def compute_output(self, expected: Value = None) -> Any:
        return self._vm.call_for_result()

    def convert_output(self, output: Any) -> Value:
        return from_tvm(output)

    def time_calls(self, calls_per_sample: int, sample_count: int) -> list[float]:
        return self._vm.time_calls(calls_per_sample, sample_count)

    def capture_kernels(self, on_call: Callable[[str], None] | None = None) -> KernelSet:
        return self._vm.capture_kernels(on_call)
