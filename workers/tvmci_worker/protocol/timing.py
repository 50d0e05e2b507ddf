"""Latency samples, and the conditions under which they were measured."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.string_enum import StringEnum


class TimingClock(StringEnum):
    """The clock that a paired measurement reads."""

    WALL = "wall"
    CPU = "cpu"


@dataclass(frozen=True)
class TimingMetadata:
    """The conditions of a measurement. docs/running.md describes the fields.

    Attributes:
        board: The address of the board. If it is set, `cpus`, `gpu` and `load_average` do not apply.
        gpu: The UUID of the leased GPU.
        cpu_share: CPU time divided by wall-clock time while sampling. Only for an unpaired measurement.
        clock: Only for a paired measurement.
        is_sliced: Whether the two sides alternated within a call. Only for a paired measurement on a worker.
    """

    threads: int
    board: str | None = None
    cpus: list[int] = field(default_factory=list)
    gpu: str | None = None
    load_average: float | None = None
    cpu_share: float | None = None
    calls_per_sample: int | None = None
    clock: TimingClock | None = None
    is_sliced: bool | None = None

    def to_json(self) -> JsonObject:
        """Return the object that is stored and reported as a latency's `circumstances`."""
        document: JsonObject = {"threads": self.threads}
        if self.board is None:
            document["cpus"] = self.cpus
            document["gpu"] = self.gpu
            document["load_average"] = self.load_average
        else:
            document["board"] = self.board
        optional_values = {
            "cpu_share": self.cpu_share,
            "calls_per_sample": self.calls_per_sample,
            "clock": self.clock.value if self.clock else None,
            "sliced": self.is_sliced,
        }
        document.update((key, value) for key, value in optional_values.items() if value is not None)
        return document


@dataclass(frozen=True)
class LatencySamples:
    """The seconds that one call of a program took, in each sample."""

    samples_s: list[float]
    metadata: TimingMetadata
