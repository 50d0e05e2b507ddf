"""Prepares a Python workload or a .pt2 file: evaluates its `inputs`, `weights` and `expected`."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.input_tasks import ExpectedCall, PrepareResponse
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.workload import WorkloadDescription
from tvmci_worker.runner.compat import ir
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError, blame
from tvmci_worker.runner.tvm_values import from_tvm
from tvmci_worker.runner.values import Value
from tvmci_worker.runner.workloads.prepared_data import PreparedData
from tvmci_worker.runner.workloads.python_workload import CALL_NAMES_ADVICE, PythonWorkload
from tvmci_worker.runner.workloads.signatures import check_argument, generate_argument
from tvmci_worker.runner.workloads.user_code import attribute_errors


def prepare_python_data(context: TaskContext, description: WorkloadDescription) -> PreparedData:
    """Run the workload's file, and return its one data set.

    The phase becomes `check` while the file's reference runs. Raises `TaskFailedError` if the file fails.
    """
    workload = PythonWorkload(context, description)
    if workload.entry_name is None:
        return _prepare_calls(context, workload, description.calls)
    if workload.is_pytorch:
        return _prepare_torch_model(context, workload)
    return _prepare_entry_function(context, workload, description)


def _prepare_torch_model(context: TaskContext, workload: PythonWorkload) -> PreparedData:
    from tvmci_worker.runner.workloads import torch_models

    inputs = workload.get_torch_inputs()
    context.reporter.enter_phase(Phase.CHECK)
    if workload.defines_name("expected"):
        inputs_copy = copy.deepcopy(inputs)  # `expected` may write to its arguments
        expected = _evaluate_expected(workload, *inputs_copy.args, **inputs_copy.kwargs)
        reference = "stored"
    else:
        expected = torch_models.run_eagerly(workload.model, inputs)
        reference = "pytorch"
    arguments = _to_value("inputs", torch_models.flatten_to_numpy(inputs))
    expected_value = _to_value("expected", torch_models.flatten_to_numpy(expected))
    return PreparedData(
        response=PrepareResponse(entry=workload.entry_name, reference=reference, is_pytorch=True),
        inputs=[arguments],
        expected_values={blob_names.EXPECTED: [expected_value]},
    )


def _prepare_entry_function(
    context: TaskContext, workload: PythonWorkload, description: WorkloadDescription
) -> PreparedData:
    function = workload.get_module()[workload.entry_name]
    parameter_types = {
        str(ir.get_variable_name(parameter)): ir.get_type(parameter) for parameter in function.params
    }
    weights = workload.evaluate_name("weights") if workload.defines_function("weights") else {}
    weights_by_name = _name_weights(weights, list(parameter_types))
    input_types = {name: value for name, value in parameter_types.items() if name not in weights_by_name}
    inputs = _to_value("inputs", _get_inputs(workload, input_types, description))

    arguments_by_name = dict(zip(input_types, inputs, strict=True))
    for name, weight in weights_by_name.items():
        arguments_by_name[name] = _to_value("weights", weight)
    for name, parameter_type in parameter_types.items():
        check_argument(name, parameter_type, arguments_by_name[name])

    expected_values = {}
    if workload.defines_name("expected"):
        context.reporter.enter_phase(Phase.CHECK)
        expected = _evaluate_expected(workload, *copy.deepcopy(inputs), weights=weights)
        expected_values[blob_names.EXPECTED] = [_to_value("expected", expected)]
    return PreparedData(
        response=PrepareResponse(
            entry=workload.entry_name, registers_functions=workload.has_registered_functions()
        ),
        inputs=[tuple(arguments_by_name[name] for name in parameter_types)],
        expected_values=expected_values,
    )


def _name_weights(weights: object, parameter_names: list[str]) -> dict[str, Any]:
    """Return the file's `weights` by parameter. A list gives the values of the last parameters."""
    if isinstance(weights, list | tuple) and 0 < len(weights) <= len(parameter_names):
        return dict(zip(parameter_names[-len(weights) :], weights, strict=True))
    if isinstance(weights, dict) and set(weights).issubset(parameter_names):
        return weights
    raise InvalidInputError(
        f"`weights` must be a dict or a list of the last of the arguments {', '.join(parameter_names)}"
    )


