"""Derives a failure's cause, so that failures which differ only in names and numbers are grouped.

Causes are stored, and alerts of later nights are matched against them, so their wording must stay stable.
"""

import re
from collections.abc import Hashable

from tvmci.model.result import Result
from tvmci_worker.protocol.status import Status

_MAX_CAUSE_LENGTH = 160
_CAUSE_BY_MISMATCH_KIND = {
    "structure": "the output has the wrong structure",
    "shape": "the output has the wrong shape",
    "dtype": "the output has the wrong dtype",
    "nan_or_inf": "NaN or infinity is out of place",
    "values": "values are wrong",
}
_CAUSE_BY_STATUS = {Status.TIMEOUT: "over the time limit", Status.OUT_OF_MEMORY: "out of memory"}

# TVM's ONNX importer reports these two facts only as text.
_UNSUPPORTED_OPERATORS = re.compile(r"operators are not supported for frontend ONNX: (.*)")
_FAILED_CONVERSION = re.compile(r"^Error converting operator (\w+)", re.MULTILINE)

# Applied in order, these remove what differs between two occurrences of one error.
_NORMALIZATIONS = [
    (re.compile(r"Check failed: .*?(?:is false|\(.{1,60} vs\. .{1,60}\)) ?: (?=\S)"), ""),
    (re.compile(r"0x[0-9a-f]+"), "_"),  # addresses
    (re.compile(r"(?<![\w.])/[\w./+-]+/"), ""),  # directories
    (re.compile(r'ir\.Op\(.*? name="([\w.]+)".*'), r"\1"),
    (re.compile(r"ErrorContext\(.*\)\s+(?=[a-z])"), ""),
    (re.compile(r"\b[RT]\.[a-zA-Z]\w*\(.*"), "_"),  # TVMScript expressions
    (re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?\b"), "_"),  # numbers
    (re.compile(r"[\[(](?:_,? ?)+[\])]"), "_"),  # shapes
    (re.compile(r"\b(?:lv|gv)\d*\b"), "_"),  # Relax's generated variables
]


def get_failure_cause(result: Result) -> str:
    """Return the cause of the failed `result`."""
    generic_cause = _get_generic_cause(result)
    if generic_cause:
        return _add_only_operator(generic_cause, result)

    unsupported_operators = _list_unsupported_operators(result)
    if unsupported_operators:
        return f"the ONNX importer lacks {', '.join(unsupported_operators)}"[:_MAX_CAUSE_LENGTH]

    cause = _normalize_message(result.message)
    if conversion := _FAILED_CONVERSION.search(result.log):
        return f"{cause} ({conversion[1]})"
    if result.status is Status.CRASH:
        return _add_only_operator(cause, result)
    return cause


def get_failure_symptom(result: Result) -> Hashable:
    """Return a value that is equal for a model and a part of it that fail in the same way.

    It is coarser than the cause. A wrong value changes its form as it flows through a model, and a part
    has fewer operators than the whole.
    """
    detail: Hashable = None
    if result.status is not Status.MISMATCH and not _list_unsupported_operators(result):
        conversion = _FAILED_CONVERSION.search(result.log)
        failed_operator = conversion[1] if conversion else None
        detail = _get_generic_cause(result) or (_normalize_message(result.message), failed_operator)
    return result.status, result.phase, detail


def describe_failure(result: Result) -> str:
    """Return the status, the phase and the cause, as in `error in compile: ...`."""
    return f"{describe_status(result)}: {result.cause or result.message}"


def describe_status(result: Result) -> str:
    """Return the status, with the phase that failed if there is one."""
    if result.phase is None:
        return str(result.status)
    return f"{result.status} in {result.phase}"


def _get_generic_cause(result: Result) -> str | None:
    """Return the cause of a failure that has no error message of TVM's."""
    if result.mismatches:
        return _CAUSE_BY_MISMATCH_KIND[result.mismatches[0]["kind"]]
    return _CAUSE_BY_STATUS.get(result.status) or result.signal


def _list_unsupported_operators(result: Result) -> list[str]:
    first_line = result.message.partition("\n")[0]
    match = _UNSUPPORTED_OPERATORS.search(first_line)
    return sorted(match[1].split(", ")) if match else []


def _normalize_message(message: str) -> str:
    line = message.partition("\n")[0]
    for pattern, replacement in _NORMALIZATIONS:
        line = pattern.sub(replacement, line)
    return " ".join(line.split())[:_MAX_CAUSE_LENGTH]


def _add_only_operator(cause: str, result: Result) -> str:
    """A generic cause says little, so append the model's operator if it has only one."""
    operators = set(result.operators) - {"Constant"}
    if len(operators) == 1:
        return f"{cause} ({operators.pop()})"
    return cause
