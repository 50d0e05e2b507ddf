"""The process of one side of a pair. It is stopped with SIGSTOP except during that side's turns."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import select
import signal
import threading
import time
import traceback
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import decode, decode_line, encode_line, get_decoder
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner import processes
from tvmci_worker.runner.exit_reports import make_crash_failure, make_timeout_failure
from tvmci_worker.runner.failures import TaskFailedError, classify_exception, describe_exception
from tvmci_worker.runner.measurement.barrier import PairBarrier
from tvmci_worker.runner.measurement.rounds import SideValues

_TIME_SLICE_S = 0.01
_READ_BYTES = 1 << 16
_MAX_MESSAGE_CHARS = 600

_Service = TypeVar("_Service")
_Result = TypeVar("_Result")
_Parameters = ParamSpec("_Parameters")


@dataclass(frozen=True)
class _MethodCall:
    method_name: str
    arguments: list[Any]
    keyword_arguments: dict[str, Any]


@dataclass(frozen=True)
class _MethodReply:
    """A method's `result`; or an `error`, which is an infrastructure error unless it has a `status`."""

    result: Any = None
    error: str | None = None
    status: Status | None = None


class MeasuredProcess(Generic[_Service]):
    """A new fork that holds a service object, whose methods the two sides call in lockstep.

    Args:
        create_service: Runs in the fork. Its argument is a wall clock that pauses while the fork is stopped.
        timeout_s: The limit on the running time of each method call.
    """

    def __init__(
        self,
        create_service: Callable[[Callable[[], float]], _Service],
        barrier: PairBarrier,
        timeout_s: float,
    ) -> None:
        self._barrier = barrier
        self._timeout_s = timeout_s
        self._remaining_s = 0.0
        self._total_stopped_s = memoryview(mmap.mmap(-1, 8)).cast("d")  # one double, shared with the fork
        get_decoder(_MethodCall)  # built here, because the fork's CPU time and memory may be measured
        calls_read, self._calls_write = os.pipe()
        self._replies_read, replies_write = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            processes.set_parent_death_signal(signal.SIGKILL)
            # A new thread has a new heap arena and stack, whatever its sandbox has done before.
            threading.Thread(
                target=self._serve_calls, args=(create_service, calls_read, replies_write)
            ).start()
            threading.Event().wait()
        os.close(calls_read)
        os.close(replies_write)
        self._is_reaped = False
        self._stopped_at = time.monotonic()

    def close(self) -> None:
        """Kill the process."""
        if not self._is_reaped:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        os.close(self._calls_write)
        os.close(self._replies_read)

    def bind_method(
        self, method: Callable[Concatenate[_Service, _Parameters], _Result], *, is_sliced: bool = False
    ) -> Callable[_Parameters, SideValues[_Result]]:
        """Return a function that calls `method` of the service on both sides, and returns both results.

        The peer must make the same call. Arguments and results travel as JSON, and a result must not be None.
        The function raises TaskFailedError if this side fails, and PeerExitedError if the peer does.

        Args:
            is_sliced: Alternate between the sides every few milliseconds, until both calls have returned.
        """
        result_type = _get_result_type(method)

        def call_on_both_sides(
            *arguments: _Parameters.args, **keywords: _Parameters.kwargs
        ) -> SideValues[Any]:
            results = self._run_call(_MethodCall(method.__name__, list(arguments), keywords), is_sliced)
            return SideValues(base=decode(result_type, results.base), head=decode(result_type, results.head))

        return call_on_both_sides

    def _run_call(self, call: _MethodCall, is_sliced: bool) -> SideValues[Any]:
        unsent_call = encode_line(call)
        local_result = None
        self._remaining_s = self._timeout_s

        def take_turn() -> Any:
            nonlocal unsent_call, local_result
            processes.write_all(self._calls_write, unsent_call)
            unsent_call = b""
            if local_result is None:
                local_result = self._resume_for(_TIME_SLICE_S if is_sliced else self._remaining_s)
            return local_result

        while True:
            results = self._barrier.run_step(take_turn)
            if results.base is not None and results.head is not None:
                return results

    def _resume_for(self, max_duration_s: float) -> Any:
        """Let the process run until it replies or `max_duration_s` passes. Return its result, or None."""
        resumed_at = time.monotonic()
        self._total_stopped_s[0] += resumed_at - self._stopped_at
        os.kill(self._pid, signal.SIGCONT)
        line = self._read_reply(max_duration_s)
        self._stop_process()  # even after a reply, since TVM's worker threads keep spinning for a long time
        self._stopped_at = time.monotonic()
        self._remaining_s -= self._stopped_at - resumed_at
        if not line:
            if self._remaining_s <= 0:
                raise TaskFailedError(Status.TIMEOUT, make_timeout_failure(self._timeout_s).message)
            return None
        reply = decode_line(_MethodReply, line)
        if reply.error is None:
            return reply.result
        if reply.status is None:
            raise InfrastructureError(reply.error)
        raise TaskFailedError(reply.status, reply.error)

    def _read_reply(self, timeout_s: float) -> bytes:
        """Return a reply that starts within `timeout_s`. It is empty if none does, or the process dies."""
        ready, _, _ = select.select([self._replies_read], [], [], timeout_s)
        line = b""
        while ready and not line.endswith(b"\n"):
            chunk = os.read(self._replies_read, _READ_BYTES)
            if not chunk:
                return b""
            line += chunk
        return line

    def _stop_process(self) -> None:
        os.kill(self._pid, signal.SIGSTOP)
        _, wait_status = os.waitpid(self._pid, os.WUNTRACED)
        if not os.WIFSTOPPED(wait_status):
            self._is_reaped = True
            crash = make_crash_failure(os.waitstatus_to_exitcode(wait_status))
            raise TaskFailedError(Status.CRASH, crash.message)

    def _read_running_clock(self) -> float:
        """In the fork: return the wall-clock time minus the time that the process has been stopped."""
        while True:
            stopped_s = self._total_stopped_s[0]
            now = time.monotonic()
            if stopped_s == self._total_stopped_s[0]:  # otherwise it was stopped between the two reads
                return float(now - stopped_s)

    def _serve_calls(
        self, create_service: Callable[[Callable[[], float]], _Service], calls_read: int, replies_write: int
    ) -> NoReturn:
        """In the fork: reply to each call, until the parent kills the process."""
        with contextlib.suppress(BaseException):
            service = create_service(self._read_running_clock)
            for line in os.fdopen(calls_read, "rb"):
                reply = _call_method(service, decode_line(_MethodCall, line))
                processes.write_all(replies_write, encode_line(reply))
        os._exit(1)


@functools.cache
def _get_result_type(method: Callable[..., object]) -> Any:
    return typing.get_type_hints(method)["return"]


def _call_method(service: object, call: _MethodCall) -> _MethodReply:
    try:
        method = getattr(service, call.method_name)
        return _MethodReply(result=method(*call.arguments, **call.keyword_arguments))
    except (TaskFailedError, MemoryError) as error:
        failure = classify_exception(error, Status.OUT_OF_MEMORY)
        return _MethodReply(error=str(failure)[:_MAX_MESSAGE_CHARS], status=failure.status)
    except Exception as error:
        traceback.print_exc()
        return _MethodReply(error=describe_exception(error)[:_MAX_MESSAGE_CHARS])
