"""Loads a Python workload or a .pt2 file. docs/workloads.md describes the names that a file may define."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.workload import WorkloadDescription, WorkloadKind
from tvmci_worker.runner.compat.modules import get_script_namespaces
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError, TaskFailedError
from tvmci_worker.runner.workloads.user_code import MISSING_TORCH_MESSAGE, attribute_errors, watch_file_reads

if TYPE_CHECKING:
    from tvmci_worker.runner.workloads.torch_models import TorchInputs

# The planner reads the names of the calls from the source, without running it.
CALL_NAMES_ADVICE = 'must spell out the name of each call that it yields, as in: yield "decode", token'
_DEFAULT_ENTRY_NAME = "main"
_MODULE_NAME = "workload"


class PythonWorkload:
    """A workload's file after it has run, with access to what it defines.

    The constructor runs the file, and changes the working directory, `sys.path` and the random seeds of this
    process. It and every method raise `TaskFailedError` if the file, or TVM under it, fails.
    """

    def __init__(self, context: TaskContext, workload: WorkloadDescription, target: Any = None) -> None:
        """`target` is passed to the file's functions that take one. It defaults to plain LLVM."""
        self._context = context
        self._workload = workload
        self._available_arguments = {
            **workload.dims,
            **workload.params,
            "target": target or tvm.target.Target("llvm", host="llvm"),
        }
        self._initial_function_count = _count_global_functions()
        if workload.kind is WorkloadKind.PT2:
            self._namespace = {"module": _load_pt2_file(context, workload)}
        else:
            self._namespace = _run_python_file(context, workload)

    @functools.cached_property
    def model(self) -> Any:
        """The file's `module`, or else its only IRModule. It is an IRModule or a PyTorch model."""
        if self.defines_name("module"):
            model = self.evaluate_name("module")
        else:
            modules = [value for value in self._namespace.values() if isinstance(value, tvm.IRModule)]
            if len(modules) != 1:
                raise InvalidInputError(
                    f"the file has {len(modules)} IRModules; set `module` to the one to run"
                )
            model = modules[0]
        if not isinstance(model, tvm.IRModule) and not _is_torch_model(model):
            raise InvalidInputError(
                f"`module` gives a {type(model).__name__}, not an IRModule or a PyTorch module"
            )
        return model

    @property
    def is_pytorch(self) -> bool:
        return _is_torch_model(self.model)

    @property
    def entry_name(self) -> str | None:
        """The function to call, or None if the file defines `calls`."""
        if self.defines_function("calls"):
            return None
        return str(self._namespace.get("entry", _DEFAULT_ENTRY_NAME))

    def defines_name(self, name: str) -> bool:
        """Return whether the file has the top-level `name`."""
        return name in self._namespace

    def defines_function(self, name: str) -> bool:
        """Return whether `name` is a function. A file may use `calls` or `weights` for a plain variable."""
        return inspect.isfunction(self._namespace.get(name))

    def evaluate_name(self, name: str, /, *arguments: object, **extra_arguments: object) -> Any:
        """Return the value of the top-level `name`, or None. If it is a function, return its result.

        After `arguments`, a function gets the dims, params, `target` and `extra_arguments` that it names.
        """
        value = self._namespace.get(name)
        if not callable(value) or isinstance(value, tvm.runtime.Object) or _is_torch_model(value):
            return value
        keyword_arguments = {}
        if inspect.isfunction(value) or inspect.isclass(value):
            available_arguments = self._available_arguments | extra_arguments
            for parameter_name in list(inspect.signature(value).parameters)[len(arguments) :]:
                if parameter_name in available_arguments:
                    keyword_arguments[parameter_name] = available_arguments[parameter_name]
        with attribute_errors(self._context):
            return value(*arguments, **keyword_arguments)

    def get_module(self) -> Any:
        """Return the IRModule to compile, which has every function that the workload calls."""
        if self.is_pytorch:
            return self._convert_torch_model()
        function_names = self.list_functions()
        if self.entry_name and self.entry_name not in function_names:
            if function_names:
                advice = f"set `entry` to one of: {', '.join(function_names)}"
            else:
                advice = "add one, with R.call_tir"
            raise InvalidInputError(f"the module has no Relax function {self.entry_name!r}; {advice}")
        for call_name in self._workload.calls:
            if call_name not in function_names:
                raise InvalidInputError(
                    f"`calls` yields {call_name!r}, which is no Relax function of the module"
                )
        return self.model

    def list_functions(self) -> list[str]:
        """Return the names of the IRModule's Relax functions."""
        return [
            variable.name_hint
            for variable, function in self.model.functions_items()
            if isinstance(function, relax.Function)
        ]

    def has_registered_functions(self) -> bool:
        """Return whether the file has registered global functions with TVM, which its artifact may call."""
        return _count_global_functions() > self._initial_function_count

    def get_passes(self) -> list[Callable[[Any], Any]]:
        """Return the file's `passes`, each wrapped so that its errors are attributed."""
        passes = self.evaluate_name("passes") or []
        if not isinstance(passes, list | tuple) or not all(callable(step) for step in passes):
            raise InvalidInputError("`passes` must be a list of TVM passes")
        return [functools.partial(self._apply_pass, step) for step in passes]

    def create_call_generator(self, *, vm: object, weights: object, device: object) -> Any:
        """Start the file's generator `calls` anew."""
        return self.evaluate_name("calls", vm=vm, weights=weights, device=device)

    def get_torch_inputs(self) -> TorchInputs:
        """Return a PyTorch model's inputs: from the user's NumPy file, from `inputs`, or saved with it."""
        from tvmci_worker.runner.workloads import torch_models

        if blob_names.INPUTS in self._context.blobs:
            return torch_models.read_inputs(self.model, self._context.blobs[blob_names.INPUTS])
        return torch_models.get_example_inputs(self.model, self.evaluate_name("inputs"))

    def _convert_torch_model(self) -> Any:
        from tvmci_worker.runner.workloads import torch_models

        if self.entry_name != _DEFAULT_ENTRY_NAME or self.defines_function("weights"):
            raise InvalidInputError(
                "`calls`, `weights` and `entry` are for an IRModule, and `module` is PyTorch's"
            )
        inputs = None if self._workload.kind is WorkloadKind.PT2 else self.get_torch_inputs()
        return torch_models.convert_to_relax(self.model, inputs, self.evaluate_name("dynamic_shapes"))

    def _apply_pass(self, step: Callable[[Any], Any], module: Any) -> Any:
        with attribute_errors(self._context):
            return step(module)


