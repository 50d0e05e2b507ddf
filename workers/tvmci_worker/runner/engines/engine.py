"""The interface between the tasks that run and time a program and the runtime that executes it.

To add an engine, implement these protocols, add an `EngineKind`, and handle it in `loading.open_engine`.
Every method reports an error of the runtime as `TaskFailedError`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tvmci_worker.protocol.program_tasks import ProgramDescription
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.values import Value


@dataclass(frozen=True)
class KernelSummary:
    """A kernel's name, and how often one call of its program calls it."""

    name: str
    call_count: int


class KernelSet(Protocol):
    """The kernels that one call of a program ran, each of which can be run again by itself."""

    def list_kernels(self) -> dict[str, KernelSummary]:
        """Return the kernels by a key that equal kernels of different builds share."""

    def time_kernel(self, key: str, call_count: int, read_clock: Callable[[], float]) -> float:
        """Return the mean seconds of `call_count` calls, or 0 if this program has no kernel with `key`."""


class Program(Protocol):
    """A loaded program. Call `set_inputs`, and then any other method any number of times."""

    @property
    def is_stateful(self) -> bool:
        """Whether a call changes state, so that `reset_state` must precede each `call`."""

    def set_inputs(self, arguments: Value, before_allocation: Callable[[], None] | None = None) -> None:
        """Copy one data set's `arguments` to the devices, calling `before_allocation` before each."""

    def reset_state(self) -> None:
        """Recreate the state that the first call finds. It does nothing for a stateless program."""

    def call(self) -> Any:
        """Call the program once, and wait for its devices."""

    def compute_output(self, expected: Value = None) -> Any:
        """Run the program, and return the engine's object for what is to be compared with `expected`."""

    def convert_output(self, output: Any) -> Value:
        """Convert the result of `compute_output`. Raises TypeError if a value tree cannot hold it."""

    def time_calls(self, calls_per_sample: int, sample_count: int) -> list[float]:
        """Return the mean seconds of a call in each sample. A stateful program makes one call for each."""

    def capture_kernels(self, on_call: Callable[[str], None] | None = None) -> KernelSet:
        """Call the program once and record its kernels. `on_call` gets each function's name beforehand."""


class Engine(Protocol):
    """A runtime, in this process or on a board. It can hold several programs at once."""

    def load_program(self, description: ProgramDescription, context: TaskContext) -> Program:
        """Load the program from the blobs of `context`."""
