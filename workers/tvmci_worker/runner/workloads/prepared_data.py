"""The result of preparing a workload of any kind, before it is written to blobs."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.runner.values import Value


@dataclass(frozen=True)
class PreparedData:
    """A workload's inputs and expected values. Each list has one item for each data set.

    Attributes:
        inputs: The tuples of arguments.
        expected_values: By blob name: `expected`, or one for each of a workload's `calls`.
    """

    response: PrepareResponse
    inputs: list[Value]
    expected_values: dict[str, list[Value]] = field(default_factory=dict)
