"""Where TVM's VM runs: in this process (`LocalSession`), or on a board (`RpcSession`)."""

from __future__ import annotations

import functools
import os
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any, Protocol

import tvm
import tvm_ffi
from tvm import rpc

from tvmci_worker.protocol.build_tasks import DeviceId
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.failures import TaskFailedError, blame
from tvmci_worker.runner.tvm_values import to_tvm
from tvmci_worker.runner.values import Shape, Value

# Connects TVM's pipe client to the host's named pipes, which are $0 (incoming) and $1 (outgoing). TVM appends
# the descriptors that the script reads from ($2) and writes to ($3).
_RELAY_SCRIPT = 'cat "$0" >/dev/fd/$3 & exec cat /dev/fd/$2 >"$1"'
_ROUND_TRIP_SAMPLE_COUNT = 5
_USE_BIG_CORES = 1  # the affinity mode of `runtime.config_threadpool`


@dataclass(frozen=True)
class VmCall:
    """A function of the VM, and the arguments to call it with."""

    function_name: str
    arguments: list[Any]


class VmSession(Protocol):
    """The operations on a VM and its devices that depend on where they are."""

    @property
    def is_local(self) -> bool:
        """Whether the VM runs in this process, where it can call functions that Python registered."""

    def get_device(self, device_id: DeviceId) -> Any:
        """Return the device. Raises TaskFailedError if the runtime cannot open it."""

    def load_module(self, path: str) -> Any:
        """Load the local shared library `path`."""

    def call_runtime_function(self, name: str, arguments: list[Any]) -> Any:
        """Call one of the runtime's global functions."""

    def copy_to_device(self, value: Value, device: Any) -> Any:
        """Return `value` as an argument for the VM. What is already on a device stays there."""

    def bind_call(self, vm: Any, function_name: str, arguments: list[Any]) -> VmCall:
        """Return the VM call that calls the module's function with `arguments`."""

    def get_result(self, vm: Any, function_name: str, returned: Any) -> Any:
        """Return the result of the module's function, given what the bound call `returned`."""

    def measure_overhead_s(self, device_count: int) -> float:
        """Return the time that the network adds to one call and to waiting for its devices."""


def _is_usable(device_id: DeviceId, device: Any) -> bool:
    return device_id.device_type == "cpu" or bool(device.exist)


class LocalSession:
    """The `VmSession` of this process."""

    is_local = True

    def get_device(self, device_id: DeviceId) -> Any:
        device = tvm.device(device_id.device_type, device_id.index)
        if not _is_usable(device_id, device):
            message = f"this toolchain cannot open {device_id}; see `tvmci doctor`"
            raise TaskFailedError(Status.UNSCHEDULABLE, message)
        return device

    def load_module(self, path: str) -> Any:
        return tvm_ffi.load_module(path)

    def call_runtime_function(self, name: str, arguments: list[Any]) -> Any:
        return tvm_ffi.get_global_func(name)(*arguments)

    def copy_to_device(self, value: Value, device: Any) -> Any:
        return to_tvm(value, device)

    def bind_call(self, vm: Any, function_name: str, arguments: list[Any]) -> VmCall:
        return VmCall(function_name, arguments)

    def get_result(self, vm: Any, function_name: str, returned: Any) -> Any:
        return returned

    def measure_overhead_s(self, device_count: int) -> float:
        return 0