def _get_inputs(
    workload: PythonWorkload, input_types: dict[str, Any], description: WorkloadDescription
) -> list[Any]:
    """Return the file's `inputs` in the order of `input_types`, or generate them if it defines none."""
    inputs = workload.evaluate_name("inputs")
    if inputs is None:
        dim_sizes = dict(description.dims)
        return [
            generate_argument(name, input_type, dim_sizes, description.seed)
            for name, input_type in input_types.items()
        ]
    if isinstance(inputs, dict) and set(inputs) == set(input_types):
        return [inputs[name] for name in input_types]
    if isinstance(inputs, list | tuple) and len(inputs) == len(input_types):
        return list(inputs)
    raise InvalidInputError(f"`inputs` must be a list or a dict of the arguments {', '.join(input_types)}")


def _prepare_calls(context: TaskContext, workload: PythonWorkload, call_names: list[str]) -> PreparedData:
    """Prepare a workload with state. Its only input is the weights, and each call has an expected blob."""
    if not call_names:
        raise InvalidInputError(f"`calls` {CALL_NAMES_ADVICE}")
    weights = workload.evaluate_name("weights") if workload.defines_function("weights") else None
    weight_names = list(weights) if isinstance(weights, dict) else None
    for name in weight_names or ():
        if type(name) not in (str, int):
            raise InvalidInputError(f"`weights` has the key {name!r}; its keys must be strings or integers")
    weight_values = _to_value("weights", list(weights.values()) if isinstance(weights, dict) else weights)

    expected_calls = {}
    expected_values = {}
    if workload.defines_name("expected"):
        context.reporter.enter_phase(Phase.CHECK)
        results_by_call = _collect_expected_results(context, workload, weights, call_names)
        for index, (call_name, results) in enumerate(results_by_call.items()):
            blob_name = f"{blob_names.EXPECTED}{index}"
            expected_calls[call_name] = ExpectedCall(blob_name=blob_name, count=len(results))
            expected_values[blob_name] = [tuple(results)]
    return PreparedData(
        response=PrepareResponse(entry=None, weight_names=weight_names, expected_calls=expected_calls),
        inputs=[(weight_values,)],
        expected_values=expected_values,
    )


def _collect_expected_results(
    context: TaskContext, workload: PythonWorkload, weights: object, call_names: list[str]
) -> dict[str, list[Value]]:
    """Run the generator `expected`, and return the results of each call, in order."""
    results_by_call = defaultdict(list)
    with attribute_errors(context):
        for step in _evaluate_expected(workload, weights=weights):
            if not isinstance(step, tuple) or len(step) != 2 or step[1] is None:
                raise InvalidInputError("with `calls`, `expected` must yield a call's name and its value")
            call_name, result = step
            if call_name not in call_names:
                raise InvalidInputError(f"`expected` yields {call_name!r}, and `calls` {CALL_NAMES_ADVICE}")
            # The generator may write to the same array in its next step.
            results_by_call[call_name].append(copy.deepcopy(_to_value("expected", result)))
    return results_by_call


def _evaluate_expected(workload: PythonWorkload, /, *arguments: object, **extra_arguments: object) -> Any:
    expected = workload.evaluate_name("expected", *arguments, **extra_arguments)
    if expected is None:
        raise InvalidInputError("`expected` gives None; is a `return` missing?")
    return expected


def _to_value(defined_name: str, value: object) -> Value:
    """Convert what the file's `defined_name` gave to a value tree."""
    with blame(Status.INVALID, f"`{defined_name}`: "):
        return from_tvm(value)
