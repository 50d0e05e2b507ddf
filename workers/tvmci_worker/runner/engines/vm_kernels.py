"""Records the kernels that TVM's VM calls, with their arguments, so that each can be timed by itself."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm

from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.engines.engine import KernelSummary
from tvmci_worker.runner.failures import blame

_MAX_KERNEL_COUNT = 500
_MAX_NAME_CHARS = 80
_KEY_CHARS = 8
_NAME_NUMBER_PATTERN = re.compile(r"\d+(?=_|$)")  # as in matmul3 and fused_add1_relu2


@dataclass
class _RecordedKernel:
    name: str
    function: Any
    arguments: list[Any]
    call_count: int = 0


class VmKernelSet:
    """The `KernelSet` of a VM whose instrument is `record_call`.

    A kernel's key covers its argument types, and its name without numbers: those change when a build adds or
    removes other kernels.
    """

    def __init__(self, devices: list[Any], on_call: Callable[[str], None] | None) -> None:
        self._devices = devices
        self._on_call = on_call
        self._by_key: dict[str, _RecordedKernel] = {}
        self._by_name_and_types: dict[tuple[str, str], _RecordedKernel] = {}

    def record_call(self, function: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> None:
        """Record a call. The VM calls this before and after each function."""
        if not is_before:
            return
        name = str(name)
        if self._on_call:
            self._on_call(name)
        tensors = [argument for argument in arguments if isinstance(argument, tvm.runtime.Tensor)]
        if name.startswith("vm.builtin.") or not tensors:
            return
        tensor_types = str([(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors])
        kernel = self._by_name_and_types.get((name, tensor_types))
        if kernel is None:
            if len(self._by_key) >= _MAX_KERNEL_COUNT:
                return
            kernel = _RecordedKernel(name, function, [_copy_argument(argument) for argument in arguments])
            self._by_name_and_types[name, tensor_types] = kernel
            self._by_key[self._create_key(name, tensor_types)] = kernel
        kernel.call_count += 1

    def _create_key(self, name: str, tensor_types: str) -> str:
        key = compute_fingerprint(_NAME_NUMBER_PATTERN.sub("", name), tensor_types)[:_KEY_CHARS]
        while key in self._by_key:
            key += "+"
        return key

    def list_kernels(self) -> dict[str, KernelSummary]:
        return {
            key: KernelSummary(kernel.name[:_MAX_NAME_CHARS], kernel.call_count)
            for key, kernel in self._by_key.items()
        }

    def time_kernel(self, key: str, call_count: int, read_clock: Callable[[], float]) -> float:
        kernel = self._by_key.get(key)
        if kernel is None:
            return 0
        function = kernel.function
        arguments = kernel.arguments
        with blame(Status.ERROR):
            started_at = read_clock()
            for _ in range(call_count):
                function(*arguments)
            for device in self._devices:
                device.sync()
            return (read_clock() - started_at) / call_count


def _copy_argument(argument: Any) -> Any:
    """Copy a tensor: the VM will reuse its memory, and a tensor of indices must stay in range."""
    return argument.copyto(argument.device) if isinstance(argument, tvm.runtime.Tensor) else argument
