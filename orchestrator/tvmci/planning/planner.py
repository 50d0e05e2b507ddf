"""Reads the suite files and workloads that a `PlanRequest` names, and describes the run as a `RunSpec`."""

import logging
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tvmci.common.errors import suggest_name
from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci.model.job import JobKind, JobSettings
from tvmci.model.pytest_project import PytestProject
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainSource, ToolchainSpec
from tvmci.planning import known_failures
from tvmci.planning.discovery import discover_workloads
from tvmci.planning.job_matrix import JobMatrixBuilder
from tvmci.planning.known_failures import KnownStatuses
from tvmci.planning.limits import DEFAULT_TIMEOUT_S, MAX_JOB_COUNT
from tvmci.planning.name_patterns import matches_pattern
from tvmci.planning.pytest_project import create_pytest_project, find_root_directory
from tvmci.planning.request import PlanRequest
from tvmci.planning.run_spec import KnownFailure, RunSpec, WorkloadEntry
from tvmci.planning.scope import Scope, WorkloadOptions
from tvmci.planning.suite_paths import (
    SUITE_FILE_NAME,
    find_project_suite,
    get_known_failures_path,
    load_suite,
)
from tvmci.planning.toolchains import choose_toolchain, create_source
from tvmci.planning.variants import Variant, expand_variants
from tvmci.planning.workload_files import CaseTolerances
from tvmci.planning.workload_reader import WorkloadReader
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.resources import Limits
from tvmci_worker.protocol.target_parser import TargetSpec

_logger = logging.getLogger(__name__)

_MAX_SUGGESTION_CANDIDATES = 5_000  # the search for a close name is slow


