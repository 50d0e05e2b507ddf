"""A task, which is the unit of work that a sandbox runs, and its outcome.

Each kind of task has a request class and a response class. The request class names its response class, so
`Task[Response]` gives a `TaskOutcome[Response]`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.json_codec import JsonObject, decode, decode_line
from tvmci_worker.protocol.resources import Board, Limits, ResourceRequest
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.string_enum import StringEnum
from tvmci_worker.protocol.toolchain import Toolchain

Response = TypeVar("Response", covariant=True)
_OtherResponse = TypeVar("_OtherResponse")
_Request = TypeVar("_Request")


class TaskKind(StringEnum):
    """The kinds of task. Each value is the name of a module in `tvmci_worker.runner.tasks`."""

    INSPECT = "inspect"
    RESOLVE = "resolve"
    PROBE = "probe"
    PREPARE = "prepare"
    REFERENCE = "reference"
    BUILD = "build"
    LINK = "link"
    EXECUTE = "execute"
    MEASURE = "measure"
    MEASURE_PAIRS = "measure_pairs"
    TRACE = "trace"
    PROFILE = "profile"
    EVALUATE_INTERMEDIATES = "evaluate_intermediates"
    EXTRACT_SUBGRAPH = "extract_subgraph"
    INTERPRET = "interpret"
    EXPORT_VALUES = "export_values"
    RUN_REPRODUCER = "run_reproducer"
    PYTEST = "pytest"


class CachePolicy(StringEnum):
    """How a task uses the outcome cache, whose key covers its kind, request, blobs and toolchain."""

    REUSE = "reuse"  # return a cached outcome if there is one, and cache a new one
    REFRESH = "refresh"  # run the task, and cache its outcome
    NEVER = "never"


class TaskRequest(Generic[Response]):
    """The base class of requests. A subclass is a frozen dataclass that sets both class variables."""

    kind: ClassVar[TaskKind]
    response_type: ClassVar[type[Any]]


@dataclass(frozen=True)
class EmptyResponse:
    """The response of a task whose only results are its blobs or its success."""


@dataclass(frozen=True)
class Task(Generic[Response]):
    """A request, with where and how to run it.

    Attributes:
        toolchain: None runs the task in tvmci's own environment, without TVM.
        blobs: The digest of each input file, by its name (see `blob_names`).
        shares_process: Whether it may run in a process that earlier tasks used. Only for a task that runs
            neither the user's code nor an artifact.
        label: Shown to users with the kind, such as the workload's name.
        restart_sandbox: Whether it needs a newly started sandbox.
        board: Where its artifact runs, if not on the worker.
    """

    request: TaskRequest[Response]
    toolchain: Toolchain | None
    limits: Limits
    blobs: dict[str, str] = field(default_factory=dict)
    resources: ResourceRequest = field(default_factory=ResourceRequest)
    cache_policy: CachePolicy = CachePolicy.NEVER
    shares_process: bool = False
    label: str = ""
    restart_sandbox: bool = False
    board: Board | None = None

    @property
    def kind(self) -> TaskKind:
        return self.request.kind

    def get_request(self, request_type: type[_Request]) -> _Request:
        """Return `request` with its precise type.

        Raises:
            TypeError: It is not a `request_type`.
        """
        if not isinstance(self.request, request_type):
            raise TypeError(f"expected a {request_type.__name__}, got a {type(self.request).__name__}")
        return self.request

    def with_request(self, request: TaskRequest[_OtherResponse]) -> Task[_OtherResponse]:
        """Return a task for `request` with this task's toolchain, limits, blobs, resources, label and board.

        It is not cached, and does not share a process.
        """
        return Task(
            request=request,
            toolchain=self.toolchain,
            limits=self.limits,
            blobs=self.blobs,
            resources=self.resources,
            label=self.label,
            board=self.board,
        )


@dataclass(frozen=True)
class TaskOutcome(Generic[Response]):
    """How a task ended. Exactly one of `response` and `failure` is set.

    Attributes:
        log: The start and the end of what the task wrote to stdout and stderr.
        phases_s: The duration of each phase that it entered.
        blobs: The digest of each output file, by its name. Empty after a failure.
        is_reusable: False if the outcome depends on something that the cache key does not cover.
        is_cached: Whether it came from the cache.
        worker: The name of the worker that ran the task, which the executor sets.
    """

    response: Response | None = None
    failure: TaskFailure | None = None
    log: str = ""
    phases_s: dict[Phase, float] = field(default_factory=dict)
    peak_bytes: int = 0
    blobs: dict[str, str] = field(default_factory=dict)
    is_reusable: bool = True
    is_cached: bool = False
    worker: str = ""

    def __post_init__(self) -> None:
        if (self.response is None) == (self.failure is None):
            raise ValueError("exactly one of `response` and `failure` must be set")

    @property
    def status(self) -> Status | None:
        """The failure's status, or None if the task succeeded."""
        return self.failure.status if self.failure else None

    def get_response(self) -> Response:
        """Return `response`, for a caller that has ruled out a failure.

        Raises:
            ValueError: The task failed.
        """
        if self.response is None:
            raise ValueError(f"the task has no response: {self.failure}")
        return self.response


def make_failed_outcome(status: Status, message: str, phase: Phase | None = None) -> TaskOutcome[Any]:
    """Return the outcome of a task that failed outside its sandbox, such as an unschedulable one."""
    return TaskOutcome(failure=TaskFailure(status=status, message=message, phase=phase))


def decode_outcome(request: TaskRequest[_OtherResponse], line: bytes) -> TaskOutcome[_OtherResponse]:
    """Invert `encode_line` for an outcome of `request`.

    Raises:
        DecodeError: `line` is not such an outcome.
    """
    outcome: TaskOutcome[Any] = decode_line(TaskOutcome, line)
    if outcome.response is None:
        return outcome
    return dataclasses.replace(outcome, response=decode(request.response_type, outcome.response))


@dataclass(frozen=True)
class TaskEvent:
    """A message that a running task sends to the driver. The task blocks until it has the reply.

    Attributes:
        payload: Untrusted JSON, whose type the task's kind defines. The host has redacted secrets.
        is_preemption_requested: Whether other tasks are waiting for the CPUs of this task's lease.
    """

    payload: JsonObject
    is_preemption_requested: bool = False


EventHandler = Callable[[TaskEvent], Awaitable[JsonObject]]  # returns the reply
