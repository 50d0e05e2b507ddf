"""Turns a pipeline's description into TVM's passes and applies them. See docs/pipelines.md."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm
from tvm import relax

from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain_tasks import PassContextOptions
from tvmci_worker.protocol.workload import PipelineDescription
from tvmci_worker.runner.compat.modules import import_dlight, import_meta_schedule
from tvmci_worker.runner.context import TaskContext
from tvmci_worker.runner.failures import InvalidInputError, blame, describe_exception
from tvmci_worker.runner.pass_instruments import APPLY_DATABASE_PASS, PassRecorder, PassSkipper
from tvmci_worker.runner.workloads.user_code import attribute_errors, watch_file_reads

_DEFAULT_OPT_LEVEL = 2
_DATABASE_FILE_NAMES = ("database_workload.json", "database_tuning_record.json")
_PASS_NOUN = "pass of tvm.relax.transform"
_RULE_NOUN = "rule of dlight"

_Factories = dict[str, Callable[..., Any]]


def check_skipped_passes(names: list[str]) -> None:
    """Raise `InvalidInputError` if one of `names` is no Relax pass.

    This is only for names that a user typed: a diagnosis also skips passes that it saw and TVM does not list.
    """
    for name in names:
        is_tir_pass = "." in name  # such as tirx.VectorizeLoop; TVM does not list these
        if not is_tir_pass and name not in _list_pass_factories():
            raise _create_unknown_name_error(name, _PASS_NOUN, _list_pass_factories())


def import_pipeline_modules(context: TaskContext, pipeline: PipelineDescription) -> Path:
    """Stage the pipeline's files and import its `imports`. Return the directory that its paths start from."""
    directory = context.stage_pipeline() / pipeline.directory
    directory.mkdir(parents=True, exist_ok=True)
    if pipeline.imports or pipeline.function:
        watch_file_reads(context)
        sys.path.insert(0, str(directory))
    for module_name in pipeline.imports or ():
        _import_user_module(context, directory, module_name)
    return directory


class Lowering:
    """A pipeline that has been checked against this TVM, and can be applied to a module.

    The constructor raises `TaskFailedError` if the pipeline is invalid. Call `apply_passes` and TVM's own
    build inside `enter_pass_context`.

    Attributes:
        pass_names: `PassReport.passes`. It grows as passes run, so it is valid after a failure too.
        kernels: `PassReport.kernels`, likewise.
    """

    def __init__(self, context: TaskContext, pipeline: PipelineDescription) -> None:
        self._context = context
        self._pipeline = pipeline
        self.pass_names: list[str] = []
        self.kernels: dict[str, list[str]] = {}

        self._directory = import_pipeline_modules(context, pipeline)
        self._pass_factories = _list_pass_factories() if pipeline.passes else {}
        self._check_passes()
        self._rules = []
        if pipeline.dlight:
            self._rules = _create_steps(pipeline.dlight, _list_rule_factories(), _RULE_NOUN)
        self._function = self._find_function(pipeline.function) if pipeline.function else None
        self.pass_context_options = PassContextOptions(
            opt_level=_DEFAULT_OPT_LEVEL if pipeline.opt_level is None else pipeline.opt_level,
            config=_flatten_config(pipeline.config),
        )
        with blame(Status.INVALID, "config: "):
            self._create_pass_context(instruments=[])

    @contextlib.contextmanager
    def enter_pass_context(self, instruments: list[Any]) -> Iterator[None]:
        """Activate the pipeline's tuning database and `PassContext`, with the additional `instruments`."""
        own_instruments: list[Any] = [PassRecorder(self.pass_names, self.kernels)]
        if self._pipeline.skip:
            own_instruments.append(PassSkipper(self._pipeline.skip))
        with self._open_database(), self._create_pass_context(own_instruments + instruments):
            try:
                yield
            finally:
                if APPLY_DATABASE_PASS in self.pass_names and not self._pipeline.database:
                    self._context.is_reusable = False  # TVM found a database that no cache key covers

    def apply_passes(self, module: Any, target: Any) -> Any:
        """Apply all that precedes TVM's default pipeline: passes, function, database and dlight's rules."""
        # The passes are created again, since some of them capture the target that is now current.
        for tvm_pass in self._create_passes():
            module = tvm_pass(module)
        if self._function:
            os.chdir(self._directory)
            with attribute_errors(self._context):
                module = self._apply_function(self._function, module, target)
        if self._pipeline.database and APPLY_DATABASE_PASS not in self.pass_names:
            module = relax.transform.MetaScheduleApplyDatabase()(module)
        if self._rules:
            module = import_dlight().ApplyDefaultSchedule(*self._rules)(module)
        return module

    def _create_passes(self) -> list[Any]:
        return _create_steps(self._pipeline.passes, self._pass_factories, _PASS_NOUN)

    def _check_passes(self) -> None:
        with tvm.target.Target("llvm"):  # some passes cannot be created without a current target
            tvm_passes = self._create_passes()
        for step, tvm_pass in zip(self._pipeline.passes, tvm_passes, strict=True):
            if not isinstance(tvm_pass, tvm.transform.Pass):
                raise InvalidInputError(f"{step['name']} is not a pass")

    def _find_function(self, reference: str) -> Any:
        module_name, _, function_name = reference.rpartition(":")
        namespace = vars(_import_user_module(self._context, self._directory, module_name))
        function = namespace.get(function_name)
        if not callable(function):
            callable_names = [name for name, value in namespace.items() if callable(value)]
            raise _create_unknown_name_error(function_name, f"function of {module_name}", callable_names)
        return function

    def _create_pass_context(self, instruments: list[Any]) -> Any:
        options = self.pass_context_options
        return tvm.transform.PassContext(
            opt_level=options.opt_level, config=options.config, instruments=instruments
        )

    def _open_database(self) -> Any:
        """Return a context manager that makes the pipeline's tuning database current, if it has one."""
        if not self._pipeline.database:
            return contextlib.nullcontext()
        paths = [self._directory / self._pipeline.database / name for name in _DATABASE_FILE_NAMES]
        with blame(Status.ERROR, "this TVM cannot read the tuning database: "):
            for path in paths:  # TVM fails on the blank line that an editor leaves
                lines = path.read_text("utf-8-sig").split("\n")
                path.write_text("".join(f"{line}\n" for line in lines if line.strip()))
            return import_meta_schedule().database.JSONDatabase(*map(str, paths))

    def _apply_function(self, function: Any, module: Any, target: Any) -> Any:
        for step in self._get_function_steps(function, target):
            module = step(module) if callable(step) else None
            if not isinstance(module, tvm.IRModule):
                raise InvalidInputError(
                    f"{self._pipeline.function} must give passes, or take `mod` and give an IRModule"
                )
        return module

    def _get_function_steps(self, function: Any, target: Any) -> list[Any]:
        """Return `function` as steps. It is a pass, maps a module to a module, or returns passes."""
        if isinstance(function, tvm.transform.Pass):
            return [function]
        parameter_names = list(inspect.signature(function).parameters)
        arguments = dict(self._pipeline.args)
        if "target" in parameter_names:
            arguments.setdefault("target", target)
        if parameter_names and parameter_names[0] in ("mod", "module"):
            return [functools.partial(function, **arguments)]
        steps = function(**arguments)
        return list(steps) if isinstance(steps, list | tuple) else [steps]


