"""The result of comparing a program's outputs with the expected values."""

from __future__ import annotations

from dataclasses import dataclass, field

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.string_enum import StringEnum


@dataclass(frozen=True)
class Tolerances:
    """The relative and absolute tolerance. None selects the default of the output's dtype."""

    rtol: float | None = None
    atol: float | None = None


class MismatchKind(StringEnum):
    """How an output differs from the expected value."""

    STRUCTURE = "structure"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUES = "values"
    NAN_OR_INF = "nan_or_inf"


@dataclass(frozen=True)
class ElementDifferences:
    """The elements of a tensor that are outside the tolerance.

    Attributes:
        count: How many of the tensor's `size` elements differ.
        index: The index of the worst element, whose values `actual` and `expected` give as text.
    """

    count: int
    size: int
    index: list[int]
    actual: str
    expected: str


@dataclass(frozen=True)
class Mismatch:
    """One output that differs. `output` names it, and `message` starts with that name."""

    output: str
    kind: MismatchKind
    message: str
    elements: ElementDifferences | None = None

    def to_json(self) -> JsonObject:
        """Return the object that a result's `mismatches` has."""
        document: JsonObject = {"output": self.output, "kind": self.kind.value, "message": self.message}
        if self.elements:
            document["count"] = self.elements.count
            document["size"] = self.elements.size
            document["index"] = self.elements.index
            document["actual"] = self.elements.actual
            document["expected"] = self.elements.expected
        return document


@dataclass(frozen=True)
class CheckReport:
    """What checking all outputs of all data sets found.

    Attributes:
        mismatches: The first few mismatches.
        max_abs_error: None if values were not compared, or an output differs in more than its values.
        max_rel_error: The largest ratio of a tensor's largest error to its largest expected magnitude.
        unchecked_reason: Why a match proves little; empty if the check is meaningful.
    """

    mismatches: list[Mismatch] = field(default_factory=list)
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    unchecked_reason: str = ""
