"""Chooses the targets and pipelines of each workload, and collects their definitions for the run."""

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from tvmci.common.errors import suggest_name
from tvmci.model.comparison import ComparisonKind
from tvmci.model.job import Pipeline
from tvmci.model.side import BySide, Side
from tvmci.planning.pipelines import DEFAULT_PIPELINE, find_pipeline, read_pipeline
from tvmci.planning.request import PlanRequest
from tvmci.planning.scope import Scope
from tvmci.store.stored_forms import get_pipeline_definition
from tvmci_worker.host.trackers import parse_address
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint
from tvmci_worker.protocol.resources import Board
from tvmci_worker.protocol.target_parser import TargetSpec, parse_target

_DEFAULT_TARGET = "llvm"


@dataclass(frozen=True)
class JobMatrix:
    """The targets and pipelines of one workload, which gets a job for each combination."""

    target_keys: list[str]
    pipeline_names: list[str]

    @property
    def size(self) -> int:
        return len(self.target_keys) * len(self.pipeline_names)


class JobMatrixBuilder:
    """Builds the matrix of each scope, and collects the targets, pipelines and boards that they refer to.

    Its methods raise `UsageError` for an unknown name, and for one that two suites define differently.
    """

    def __init__(self, request: PlanRequest, root_scope: Scope) -> None:
        self._request = request
        self._root_scope = root_scope
        self._matrices: dict[Scope, JobMatrix] = {}
        self._targets: dict[str, TargetSpec] = {}
        self._pipelines: dict[str, Pipeline] = {}
        self.boards: dict[str, Board] = {}

    def get_matrix(self, scope: Scope) -> JobMatrix:
        """Return the matrix of the workloads in `scope`. In a comparison, it is that of the base side."""
        if scope not in self._matrices:
            self._matrices[scope] = self._build_matrix(scope)
        return self._matrices[scope]

    def add_compared_targets(self) -> BySide[str] | None:
        """Return the keys of the two sides, if the run compares targets. They apply to every workload."""
        names = self._get_compared_names(ComparisonKind.TARGET)
        if names is None:
            return None
        scope = self._root_scope
        return names.map_values(lambda name: self._add_target(scope.find_target(name), scope))

    def add_compared_pipelines(self) -> BySide[str] | None:
        """Return the names of the two sides, if the run compares pipelines. They apply to every workload."""
        names = self._get_compared_names(ComparisonKind.PIPELINE)
        if names is None:
            return None
        suite_pipelines = self._root_scope.pipelines
        return names.map_values(lambda name: self._add_pipeline(find_pipeline(name, suite_pipelines, Path())))

    def get_targets(self) -> dict[str, TargetSpec]:
        """Return the collected targets by key, with the request's `is_build_only` applied."""
        if not self._request.is_build_only:
            return dict(self._targets)
        return {key: replace(target, is_build_only=True) for key, target in self._targets.items()}

    def read_pipelines(self) -> dict[str, Pipeline]:
        """Return the collected pipelines by name, with their files hashed."""
        return {name: read_pipeline(pipeline) for name, pipeline in self._pipelines.items()}

    def _get_compared_names(self, kind: ComparisonKind) -> BySide[str] | None:
        comparison = self._request.comparison
        if comparison is None or comparison.kind is not kind:
            return None
        return BySide(base=comparison.base, head=comparison.head)

    def _build_matrix(self, scope: Scope) -> JobMatrix:
        targets = self._select_targets(scope)
        pipelines = self._select_pipelines(scope)
        compared_keys = self.add_compared_targets()
        if compared_keys:
            target_keys = [compared_keys[Side.BASE]]
        else:
            target_keys = [self._add_target(target, scope) for target in targets]
        compared_names = self.add_compared_pipelines()
        if compared_names:
            pipeline_names = [compared_names[Side.BASE]]
        else:
            pipeline_names = [self._add_pipeline(pipeline) for pipeline in pipelines]
        return JobMatrix(target_keys, pipeline_names)

    def _select_targets(self, scope: Scope) -> list[TargetSpec]:
        if not self._request.targets:
            return scope.options.targets or [parse_target(_DEFAULT_TARGET, _DEFAULT_TARGET)]
        requested = [(name, scope.find_target(name)) for name in self._request.targets]
        return _filter_by_entry(requested, set(scope.targets), scope.entry_options.targets)

    def _select_pipelines(self, scope: Scope) -> list[Pipeline]:
        if not self._request.pipelines:
            return scope.options.pipelines or [DEFAULT_PIPELINE]
        requested = [(name, find_pipeline(name, scope.pipelines, Path())) for name in self._request.pipelines]
        return _filter_by_entry(requested, set(scope.pipelines), scope.entry_options.pipelines)

    def _add_target(self, target: TargetSpec, scope: Scope) -> str:
        if name := target.board_name:
            board = scope.boards.get(name) or _parse_unnamed_board(name, target.label, scope)
            if self.boards.setdefault(name, board) != board:
                raise UsageError(f"two suites define the board {name!r} differently")
        # The nightly finds an interrupted run by a digest that covers this key, so its value must not change.
        key = compute_fingerprint(json.dumps(target.tree), target.is_build_only, target.board_name)[:12]
        self._targets[key] = target
        return key

    def _add_pipeline(self, pipeline: Pipeline) -> str:
        first_pipeline = self._pipelines.setdefault(pipeline.name, pipeline)
        if first_pipeline != pipeline:  # it may still be a copy in another directory
            first_definition = get_pipeline_definition(read_pipeline(first_pipeline))
            if first_definition != get_pipeline_definition(read_pipeline(pipeline)):
                raise UsageError(f"two suites define the pipeline {pipeline.name!r} differently")
        return pipeline.name


def _filter_by_entry[T](
    requested: list[tuple[str, T]], suite_names: set[str], entry_values: list[T] | None
) -> list[T]:
    """Return the values of the `requested` names that apply to a suite entry with `entry_values`.

    A name that the suite defines applies only to the entries that list it. Any other applies to all of them.
    """
    return [
        value
        for name, value in requested
        if entry_values is None or name not in suite_names or value in entry_values
    ]


def _parse_unnamed_board(board_name: str, target_label: str, scope: Scope) -> Board:
    """Parse `board_name` as KEY@HOST:PORT."""
    key, _, tracker = board_name.rpartition("@")
    if key.split() == [key]:  # neither empty nor with whitespace
        with contextlib.suppress(ValueError):
            parse_address(tracker)
            return Board(tracker=tracker, key=key)
    raise UsageError(
        f"target {target_label!r}: the board {board_name!r} is neither KEY@HOST:PORT "
        f"nor in the suite's [boards]{suggest_name(board_name, scope.boards, list_all=False)}"
    )
