"""Creates the public documents from the model. This is where each internal name is mapped to its JSON key."""

from collections.abc import Iterable

from tvmci.analysis.pairs import ResultPair, compute_mean_ratio, count_verdicts, pair_results
from tvmci.analysis.summary import RunSummary
from tvmci.model.alert import Alert
from tvmci.model.comparison import Change, ComparisonSpec
from tvmci.model.nightly import NightlyReport
from tvmci.model.result import Latency, Result
from tvmci.model.run import CountedRun, Run
from tvmci.model.toolchain import ToolchainInfo
from tvmci.reports.changes import get_build_changes
from tvmci.reports.commands import format_repeat_command, format_repro_command
from tvmci.reports.documents import (
    AlertDocument,
    ChangeDocument,
    ComparisonDocument,
    ContrastDocument,
    CountedRunDocument,
    GeometricMeanDocument,
    InstallationDocument,
    LatencyDocument,
    NightlyDocument,
    ResultDocument,
    RunDocument,
    RunReport,
)
from tvmci.reports.phrases import get_target_name


def create_run_document(run: Run) -> RunDocument:
    """Describe `run`, without its results."""
    head = run.toolchains.head
    base = run.toolchains.base
    return RunDocument(
        run=run.id,
        state=run.state,
        title=run.title,
        started_at=run.started_at.replace(microsecond=0),
        seconds=run.duration_s,
        jobs=run.job_count,
        toolchain=head.name,
        label=run.label,
        contrast=_create_contrast_document(run.comparison) if run.comparison else None,
        base=_create_installation_document(base) if base else None,
        tvm_version=head.version,
        installation=_create_installation_document(head),
    )


def create_counted_run_document(counted_run: CountedRun) -> CountedRunDocument:
    """Describe a run for the list of runs."""
    return CountedRunDocument(**vars(create_run_document(counted_run.run)), counts=counted_run.counts)


def create_run_report(run: Run, summary: RunSummary, results: Iterable[Result]) -> RunReport:
    """Create the report of `run`.

    `results` are those of `summary` with their details, such as logs, which a summary does not need.
    """
    result_documents = []
    comparison_documents = []
    geometric_mean = None
    counts: dict[str, int]
    if run.comparison:
        pairs = list(pair_results(summary.results))
        counts = {verdict.value: count for verdict, count in count_verdicts(pairs).items()}
        geometric_mean = _create_geometric_mean_document(pairs)
        comparison_documents = [create_comparison_document(run, pair) for pair in pair_results(results)]
    else:
        counts = {status.value: count for status, count in summary.status_counts.items()}
        result_documents = [create_result_document(run, result) for result in results]
    return RunReport(
        **vars(create_run_document(run)),
        exit_code=summary.exit_code,
        counts=counts,
        unexpected_passes=[str(result.id) for result in summary.unexpected_passes],
        against=run.project.baseline_run_id if run.project else None,
        flaky=_list_node_ids(run, summary.flaky),
        newly_skipped=_list_node_ids(run, summary.newly_skipped),
        gone=_list_node_ids(run, summary.gone),
        geometric_mean=geometric_mean,
        results=result_documents,
        comparisons=comparison_documents,
    )


def create_result_document(run: Run, result: Result) -> ResultDocument:
    """Describe one `result` of `run`."""
    return ResultDocument(
        id=str(result.id),
        workload=result.workload,
        target=result.target,
        pipeline=result.pipeline,
        toolchain=result.toolchain,
        status=result.status,
        known=result.known_status,
        worker=result.worker,
        phase=result.phase,
        message=result.message,
        cause=result.cause,
        signal=result.signal,
        attempts=result.attempt_count,
        build_cached=result.is_build_cached,
        reference=result.reference,
        max_abs_error=result.max_abs_error,
        max_rel_error=result.max_rel_error,
        phases_s=result.phases_s,
        peak_bytes=result.peak_bytes,
        artifact=result.artifact,
        artifact_bytes=result.artifact_bytes,
        latency=_create_latency_document(result.latency) if result.latency else None,
        passes=result.passes,
        kernels=result.kernels,
        operators=result.operators,
        mismatches=result.mismatches,
        traceback=result.traceback,
        log=result.log,
        side=result.side,
        target_name=get_target_name(run, result),
        command=format_repeat_command(run, result),
        repro=format_repro_command(run, result),
    )


