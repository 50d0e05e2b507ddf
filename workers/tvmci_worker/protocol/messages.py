"""The messages between a host and its sandbox. Each is one line of JSON on the sandbox's Unix socket.

1. The sandbox sends a `ReadyMessage`.
2. The host sends a `RunTaskMessage`.
3. The sandbox sends `SandboxMessage`s. The host replies to each `event` with a JSON object. A `result` ends
   the task, and step 2 follows.

The sandbox runs the user's code, so the host decodes everything from it with `decode_line`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.json_codec import JsonObject, decode
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.string_enum import StringEnum
from tvmci_worker.protocol.task import TaskKind, TaskOutcome, TaskRequest

# The entries of a sandbox's directory, which is the runner's working directory at its start.
SOCKET_NAME = "socket"  # the host listens on it
INPUT_DIRECTORY_NAME = "in"  # the host links a task's blobs and named pipes into it
WORK_DIRECTORY_NAME = "work"  # a task's scratch directory, which receives its output files

_MAX_STORED_NUMBER = 1 << 63
_Response = TypeVar("_Response")


class SandboxRole(StringEnum):
    """What a sandbox imports at its start. It is the runner's one command-line argument."""

    TOOLCHAIN = "toolchain"  # TVM, and the tasks that use it
    REFERENCE = "reference"  # onnx, in tvmci's own environment
    BARE = "bare"  # nothing, because its tasks start their own interpreters


@dataclass(frozen=True)
class ReadyMessage:
    """`stamp` changes whenever the toolchain's files do. It is None unless the role is `TOOLCHAIN`."""

    stamp: str | None = None


@dataclass(frozen=True)
class BoardSession:
    """An RPC session that the host holds open and relays through two named pipes.

    Attributes:
        address: The board's HOST:PORT, for the timing metadata.
        incoming_pipe: The blob name of the pipe that carries the board's bytes to the task.
        outgoing_pipe: The blob name of the pipe that carries the task's bytes to the board.
    """

    address: str
    incoming_pipe: str
    outgoing_pipe: str


@dataclass(frozen=True)
class RunTaskMessage:
    """Starts a task.

    Attributes:
        request: A `TaskRequest` of `kind` when the host encodes it; a JSON object after decoding.
        blobs: By blob name, a file name in the input directory.
        cpus: The CPUs of the task's lease.
        env: Variables to add to the task's environment.
        is_exclusive: Whether the task measures time, so that the sandbox should poll it rarely.
        board_sessions: Empty without a board. Otherwise one item; or for a merged `PairTask` one for each
            side, None for a side that runs on the worker. Sides that share a session have equal items.
    """

    kind: TaskKind
    request: Any
    limits: Limits
    blobs: dict[str, str]
    cpus: list[int]
    env: dict[str, str] = field(default_factory=dict)
    shares_process: bool = False
    is_exclusive: bool = False
    board_sessions: list[BoardSession | None] = field(default_factory=list)


@dataclass(frozen=True)
class SandboxResult:
    """How a task ended, according to its sandbox. See `TaskOutcome` for the other fields.

    Attributes:
        response: The task's response when the runner encodes it; a JSON object after decoding.
        infrastructure_error: Set if tvmci or the machine failed. The host raises it as InfrastructureError.
        output_files: By blob name, a file name in the work directory. Empty unless there is a response.
    """

    response: Any = None
    failure: TaskFailure | None = None
    infrastructure_error: str | None = None
    log: str = ""
    phases_s: dict[Phase, float] = field(default_factory=dict)
    peak_bytes: int = 0
    output_files: dict[str, str] = field(default_factory=dict)
    is_reusable: bool = True

    def __post_init__(self) -> None:
        endings = (self.response, self.failure, self.infrastructure_error)
        if sum(ending is not None for ending in endings) != 1:
            raise ValueError("exactly one of `response`, `failure` and `infrastructure_error` must be set")
        # The comparisons also reject NaN.
        if not 0 <= self.peak_bytes < _MAX_STORED_NUMBER:
            raise ValueError("`peak_bytes` is out of range")
        if not all(abs(duration_s) < _MAX_STORED_NUMBER for duration_s in self.phases_s.values()):
            raise ValueError("a duration in `phases_s` is out of range")

    @property
    def status(self) -> Status | None:
        """The failure's status, if there is a failure."""
        return self.failure.status if self.failure else None

    def to_outcome(self, request: TaskRequest[_Response], blobs: dict[str, str]) -> TaskOutcome[_Response]:
        """Return the outcome of `request`. `blobs` has the digests of `output_files`.

        The caller has handled `infrastructure_error`.

        Raises:
            DecodeError: `response` is not a response to `request`.
        """
        response = None if self.failure else decode(request.response_type, self.response)
        return TaskOutcome(
            response=response,
            failure=self.failure,
            log=self.log,
            phases_s=self.phases_s,
            peak_bytes=self.peak_bytes,
            blobs=blobs,
            is_reusable=self.is_reusable,
        )


@dataclass(frozen=True)
class SandboxMessage:
    """What a sandbox sends while it has a task: an `event` for the driver, or the `result`."""

    event: JsonObject | None = None
    result: SandboxResult | None = None

    def __post_init__(self) -> None:
        if (self.event is None) == (self.result is None):
            raise ValueError("exactly one of `event` and `result` must be set")
