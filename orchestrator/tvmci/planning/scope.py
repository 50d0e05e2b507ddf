"""Accumulates what nested suite files, their entries and the caller say about a workload."""

import functools
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvmci.model.job import Pipeline
from tvmci.planning.known_failures import KnownStatuses
from tvmci.planning.pipelines import find_pipeline
from tvmci.planning.request import WorkloadOverrides
from tvmci.planning.workload_files import find_matching_files
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Board
from tvmci_worker.protocol.target_parser import TargetSpec, parse_target

if TYPE_CHECKING:
    from tvmci.planning.suite_file import BoardTable, JobKeysTable, PipelineTable, Suite, WorkloadTable


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions(WorkloadOverrides):
    """All the options of a workload, including those that only a suite file can set. None means unset."""

    name: str | None = None
    targets: list[TargetSpec] | None = None
    pipelines: list[Pipeline] | None = None
    seed: int | None = None
    is_symbolic: bool | None = None
    params: dict[str, list[Any]] | None = None  # the values to run, by parameter
    extra_paths: list[str] | None = None  # the suite's `files`
    expected_path: str | None = None

    def apply_overrides(self, overrides: WorkloadOverrides) -> WorkloadOptions:
        """Return a copy in which each option that `overrides` sets has that value."""
        values = {option.name: getattr(overrides, option.name) for option in fields(overrides)}
        return replace(self, **{name: value for name, value in values.items() if value is not None})


@dataclass(frozen=True, eq=False, kw_only=True)
class Scope:
    """The definitions and options in effect at one point of discovery.

    An inner suite's definitions and `default_options` override an outer suite's. `entry_options` override all
    defaults, and there the outermost wins: the caller, then an outer entry, then an inner one. Scopes compare
    by identity, so workloads with equal scopes come from the same entry.
    """

    known_statuses: KnownStatuses
    project_suite_path: Path | None  # resolved; its known failures are in `known_statuses` from the start
    entry_options: WorkloadOptions
    default_options: WorkloadOptions = field(default_factory=WorkloadOptions)
    targets: dict[str, TargetSpec] = field(default_factory=dict)  # by name, as are the next two
    pipelines: dict[str, Pipeline] = field(default_factory=dict)
    boards: dict[str, Board] = field(default_factory=dict)
    open_suite_paths: tuple[Path, ...] = ()  # resolved; the suites that are being walked, outermost first

    @functools.cached_property
    def options(self) -> WorkloadOptions:
        """The options that apply to a workload in this scope."""
        return self.default_options.apply_overrides(self.entry_options)

    def find_target(self, value: Any) -> TargetSpec:
        """Return the target that a suite defines under the name `value`, or else parse `value`."""
        if isinstance(value, str) and value in self.targets:
            return self.targets[value]
        return parse_target(value, str(value))

    def enter_suite(self, suite: Suite, suite_path: Path) -> Scope:
        """Return the scope inside `suite`. Raises `UsageError` if one of its targets is malformed."""
        directory = os.path.abspath(suite_path.parent)
        targets = _parse_suite_targets(suite, suite_path)
        pipelines = {
            name: _create_pipeline(name, table, directory) for name, table in suite.pipelines.items()
        }
        boards = {name: _create_board(name, table, directory) for name, table in suite.boards.items()}
        suite_options = replace(
            _read_job_keys(suite),
            targets=list(targets.values()) or None,
            pipelines=list(pipelines.values()) or None,
        )
        return replace(
            self,
            targets=self.targets | targets,
            pipelines=self.pipelines | pipelines,
            boards=self.boards | boards,
            default_options=self.default_options.apply_overrides(suite_options),
        )

    def enter_entry(self, table: WorkloadTable, suite_directory: Path) -> Scope:
        """Return the scope of one [[workloads]] entry. Raises `UsageError` for what it names wrongly."""
        targets = [self.find_target(value) for value in table.targets or ()]
        pipelines = [find_pipeline(name, self.pipelines, suite_directory) for name in table.pipelines or ()]
        inputs_path = _find_first_file(table.inputs, suite_directory)
        expected_path = _find_first_file(table.expected, suite_directory)
        extra_paths = [
            path for pattern in table.files or () for path in find_matching_files(pattern, suite_directory)
        ]
        table_options = replace(
            _read_job_keys(table),
            name=table.name,
            targets=targets or None,
            pipelines=pipelines or None,
            dims=table.dims,
            is_symbolic=table.symbolic,
            params=table.params,
            inputs_path=inputs_path,
            expected_path=expected_path,
            extra_paths=extra_paths or None,
        )
        return replace(self, entry_options=table_options.apply_overrides(self.entry_options))


def _read_job_keys(table: JobKeysTable) -> WorkloadOptions:
    return WorkloadOptions(
        timeout_s=table.timeout,
        memory_bytes=table.memory,
        worker_memory_bytes=table.worker_memory,
        worker_labels=table.worker_labels,
        thread_count=table.threads,
        should_measure=table.measure,
        rtol=table.rtol,
        atol=table.atol,
        seed=table.seed,
    )


def _find_first_file(pattern: str | None, suite_directory: Path) -> str | None:
    return None if pattern is None else find_matching_files(pattern, suite_directory)[0]


def _parse_suite_targets(suite: Suite, suite_path: Path) -> dict[str, TargetSpec]:
    try:
        targets = {name: parse_target(value, name) for name, value in suite.targets.items()}
    except UsageError as error:
        raise UsageError(f"{suite_path}: {error}") from None
    for name, target in targets.items():
        # In TOML, a top-level key that is written after the heading [targets] belongs to that table.
        if name in type(suite).model_fields and not isinstance(target.tree, dict):
            raise UsageError(f"{suite_path}: {name} is under [targets]; move it above the first [heading]")
    return targets


def _create_pipeline(name: str, table: PipelineTable, suite_directory: str) -> Pipeline:
    return Pipeline(
        name=name,
        passes=table.passes,
        skip=table.skip,
        then_default=table.then_default,
        exec_mode=table.exec_mode,
        imports=table.imports,
        function=table.function,
        args=table.args,
        opt_level=table.opt_level,
        config=table.config,
        database=table.database,
        dlight=table.dlight,
        files=table.files,
        directory=suite_directory,
    )


def _create_board(name: str, table: BoardTable, suite_directory: str) -> Board:
    return Board(
        tracker=table.tracker,
        key=table.key or name,
        linker=_make_program_absolute(table.linker, suite_directory),
        deploy=_make_program_absolute(table.deploy, suite_directory),
    )


def _make_program_absolute(command: list[str], suite_directory: str) -> list[str]:
    """Make the first word of `command` absolute if it is a path, and not a name to look up in PATH."""
    if not command or "/" not in command[0]:
        return command
    program_path = os.path.abspath(os.path.join(suite_directory, os.path.expanduser(command[0])))
    return [program_path, *command[1:]]
