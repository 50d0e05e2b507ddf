"""The events that a submission's driver sends to its client.

The driver appends them to a file on the head, one line each, and the client polls the service for that file.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmci.cluster.records import get_cluster_directory
from tvmci.cluster.wire_format import encode_message
from tvmci.model.progress import ProgressEvent, RunEnded, RunProgressed, RunStarted
from tvmci_worker.protocol.json_codec import JsonObject, decode


@dataclass(frozen=True)
class WarningLogged:
    """The driver or a worker has logged a message for the user."""

    message: str


@dataclass(frozen=True)
class RequestCompleted:
    """The request has a response, whose type depends on the request."""

    response: Any


@dataclass(frozen=True)
class RequestStopped:
    """The driver was stopped before it had a response."""


@dataclass(frozen=True)
class RequestFailed:
    """The request raised a `UsageError` or an `InfrastructureError`, or its driver died."""

    message: str
    is_usage_error: bool = False


FinalEvent = RequestCompleted | RequestStopped | RequestFailed
type SubmissionEvent = ProgressEvent | WarningLogged | FinalEvent

_TYPES_BY_TAG: dict[str, type[SubmissionEvent]] = {
    "run_started": RunStarted,
    "run_progressed": RunProgressed,
    "run_ended": RunEnded,
    "warning_logged": WarningLogged,
    "request_completed": RequestCompleted,
    "request_stopped": RequestStopped,
    "request_failed": RequestFailed,
}
_TAGS_BY_TYPE = {event_type: tag for tag, event_type in _TYPES_BY_TAG.items()}


@dataclass(frozen=True)
class EventPage:
    """Consecutive events, as parsed lines. `next_offset` is the position in the file that follows them."""

    events: list[JsonObject]
    next_offset: int


def encode_event(event: SubmissionEvent) -> bytes:
    """Return the line for `event`."""
    return encode_message({"type": _TAGS_BY_TYPE[type(event)], "fields": event})


def decode_event(line: JsonObject) -> SubmissionEvent:
    """Invert `encode_event`, given the parsed `line`. A response stays parsed JSON."""
    return decode(_TYPES_BY_TAG[line["type"]], line["fields"])


def get_events_directory() -> Path:
    """Return the head's directory of event files, each named after its submission's id."""
    directory = get_cluster_directory() / "events"
    directory.mkdir(exist_ok=True)
    return directory