class Planner:
    """Plans a run in two steps, so that its toolchains can start while its workloads are read.

    The constructor reads only the project's suite file and known failures, which decide `toolchain_specs`.
    `read_spec` reads the rest. Both raise `UsageError` for a mistake in the request or in a file.
    """

    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        self._suite_path = find_project_suite(request.paths)
        if not (self._suite_path or request.paths or request.is_tests_only):
            raise UsageError("there is no tvmci.toml here; name a model, or try `tvmci run builtin:smoke`")
        self._suite = load_suite(self._suite_path) if self._suite_path else None
        self._known_failures_path = self._choose_known_failures_path()
        self._root_scope = self._create_root_scope()
        self.toolchain_specs = self._choose_toolchains()

    def create_sources(self) -> BySide[ToolchainSource]:
        """Return the toolchain of each side, with the values that it takes from the current environment."""
        return self.toolchain_specs.map_values(create_source)

    def read_spec(self) -> RunSpec:
        """Discover and hash the workloads. This blocks, and may be called from any thread."""
        request = self._request
        project = self._create_pytest_project()
        variants = self._select_variants(has_tests=project is not None)
        matrix_builder = JobMatrixBuilder(request, self._root_scope)
        job_count = self._count_jobs(variants, matrix_builder)
        entries = self._read_entries(variants, matrix_builder)
        compared_targets = matrix_builder.add_compared_targets()
        compared_pipelines = matrix_builder.add_compared_pipelines()
        targets = matrix_builder.get_targets()

        known_statuses = self._root_scope.known_statuses
        known_targets = {key.target for key in known_statuses if key.kind is JobKind.WORKLOAD}
        known_test_statuses = {
            key.workload: status for key, status in known_statuses.items() if key.kind is JobKind.TEST
        }
        return RunSpec(
            title=self._get_title(),
            entries=entries,
            targets=targets,
            pipelines=matrix_builder.read_pipelines(),
            known_failures_path=str(self._known_failures_path),
            job_count=job_count,
            label=request.label,
            repeat_command=request.repeat_command,
            comparison=self._get_stored_comparison(),
            head_target_key=compared_targets.head if compared_targets else None,
            head_pipeline_name=compared_pipelines.head if compared_pipelines else None,
            project=project,
            known_test_statuses=known_test_statuses,
            boards=matrix_builder.boards,
            target_hints=self._create_target_hints(list(targets.values())),
            suspect_headings=sorted(known_targets.intersection(self._root_scope.targets)),
        )

    @property
    def _compares_toolchains(self) -> bool:
        comparison = self._request.comparison
        return comparison is not None and comparison.kind is ComparisonKind.TOOLCHAIN

    def _choose_known_failures_path(self) -> Path:
        request = self._request
        if request.known_failures_path:
            path = request.known_failures_path
        elif self._suite and self._suite_path:
            path = get_known_failures_path(self._suite, self._suite_path)
        elif request.is_tests_only:
            path = find_root_directory(Path.cwd(), []) / known_failures.DEFAULT_FILE_NAME
        else:
            path = Path(known_failures.DEFAULT_FILE_NAME)
        path = path.absolute()
        is_explicit = request.known_failures_path or (self._suite and self._suite.known_failures)
        if is_explicit and not path.exists():
            _logger.warning("%s does not exist, so no failure is known. `tvmci accept` writes it.", path)
        return path

    def _create_root_scope(self) -> Scope:
        scope = Scope(
            known_statuses=known_failures.read_known_failures(self._known_failures_path),
            project_suite_path=self._suite_path.resolve() if self._suite_path else None,
            entry_options=WorkloadOptions().apply_overrides(self._request.overrides),
        )
        if self._suite and self._suite_path:
            return scope.enter_suite(self._suite, self._suite_path)
        return scope

    def _choose_toolchains(self) -> BySide[ToolchainSpec]:
        options = self._request.toolchain
        comparison = self._request.comparison
        if comparison is None:
            options_by_side = BySide(head=options)
        elif self._compares_toolchains:
            options_by_side = BySide(
                base=replace(options, spec=comparison.base), head=replace(options, spec=comparison.head)
            )
        else:
            options_by_side = BySide(base=options, head=options)
        suite_directory = self._suite_path.parent if self._suite_path else Path()
        return options_by_side.map_values(
            lambda side_options: choose_toolchain(side_options, self._suite, suite_directory)
        )

    def _get_stored_comparison(self) -> ComparisonSpec | None:
        """Return the request's comparison. Toolchains appear by their names, which hold no password."""
        comparison = self._request.comparison
        if comparison is None or not self._compares_toolchains:
            return comparison
        return replace(
            comparison,
            base=self.toolchain_specs[Side.BASE].install.name,
            head=self.toolchain_specs.head.install.name,
        )

    def _get_title(self) -> str:
        default_path = "." if self._request.is_tests_only else SUITE_FILE_NAME
        return " ".join(self._request.paths) or os.path.abspath(default_path)

    def _is_project_suite(self, path: str) -> bool:
        return self._suite_path in (Path(path), Path(path, SUITE_FILE_NAME))

    def _create_pytest_project(self) -> PytestProject | None:
        has_tests = self._suite is not None and self._suite.tests is not None
        if not self._request.is_tests_only and not (has_tests and self._includes_suite_tests()):
            return None
        needs_snapshot = any(
            spec.is_for_cluster or spec.install.isolation == "docker" for spec in self.toolchain_specs
        )
        return create_pytest_project(
            self._request.pytest_options, self._suite, self._suite_path, is_in_place=not needs_snapshot
        )

    def _includes_suite_tests(self) -> bool:
        """Return whether the request is for the entire suite, and compares nothing but toolchains."""
        request = self._request
        if request.pattern or request.targets or request.pipelines or request.is_build_only:
            return False
        if request.comparison and not self._compares_toolchains:
            return False
        return not request.paths or any(self._is_project_suite(path) for path in request.paths)

    def _list_workload_paths(self, *, has_tests: bool) -> list[str]:
        """Return the paths to search for workloads."""
        if self._request.is_tests_only:
            return []
        paths = self._request.paths or [SUITE_FILE_NAME]
        if self._suite is None or self._suite.workloads:
            return paths
        # Beside other paths, a suite file without entries gives only settings.
        paths = [path for path in paths if Path(path) != self._suite_path] or paths
        if has_tests:
            return [path for path in paths if not self._is_project_suite(path)]
        if self._suite.tests and all(self._is_project_suite(path) for path in paths):
            raise UsageError(f"{self._suite_path} has only [tests]; to run a part of them, use `tvmci test`")
        return paths

    def _select_variants(self, *, has_tests: bool) -> list[Variant]:
        workloads = []
        for path in self._list_workload_paths(has_tests=has_tests):
            workloads.extend(discover_workloads(path, Path(), self._root_scope))
        variants = expand_variants(workloads, requested_dims=self._request.overrides.dims or {})
        pattern = self._request.pattern or ""
        selected_variants = [variant for variant in variants if matches_pattern(variant.name, pattern)]
        if not selected_variants and not has_tests:
            names = [variant.name for variant in variants[:_MAX_SUGGESTION_CANDIDATES]]
            raise UsageError(
                f"-k {pattern!r} matches none of the {len(variants)} workloads{suggest_name(pattern, names)}"
            )
        return selected_variants

    def _count_jobs(self, variants: list[Variant], matrix_builder: JobMatrixBuilder) -> int:
        matrix_sizes = (matrix_builder.get_matrix(variant.source.scope).size for variant in variants)
        job_count = sum(matrix_sizes) * len(self.toolchain_specs)
        if job_count > MAX_JOB_COUNT:
            raise UsageError(f"that is more than {MAX_JOB_COUNT:,} jobs; split the run")
        if variants and not job_count:
            raise UsageError("no workload of the suite lists that target and pipeline")
        return job_count

    def _read_entries(self, variants: list[Variant], matrix_builder: JobMatrixBuilder) -> list[WorkloadEntry]:
        reader = WorkloadReader()
        known_failure_index = _KnownFailureIndex()
        entries = []
        for variant in variants:
            scope = variant.source.scope
            matrix = matrix_builder.get_matrix(scope)
            if not matrix.size:
                continue
            loaded = reader.read_variant(variant)
            entries.append(
                WorkloadEntry(
                    workload=loaded.workload,
                    settings=_create_settings(scope, loaded.tolerances, use_cache=self._request.use_cache),
                    target_keys=matrix.target_keys,
                    pipeline_names=matrix.pipeline_names,
                    known_failures=known_failure_index.get_failures(scope.known_statuses, variant.name),
                )
            )
        return entries

    def _create_target_hints(self, targets: list[TargetSpec]) -> dict[str, str]:
        """Return a hint for each target whose label is close to, but not, a name that the suite defines."""
        suite_targets = self._root_scope.targets
        hints = {}
        for target in targets:
            if target.label in suite_targets:
                continue
            if suggestion := suggest_name(target.label, suite_targets, list_all=False):
                hints[target.label] = f"the suite defines no such target{suggestion}"
        return hints