def _import_user_module(context: TaskContext, directory: Path, name: str) -> ModuleType:
    """Import `name`, which is a module's name or a file's path relative to `directory`."""
    if name.endswith(".py"):
        sys.path.insert(0, os.path.abspath((directory / name).parent))
        name = Path(name).stem
    with attribute_errors(context):
        return importlib.import_module(name)


def _list_pass_factories() -> _Factories:
    factories = {name: getattr(relax.transform, name) for name in dir(relax.transform) if name[0].isupper()}
    for name in dir(relax.backend):
        if name.startswith("Dispatch"):
            factories[name] = getattr(relax.backend, name)
    return factories


def _list_rule_factories() -> _Factories:
    """Return dlight's rule classes, by names such as `gpu.Matmul`."""
    dlight = import_dlight()
    return {
        f"{family_name}.{rule_name}": rule_class
        for family_name, family in inspect.getmembers(dlight, inspect.ismodule)
        for rule_name, rule_class in inspect.getmembers(family, inspect.isclass)
        if issubclass(rule_class, dlight.ScheduleRule)
    }


def _create_steps(steps: list[JsonObject], factories: _Factories, noun: str) -> list[Any]:
    """Call the factory that each step names, with the step's other keys as arguments."""
    instances = []
    for step in steps:
        arguments = dict(step)
        name = arguments.pop("name")
        if name not in factories:
            raise _create_unknown_name_error(name, noun, factories)
        try:
            instances.append(factories[name](**arguments))
        except Exception as error:
            raise InvalidInputError(f"cannot make {name}: {describe_exception(error)}") from None
    return instances


def _flatten_config(table: JsonObject, prefix: str = "") -> JsonObject:
    """Return the options of `table` by their full names. TOML nests a dotted key that has no quotes."""
    if not table:
        return {}
    known_names = [str(name) for name in tvm.transform.PassContext.list_configs()]
    config = {}
    for key, value in table.items():
        name = prefix + key
        if name in known_names:
            config[name] = value
        elif isinstance(value, dict) and value:
            config.update(_flatten_config(value, prefix=f"{name}."))
        else:
            raise _create_unknown_name_error(name, "option of PassContext", known_names)
    return config


def _create_unknown_name_error(name: str, noun: str, known_names: Iterable[str]) -> InvalidInputError:
    matches = difflib.get_close_matches(name, list(known_names), n=1, cutoff=0)
    suggestion = f"; the nearest is {matches[0]!r}" if matches else ""
    return InvalidInputError(f"{name!r} is no {noun}{suggestion}")
