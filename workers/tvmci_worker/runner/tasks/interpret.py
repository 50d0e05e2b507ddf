"""The `interpret` task: evaluates the ONNX importer's output, with NumPy in place of TVM's common operators.

If that gives the expected values, the importer is not the cause of a mismatch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.diagnosis_tasks import InterpretRequest, InterpretResponse
from tvmci_worker.protocol.status import Status
from tvmci_worker.runner.checking import OutputChecker
from tvmci_worker.runner.compat import ir
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import blame
from tvmci_worker.runner.onnx_import import import_onnx_model
from tvmci_worker.runner.tvm_values import from_tvm, to_tvm
from tvmci_worker.runner.values import Value, get_dtype, load_value

_Implementation = Callable[..., Any]  # takes a call's attributes, and then its evaluated arguments

# Relax operators that NumPy has under the same name: those without attributes, and the reductions.
_PLAIN_OPERATOR_NAMES = (
    "abs acos add asin atan broadcast_to ceil clip cos cosh equal exp floor greater greater_equal isinf "
    "isnan less less_equal log logical_and logical_not logical_or matmul maximum minimum multiply negative "
    "not_equal power reshape sign sin sinh sqrt subtract tan tanh where"
)
_REDUCTION_NAMES = "sum mean max min prod"


def _to_int_tuple(values: Any) -> tuple[int, ...] | None:
    return None if values is None else tuple(map(int, values))


def _compute_softmax(attributes: Any, x: Any) -> Any:
    axis = int(attributes.axis)
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _wrap_plain_operator(name: str) -> _Implementation:
    return lambda attributes, *arguments: getattr(np, name)(*arguments)


def _wrap_reduction(name: str) -> _Implementation:
    def reduce_axes(attributes: Any, x: Any) -> Any:
        return getattr(np, name)(x, _to_int_tuple(attributes.axis), keepdims=bool(attributes.keepdims))

    return reduce_axes


_IMPLEMENTATIONS: dict[str, _Implementation] = {
    **{name: _wrap_plain_operator(name) for name in _PLAIN_OPERATOR_NAMES.split()},
    **{name: _wrap_reduction(name) for name in _REDUCTION_NAMES.split()},
    "astype": lambda attributes, x: x,  # the interpreter casts every result to its declared dtype
    "divide": lambda attributes, x, y: x / y,
    "sigmoid": lambda attributes, x: 1 / (1 + np.exp(-x)),
    "nn.relu": lambda attributes, x: np.maximum(x, 0),
    "nn.softmax": _compute_softmax,
    "permute_dims": lambda attributes, x: x.transpose(_to_int_tuple(attributes.axes)),
    "expand_dims": lambda attributes, x: np.expand_dims(x, _to_int_tuple(attributes.axis) or ()),
    "squeeze": lambda attributes, x: x.squeeze(_to_int_tuple(attributes.axis)),
    "concat": lambda attributes, tensors: np.concatenate(tensors, int(attributes.axis)),
}


def run_task(request: InterpretRequest, context: TaskContext) -> InterpretResponse:
    """Import the model, interpret it on one data set, and check its outputs."""
    module = import_onnx_model(request.workload, context)
    inputs = load_value(context.blobs[blob_names.INPUTS])[request.data_set_index]
    expected = load_value(context.blobs[blob_names.EXPECTED])[request.data_set_index]
    interpreter = _Interpreter(module, inputs)
    with blame(Status.UNSUPPORTED), np.errstate(all="ignore"):
        actual = interpreter.evaluate_expression(module["main"].body)
    checker = OutputChecker(request.tolerances.rtol, request.tolerances.atol)
    checker.compare_value("", (actual,) if len(expected) == 1 else actual, expected)
    return InterpretResponse(
        matches_expected=not checker.mismatches, compiled_operators=sorted(interpreter.compiled_operators)
    )


class _Interpreter:
    """Evaluates the body of a module's `main` on `arguments`.

    Attributes:
        compiled_operators: The operators without a NumPy implementation, which TVM had to legalize.
    """

    def __init__(self, module: Any, arguments: Value) -> None:
        self._module = module
        self._variable_values = dict(zip(module["main"].params, arguments, strict=True))
        self.compiled_operators: set[str] = set()

    def evaluate_expression(self, expression: Any) -> Value:
        if isinstance(expression, relax.SeqExpr):
            for block in expression.blocks:
                for binding in block.bindings:
                    self._variable_values[binding.var] = self.evaluate_expression(binding.value)
            return self.evaluate_expression(expression.body)
        if isinstance(expression, relax.Call):
            return self._evaluate_call(expression)
        if isinstance(expression, relax.Tuple):
            return tuple(map(self.evaluate_expression, expression.fields))
        if isinstance(expression, relax.TupleGetItem):
            return self.evaluate_expression(expression.tuple_value)[expression.index]
        if isinstance(expression, relax.ShapeExpr):
            return _to_int_tuple(expression.values)
        constant = ir.get_constant_tensor(expression)
        if constant is not None:
            return constant.numpy()
        if expression in self._variable_values:
            return self._variable_values[expression]
        # What remains is a scalar. Depending on TVM's version, it is an immediate or a wrapper of one.
        return getattr(expression.value, "value", expression.value)

    def _evaluate_call(self, call: Any) -> Value:
        name = call.op.name.removeprefix("relax.")
        if implementation := _IMPLEMENTATIONS.get(name):
            result = implementation(call.attrs, *map(self.evaluate_expression, call.args))
            return np.asarray(result).astype(get_dtype(ir.get_dtype_name(ir.get_type(call))))
        if name != "call_tir":  # that calls a kernel which the importer itself wrote
            self.compiled_operators.add(name)
        return self._compile_and_run(call)

    def _compile_and_run(self, call: Any) -> Value:
        """Compile `call` as a function of its free variables, and call that with their values."""
        variables = relax.analysis.free_vars(call)
        parameters = [
            relax.Var(f"x{index}", ir.get_type(variable)) for index, variable in enumerate(variables)
        ]
        parameters_by_variable = dict(zip(variables, parameters, strict=True))

        def substitute_parameters(argument: Any) -> Any:
            if isinstance(argument, relax.Tuple):
                return relax.Tuple([substitute_parameters(field) for field in argument.fields])
            return parameters_by_variable.get(argument, argument)

        kernels = {
            variable: function
            for variable, function in self._module.functions_items()
            if not isinstance(function, relax.Function)
        }
        builder = relax.BlockBuilder(tvm.IRModule(kernels))
        with builder.function("main", parameters):
            arguments = [substitute_parameters(argument) for argument in call.args]
            result = builder.emit(relax.Call(call.op, arguments, call.attrs, ir.get_type_arguments(call)))
            builder.emit_func_output(result)
        device = tvm.cpu()
        main = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), device)["main"]
        return from_tvm(main(*(to_tvm(self._variable_values[variable], device) for variable in variables)))