class _KnownFailureIndex:
    """Groups known failures by workload, once for all the scopes that share them."""

    def __init__(self) -> None:
        self._failures_by_identity: dict[int, dict[str, list[KnownFailure]]] = {}

    def get_failures(self, known_statuses: KnownStatuses, workload_name: str) -> list[KnownFailure]:
        identity = id(known_statuses)  # the variants keep their scopes alive, so it is not reused
        if identity not in self._failures_by_identity:
            failures = defaultdict(list)
            for key, status in known_statuses.items():
                if key.kind is JobKind.WORKLOAD:
                    failures[key.workload].append(KnownFailure(key.target, key.pipeline, status))
            self._failures_by_identity[identity] = failures
        return self._failures_by_identity[identity].get(workload_name, [])


def _create_settings(scope: Scope, case_tolerances: CaseTolerances, *, use_cache: bool) -> JobSettings:
    """Fill in the defaults. A test case's own tolerances override a suite's defaults, but not an entry."""
    options = scope.options
    return JobSettings(
        limits=Limits(
            timeout_s=options.timeout_s or DEFAULT_TIMEOUT_S, memory_bytes=options.memory_bytes or 0
        ),
        thread_count=options.thread_count or 1,
        should_measure=options.should_measure is not False,
        use_cache=use_cache,
        rtol=_get_first_set(scope.entry_options.rtol, case_tolerances.rtol, scope.default_options.rtol),
        atol=_get_first_set(scope.entry_options.atol, case_tolerances.atol, scope.default_options.atol),
        worker_memory_bytes=options.worker_memory_bytes or 0,
        worker_labels=tuple(options.worker_labels or ()),
    )


def _get_first_set(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)