def create_comparison_document(run: Run, pair: ResultPair) -> ComparisonDocument:
    """Describe the two sides of one job of `run`."""
    head = create_result_document(run, pair.head)
    build_changes = get_build_changes(pair.comparison)
    return ComparisonDocument(
        id=head.id,
        workload=head.workload,
        target=head.target,
        pipeline=head.pipeline,
        verdict=pair.change.verdict,
        ratio=pair.change.ratio,
        interval=pair.change.interval,
        confidence=pair.change.confidence,
        ratios=pair.change.ratios,
        same_code=pair.comparison.has_same_code,
        size_ratio=pair.size_ratio,
        error_grew=pair.has_error_grown,
        dropped=pair.dropped_kernels,
        builds={name: create_change_document(change) for name, change in build_changes.items()},
        command=head.command,
        base=create_result_document(run, pair.base),
        head=head,
    )


def create_alert_document(alert: Alert) -> AlertDocument:
    """Describe `alert`, for the nightly's report, the webhook and the dashboard."""
    return AlertDocument(
        id=alert.id,
        track=alert.track,
        kind=alert.kind,
        state=alert.state,
        title=alert.title,
        cause=alert.cause,
        workloads=alert.workloads,
        size=alert.finding_count,
        base=alert.base_revision,
        revision=alert.revision,
        closed_by=alert.closing_revision,
        raised_at=alert.raised_at,
        mark=alert.mark,
        note=alert.note,
        link=alert.link,
        marked_at=alert.marked_at,
        diagnosed=str(alert.diagnosed_result_id) if alert.diagnosed_result_id else None,
        diagnosis=alert.diagnosis_headline,
    )


def create_nightly_document(report: NightlyReport) -> NightlyDocument:
    """Describe what one call of the nightly did."""
    return NightlyDocument(
        track=report.track,
        is_busy=report.is_busy,
        nights=[(night.revision, night.run_id) for night in report.nights],
        newest=report.newest_revision,
        raised=[create_alert_document(alert) for alert in report.raised_alerts],
        active=[create_alert_document(alert) for alert in report.active_alerts],
        undecided=report.undecided_count,
        problems=report.problems,
        exit_code=report.exit_code,
    )


def _list_node_ids(run: Run, results: Iterable[Result]) -> list[str] | None:
    """Return the tests that `results` belong to, or None if `run` has no tests."""
    if run.project is None:
        return None
    return [result.workload for result in results]


def _create_installation_document(info: ToolchainInfo) -> InstallationDocument:
    return InstallationDocument(
        name=info.name,
        version=info.version,
        code=info.code_digest,
        python=info.python_version,
        lock=info.lock,
        commit=info.commit,
        image=info.image,
    )


def _create_contrast_document(spec: ComparisonSpec) -> ContrastDocument:
    return ContrastDocument(
        kind=spec.kind,
        base=spec.base,
        head=spec.head,
        threshold=spec.threshold,
        budget_s=spec.budget_s,
        builds=spec.measures_builds,
    )


def _create_geometric_mean_document(pairs: list[ResultPair]) -> GeometricMeanDocument:
    mean = compute_mean_ratio(pairs)
    return GeometricMeanDocument(ratio=mean.ratio, included=mean.included_count, left_out=mean.excluded_count)


def _create_latency_document(latency: Latency) -> LatencyDocument:
    return LatencyDocument(
        median_s=latency.median_s, samples_s=latency.samples_s, circumstances=latency.metadata
    )


def create_change_document(change: Change) -> ChangeDocument:
    return ChangeDocument(
        verdict=change.verdict,
        ratio=change.ratio,
        interval=change.interval,
        confidence=change.confidence,
        ratios=change.ratios,
    )