class RpcSession:
    """The `VmSession` of a board, whose connection the host relays through two named pipes.

    TVM's RPC keeps a tensor argument alive only during one call, and cannot transfer a tuple or a shape. So
    those are built on the board, and calls go through the VM's stateful interface.
    """

    is_local = False

    def __init__(self, incoming_path: str, outgoing_path: str, thread_count: int) -> None:
        create_client = tvm_ffi.get_global_func("rpc.CreatePipeClient")
        client = create_client("/bin/sh", "-c", _RELAY_SCRIPT, incoming_path, outgoing_path)
        self._session = rpc.RPCSession(client)
        self._get_function = functools.cache(self._session.get_function)
        self._upload_count = 0
        with blame(Status.ERROR):
            self._get_function("runtime.config_threadpool")(_USE_BIG_CORES, thread_count)

    def get_device(self, device_id: DeviceId) -> Any:
        device = self._session.device(device_id.device_type, device_id.index)
        if not _is_usable(device_id, device):
            raise TaskFailedError(Status.UNSCHEDULABLE, f"the board's runtime cannot open {device_id}")
        return device

    def load_module(self, path: str) -> Any:
        self._upload_count += 1
        remote_name = f"{os.getpid()}-{self._upload_count}.so"  # dlopen reuses a library of the same name
        self._session.upload(path, remote_name)
        return self._session.load_module(remote_name)

    def call_runtime_function(self, name: str, arguments: list[Any]) -> Any:
        if any(isinstance(argument, tvm.runtime.Tensor) for argument in arguments):
            message = f"TVM's RPC cannot give {name} a tensor; call it from the module"
            raise TaskFailedError(Status.UNSUPPORTED, message)
        return self._unpack_remote_value(self._get_function(name)(*arguments))

    def copy_to_device(self, value: Value, device: Any) -> Any:
        if isinstance(value, Shape | tvm_ffi.Shape):
            return self._get_function("ffi.Shape")(*value)
        if isinstance(value, tuple):
            return self._create_remote_tuple([self.copy_to_device(item, device) for item in value])
        return to_tvm(value, device)

    def bind_call(self, vm: Any, function_name: str, arguments: list[Any]) -> VmCall:
        vm["set_input"](function_name, *arguments)
        return VmCall("invoke_stateful", [function_name])

    def get_result(self, vm: Any, function_name: str, returned: Any) -> Any:
        return self._unpack_remote_value(vm.get_outputs(function_name))

    def measure_overhead_s(self, device_count: int) -> float:
        round_trips_s = [self._time_round_trip() for _ in range(_ROUND_TRIP_SAMPLE_COUNT)]
        return statistics.median(round_trips_s) * (1 + device_count)

    def _time_round_trip(self) -> float:
        started_at = time.perf_counter()
        self._get_function("runtime.NumThreads")()
        return time.perf_counter() - started_at

    def _create_remote_tuple(self, items: list[Any]) -> Any:
        tensor_count = sum(isinstance(item, tvm.runtime.Tensor) for item in items)
        if tensor_count == 0:
            return self._get_function("ffi.Array")(*items)
        if tensor_count < len(items):
            message = "TVM's RPC cannot carry a tuple of tensors and other values"
            raise TaskFailedError(Status.UNSUPPORTED, message)
        # The VM's tensor cache is the only way to build a remote tuple that owns its tensors.
        for index, tensor in enumerate(items):
            self._get_function("vm.builtin.tensor_cache.update")(f"item_{index}", tensor, True)
        return self._get_function("vm.builtin.param_array_from_cache")("item", len(items))

    def _unpack_remote_value(self, value: Any) -> Any:
        """Replace each handle of a remote array or shape in `value` by a tuple or a `Shape`."""
        if isinstance(value, tuple):
            return tuple(self._unpack_remote_value(item) for item in value)
        if type(value).__name__ != "RPCObjectRef":
            return value
        try:
            size = self._get_function("ffi.ArraySize")(value)
        except tvm.error.RPCError as error:
            # A handle does not reveal its type, but this error names it.
            if "`ffi.Shape`" not in str(error):
                return value
            shape_text = self._get_function("ffi.ReprPrint")(value)
            return Shape(int(size_text) for size_text in re.findall(r"-?\d+", shape_text))
        return tuple(
            self._unpack_remote_value(self._get_function("ffi.ArrayGetItem")(value, index))
            for index in range(size)
        )
