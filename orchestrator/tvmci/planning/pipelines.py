"""Defines the built-in pipelines, looks up a pipeline by name, and hashes the files that it needs."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from tvmci.common.errors import suggest_name
from tvmci.model.job import Pipeline
from tvmci.planning.python_scanning import find_dependencies
from tvmci.planning.workload_files import compute_file_digest, find_matching_files
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject

_EXEC_MODES: dict[str, Literal["bytecode", "compiled"]] = {"bytecode": "bytecode", "compiled": "compiled"}
_DATABASE_FILE_NAMES = ("database_workload.json", "database_tuning_record.json")
_FUSION_PASSES = ("LegalizeOps", "AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR")
# What TVM's static_shape_tuning runs before it tunes. Only these passes give the kernels that it tuned.
_TUNING_PASSES = ("DecomposeOpsForInference", "CanonicalizeBindings", *_FUSION_PASSES)


def _create_steps(*pass_names: str) -> list[JsonObject]:
    return [{"name": name} for name in pass_names]


DEFAULT_PIPELINE = Pipeline("default")
BUILTIN_PIPELINES = {
    "default": DEFAULT_PIPELINE,
    "fused": Pipeline("fused", passes=_create_steps("DispatchSampling", "DispatchSortScan", *_FUSION_PASSES)),
    "nhwc": Pipeline(
        "nhwc",
        passes=[
            {"name": "ConvertLayout", "desired_layouts": {"relax.nn.conv2d": ["NHWC", "OHWI"]}},
            {"name": "FoldConstant"},
        ],
    ),
}


def find_pipeline(name: str, suite_pipelines: Mapping[str, Pipeline], base_directory: Path) -> Pipeline:
    """Return the pipeline called `name`, without reading its files.

    `name` is built in, one of `suite_pipelines`, or a function as `FILE.py:NAME` or `MODULE:NAME`, relative
    to `base_directory`. A final `:compiled` or `:bytecode` sets the mode. Raises `UsageError` otherwise.
    """
    named_pipelines = {**BUILTIN_PIPELINES, **suite_pipelines}
    prefix, _, suffix = name.rpartition(":")
    if prefix and suffix in _EXEC_MODES:
        pipeline = find_pipeline(prefix, suite_pipelines, base_directory)
        if pipeline.exec_mode == suffix:
            return pipeline
        return replace(pipeline, name=name, exec_mode=_EXEC_MODES[suffix])
    if prefix in named_pipelines:
        raise UsageError(f"pipeline {name!r}: the exec_mode after the colon is bytecode or compiled")
    if prefix:
        return Pipeline(name, function=name, directory=os.path.abspath(base_directory))
    if name in named_pipelines:
        return named_pipelines[name]
    if name.endswith(".py"):
        raise UsageError(f"there is no pipeline {name!r}; name its function, as in {name}:NAME")
    raise UsageError(f"there is no pipeline {name!r}{suggest_name(name, named_pipelines)}")


def read_pipeline(pipeline: Pipeline) -> Pipeline:
    """Return `pipeline` with its files hashed, and with a definition that is independent of their location.

    Raises `UsageError` if its keys contradict each other or a file is unreadable.
    """
    if pipeline.args and not pipeline.function:
        raise UsageError(f"pipeline {pipeline.name!r} has `args` and no `function`")
    if (pipeline.database or pipeline.dlight) and not (pipeline.passes or pipeline.function):
        pipeline = replace(pipeline, passes=_create_steps(*_TUNING_PASSES))
    if not pipeline.directory or not (pipeline.runs_python or pipeline.database):
        return replace(pipeline, directory=None)

    directory = Path(pipeline.directory)
    try:
        pipeline = _normalize_paths(pipeline, directory)
        file_paths = _find_pipeline_files(pipeline, directory)
        root_directory = os.path.commonpath([directory, *map(os.path.dirname, file_paths)])
        paths = {f"pipeline/{os.path.relpath(path, root_directory)}": path for path in sorted(file_paths)}
        digests = {blob_name: compute_file_digest(path) for blob_name, path in paths.items()}
    except OSError as error:
        raise UsageError(
            f"pipeline {pipeline.name!r}: cannot read {error.filename}: {error.strerror}"
        ) from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"pipeline {pipeline.name!r}: {error}") from None
    return replace(
        pipeline, directory=os.path.relpath(directory, root_directory), digests=digests, paths=paths
    )


def _normalize_paths(pipeline: Pipeline, directory: Path) -> Pipeline:
    """Make the paths in `imports`, `function` and `database` relative to `directory`."""

    def normalize_path(path: str) -> str:
        return os.path.relpath(directory / os.path.expanduser(path), directory)

    def normalize_module(module: str) -> str:
        return normalize_path(module) if module.endswith(".py") else module

    if pipeline.imports:
        pipeline = replace(pipeline, imports=[normalize_module(module) for module in pipeline.imports])
    if pipeline.function:
        module, _, function_name = pipeline.function.rpartition(":")
        pipeline = replace(pipeline, function=f"{normalize_module(module)}:{function_name}")
    if pipeline.database:
        pipeline = replace(pipeline, database=normalize_path(pipeline.database))
    return pipeline


def _find_pipeline_files(pipeline: Pipeline, directory: Path) -> set[str]:
    modules = list(pipeline.imports or ())
    if pipeline.function:
        modules.append(pipeline.function.rpartition(":")[0])
    paths = set()
    for module in modules:
        paths |= _find_module_files(module, directory)
    if pipeline.database:
        paths.update(os.path.abspath(directory / pipeline.database / name) for name in _DATABASE_FILE_NAMES)
    for pattern in pipeline.files or ():
        paths.update(find_matching_files(pattern, directory))
    return paths


def _find_module_files(module: str, directory: Path) -> set[str]:
    """Return the files of `module`, a path or a dotted name. A name not in `directory` is the toolchain's."""
    if module.endswith(".py"):
        return find_dependencies(os.path.abspath(directory / module))
    top_level_path = directory / module.partition(".")[0]
    if (top_level_path / "__init__.py").exists():
        return set(find_matching_files(top_level_path.name, directory))
    if os.path.exists(f"{top_level_path}.py"):
        return find_dependencies(f"{top_level_path}.py")
    return set()