def _count_global_functions() -> int:
    return len(tvm_ffi.registry.list_global_func_names())


def _is_torch_model(value: object) -> bool:
    torch = sys.modules.get("torch")  # without it, `value` cannot be PyTorch's
    return torch is not None and isinstance(value, torch.nn.Module | torch.export.ExportedProgram)


def _load_pt2_file(context: TaskContext, workload: WorkloadDescription) -> Any:
    if not importlib.util.find_spec("torch"):
        raise TaskFailedError(Status.UNSCHEDULABLE, MISSING_TORCH_MESSAGE)
    from tvmci_worker.runner.workloads import torch_models

    return torch_models.load_exported_program(context.get_workload_file(workload.main))


def _run_python_file(context: TaskContext, workload: WorkloadDescription) -> dict[str, Any]:
    """Run the workload's main file in its staged directory, and return its globals."""
    main_path = context.stage_workload(workload)
    os.chdir(main_path.parent)
    sys.path.insert(0, str(main_path.parent))
    _unload_shadowing_modules(main_path.parent, context.scratch_directory)
    _seed_random_generators(workload.seed)

    spec = importlib.util.spec_from_file_location(_MODULE_NAME, main_path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[_MODULE_NAME] = module
    namespace = vars(module)
    namespace.update(get_script_namespaces())
    watch_file_reads(context)
    with attribute_errors(context):
        spec.loader.exec_module(module)
    return namespace


def _unload_shadowing_modules(workload_directory: Path, scratch_directory: Path) -> None:
    """Unload each module of the pipeline, such as `utils`, for which the workload has a different file."""
    for workload_path in workload_directory.glob("*.py"):
        loaded_file = getattr(sys.modules.get(workload_path.stem), "__file__", None)
        if not loaded_file or not Path(loaded_file).is_relative_to(scratch_directory):
            continue
        if Path(loaded_file).read_bytes() != workload_path.read_bytes():
            del sys.modules[workload_path.stem]


def _seed_random_generators(seed: int) -> None:
    """Make the file deterministic. It runs for its inputs and again for its module, with the same weights."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # TVM has imported it, if it is installed
        torch.default_generator.manual_seed(seed)

    create_generator = np.random.default_rng
    seed_sequence = np.random.SeedSequence(seed)

    def create_seeded_generator(seed: Any = None) -> np.random.Generator:
        return create_generator(seed_sequence.spawn(1)[0] if seed is None else seed)

    np.random.default_rng = create_seeded_generator
