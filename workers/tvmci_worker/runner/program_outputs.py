"""Compares the outputs of an `execute` task with the expected values, or saves them as expected values."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.checking import CheckReport, MismatchKind
from tvmci_worker.protocol.failure import TaskProgress
from tvmci_worker.protocol.program_tasks import ExecuteRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.checking import OutputChecker, is_all_nan
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.engines.engine import Program
from tvmci_worker.runner.failures import TaskFailedError, blame
from tvmci_worker.runner.values import Shape, Value, save_value

_MAX_REPORTED_MISMATCHES = 10


def report_data_set(context: TaskContext, index: int, data_set_count: int) -> None:
    """Report the data set `index` as the task's progress, unless it is the only one."""
    if data_set_count > 1:
        context.reporter.report_progress(TaskProgress(data_set_index=index))


def check_outputs(
    request: ExecuteRequest,
    context: TaskContext,
    program: Program,
    outputs: list[Any],
    expected_values: Value,
) -> CheckReport:
    """Compare the output of each data set with its expected value.

    Raises:
        TaskFailedError: An output differs. The reported progress is the first data set that has one.
    """
    checker = OutputChecker(
        rtol=request.tolerances.rtol,
        atol=request.tolerances.atol,
        should_compare_values=not request.random_operator,
    )
    failed_indexes = []
    for index, (output, expected) in enumerate(zip(outputs, expected_values, strict=True)):
        report_data_set(context, index, len(outputs))
        with blame(Status.MISMATCH, "the output is unreadable: "):
            actual = program.convert_output(output)
        previous_mismatch_count = len(checker.mismatches)
        if request.program.is_stateful:
            _compare_calls(checker, actual, expected)
        elif request.output_names is None:
            checker.compare_value("output", actual, expected)
        else:
            name_prefix = f"in data set {index}, " if len(outputs) > 1 else ""
            _compare_onnx_outputs(checker, name_prefix, request.output_names, actual, expected)
        if len(checker.mismatches) > previous_mismatch_count:
            failed_indexes.append(index)

    report = _make_check_report(request, checker, expected_values)
    if not failed_indexes:
        return report
    report_data_set(context, failed_indexes[0], len(outputs))
    message = checker.mismatches[0].message
    if len(checker.mismatches) > 1:
        message += f"; {len(checker.mismatches) - 1} more differ"
    raise TaskFailedError(Status.MISMATCH, message, check_report=report)


def _compare_calls(checker: OutputChecker, actual: Value, expected: Value) -> None:
    """Compare the result of each occurrence of a workload's call."""
    for number, (actual_result, expected_result) in enumerate(zip(actual, expected, strict=True), start=1):
        name = f"in call {number}, output" if len(actual) > 1 else "output"
        checker.compare_value(name, actual_result, expected_result)


def _compare_onnx_outputs(
    checker: OutputChecker, name_prefix: str, output_names: list[str], actual: Value, expected: Value
) -> None:
    actual_outputs = _split_onnx_outputs(actual, output_names)
    if type(actual_outputs) is not tuple or len(actual_outputs) != len(output_names):
        checker.compare_value(f"{name_prefix}output", actual_outputs, expected)  # a structure mismatch
        return
    for name, actual_output, expected_output in zip(output_names, actual_outputs, expected, strict=True):
        checker.compare_value(f"{name_prefix}output {name!r}", _to_onnx_value(actual_output), expected_output)


def _make_check_report(
    request: ExecuteRequest, checker: OutputChecker, expected_values: Value
) -> CheckReport:
    mismatches = checker.mismatches[:_MAX_REPORTED_MISMATCHES]
    if request.random_operator:
        reason = f"{request.random_operator} is random, so only shapes and dtypes were checked"
        return CheckReport(mismatches, unchecked_reason=reason)
    reason = ""
    if request.has_generated_inputs and is_all_nan(expected_values):
        reason = "the made-up inputs give nothing but NaN; supply `inputs`"
    if any(mismatch.kind is not MismatchKind.VALUES for mismatch in checker.mismatches):
        return CheckReport(mismatches, unchecked_reason=reason)  # the errors would omit that output
    return CheckReport(
        mismatches,
        max_abs_error=checker.max_abs_error,
        max_rel_error=checker.max_rel_error,
        unchecked_reason=reason,
    )


def save_outputs(request: ExecuteRequest, context: TaskContext, program: Program, outputs: list[Any]) -> None:
    """Write `outputs` as the expected values of a comparison's other side, if a value file can hold them."""
    with contextlib.suppress(TypeError):  # an output such as a closure
        values = [program.convert_output(output) for output in outputs]
        if request.output_names is not None:
            values = [
                tuple(map(_to_onnx_value, _split_onnx_outputs(value, request.output_names)))
                for value in values
            ]
        save_value(tuple(values), context.add_output(blob_names.EXPECTED))


def _split_onnx_outputs(result: Value, output_names: list[str]) -> Value:
    """Return one value for each output. An imported model returns a single output without a tuple."""
    return (result,) if len(output_names) == 1 else result


def _to_onnx_value(value: Value) -> Value:
    """Convert a shape or an integer to the int64 tensor that it is in ONNX, before TVM's importer."""
    if isinstance(value, Shape) or type(value) is int:
        return np.array(value, np.int64)
    return value
