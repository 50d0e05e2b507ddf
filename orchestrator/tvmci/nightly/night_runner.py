"""Carries out what a night requests: verifies revisions, runs comparisons and diagnoses results."""

import asyncio
import logging
from dataclasses import dataclass, replace
from typing import Protocol

from tvmci.analysis.night_context import BUILD_THRESHOLD, ComparisonRequest
from tvmci.analysis.pairs import ResultPair, pair_results
from tvmci.diagnosis.workflow import diagnose_result
from tvmci.execution.context import ExecutionContext
from tvmci.execution.driver import resume_run, start_run
from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci.model.diagnosis import DiagnosisCommand
from tvmci.model.nightly import NightlyOptions
from tvmci.model.result import NOT_RUN_STATUSES, ResultId
from tvmci.model.run import Run, RunKind, RunState
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource
from tvmci.model.track import Revision, abbreviate_revision
from tvmci.nightly.request_key import compute_request_key
from tvmci.planning.run_spec import RunSpec, WorkloadEntry
from tvmci.planning.toolchains import get_source_at_revision
from tvmci.store.plans import read_planned_toolchains
from tvmci.store.results import read_results
from tvmci.store.runs import find_requested_run, get_run

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComparisonRun:
    """The run that answered a `ComparisonRequest`. If a revision ran alone, each result is its own base."""

    run_id: int
    pairs: list[ResultPair]


class NightRunner(Protocol):
    """All the work of a night that needs workers. Methods raise `UsageError` or `InfrastructureError`."""

    async def verify_revision(self, revision: Revision) -> None:
        """Install the revision's toolchain, and check that it works."""

    async def run_comparison(
        self, request: ComparisonRequest, base: Revision | None, head: Revision
    ) -> ComparisonRun:
        """Run the requested jobs. Raises `asyncio.CancelledError` if the run is interrupted."""

    async def diagnose_result(self, command: DiagnosisCommand, result_id: ResultId) -> None:
        """Run `command` for a result of one of the track's runs, and store what it finds."""


@dataclass(frozen=True)
class SuiteNightRunner:
    """Runs the user's suite, `spec`, on revisions of the toolchain `source`.

    Each request is an ordinary run, stored under a key. So a night that was killed finds its finished runs
    again, and resumes the interrupted one.
    """

    context: ExecutionContext
    options: NightlyOptions
    source: ToolchainSource
    spec: RunSpec

    async def verify_revision(self, revision: Revision) -> None:
        source = get_source_at_revision(self.source, revision.name)
        toolchain = await self.context.executor.install_toolchain(source.spec.install, source.initial)
        await self.context.executor.inspect_toolchain(toolchain)

    async def run_comparison(
        self, request: ComparisonRequest, base: Revision | None, head: Revision
    ) -> ComparisonRun:
        revisions = BySide(base=base, head=head)
        description = _describe_request(request, revisions)
        if request.keys is None:
            _logger.warning("Night of %s", abbreviate_revision(head.name))
        else:
            _logger.warning("Follow-up: %s", description)

        sources = revisions.map_values(lambda revision: get_source_at_revision(self.source, revision.name))
        run = await self._complete_run(request, description, sources)
        task = asyncio.current_task()
        if run.state is not RunState.FINISHED or (task and task.cancelling()):
            raise asyncio.CancelledError

        stored_results = read_results(self.context.open_database(), run, with_details=False)
        results = await asyncio.to_thread(list, stored_results)
        if base is None:
            return ComparisonRun(run.id, [ResultPair(base=result, head=result) for result in results])
        return ComparisonRun(run.id, list(pair_results(results)))

    async def diagnose_result(self, command: DiagnosisCommand, result_id: ResultId) -> None:
        # The stored specs name the revisions; this call's source has the environment and the credentials.
        specs = read_planned_toolchains(self.context.open_database(), result_id.run_id)
        sources = specs.map_values(
            lambda spec: get_source_at_revision(self.source, spec.install.revision or spec.install.source)
        )
        await diagnose_result(self.context, command, result_id, sources)

    async def _complete_run(
        self, request: ComparisonRequest, description: str, sources: BySide[ToolchainSource]
    ) -> Run:
        """Start the run for `request`, or finish the one that an earlier call started."""
        context = self.context.restart_stopwatch()
        database = context.open_database()
        label = f"night: {description}"
        request_key = compute_request_key(self.options.track, self.spec, request, description)
        run = find_requested_run(database, label, request_key)
        if run is None:
            spec = replace(self._create_spec(request, sources), label=label, request_key=request_key)
            return get_run(database, await start_run(context, sources, lambda: spec))

        results = read_results(database, run, with_details=False)
        if run.state is RunState.FINISHED and not any(
            result.status in NOT_RUN_STATUSES for result in results
        ):
            return run
        return get_run(database, await resume_run(context, sources, run))

    def _create_spec(self, request: ComparisonRequest, sources: BySide[ToolchainSource]) -> RunSpec:
        options = self.options
        comparison = None
        if sources.base is None:
            repeat_command = ["tvmci", "run", "--toolchain", sources.head.name, *options.repeat_args]
        else:
            comparison = ComparisonSpec(
                kind=ComparisonKind.TOOLCHAIN,
                base=sources.base.name,
                head=sources.head.name,
                threshold=BUILD_THRESHOLD if request.measures_builds else options.threshold,
                budget_s=options.budget_s,
                measures_builds=request.measures_builds,
            )
            repeat_command = ["tvmci", "compare", comparison.base, comparison.head, *options.repeat_args]
            if request.measures_builds:
                repeat_command += ["--measure-builds", "--threshold", f"{BUILD_THRESHOLD:.0%}"]
            else:
                repeat_command += options.timing_args
        return replace(
            self.spec,
            kind=RunKind.NIGHT if request.keys is None else RunKind.FOLLOW_UP,
            comparison=comparison,
            repeat_command=repeat_command,
            entries=[_adapt_entry(entry, request) for entry in self.spec.entries],
            selected_keys=request.keys,
        )


def _adapt_entry(entry: WorkloadEntry, request: ComparisonRequest) -> WorkloadEntry:
    if request.measures_builds:
        return replace(entry, settings=replace(entry.settings, should_measure=False))
    if request.is_confirmation:  # a failure that comes from the cache would confirm nothing
        return replace(entry, settings=replace(entry.settings, use_cache=False))
    return entry


def _describe_request(request: ComparisonRequest, revisions: BySide[Revision]) -> str:
    """Return a text such as `drift, again, 0.26.0 to 0.27.0`. It is part of the request's key."""
    parts = []
    if request.purpose:
        parts.append(request.purpose.value)
    if request.is_confirmation:
        parts.append("again")
    parts.append(" to ".join(abbreviate_revision(revision.name) for revision in revisions))
    return ", ".join(parts)
