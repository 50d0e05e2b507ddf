"""Lists what is known about one result, for `tvmci show` and the dashboard's page of a result."""

from tvmci.common.text import format_count
from tvmci.common.units import format_bytes, format_seconds
from tvmci.model.comparison import Comparison
from tvmci.model.result import Latency, Result
from tvmci.model.run import Run
from tvmci.reports.changes import get_build_changes
from tvmci.reports.phrases import format_kernel_counts


def list_result_facts(run: Run, result: Result) -> dict[str, str]:
    """Return the facts about `result` by their labels, in display order, without those that do not apply."""
    facts = _list_job_facts(run, result)
    facts.update(_list_stage_facts(result))
    if result.latency:
        facts.update(_list_latency_facts(result.latency))
    return {label: text for label, text in facts.items() if text}


def _list_job_facts(run: Run, result: Result) -> dict[str, str | None]:
    """List which job it was, and where it ran."""
    toolchain = run.toolchains[result.side]
    facts: dict[str, str | None] = {"result": str(result.id)}
    if result.side:
        facts["side"] = f"{result.side}; the other is {result.peer_id}"
    if result.comparison:
        facts["verdict"] = _format_verdicts(result.comparison)
    facts["target"] = result.target
    if not result.is_test:
        facts["pipeline"] = result.pipeline
    facts["toolchain"] = f"{result.toolchain} (TVM {toolchain.version})"
    facts["commit"] = toolchain.commit
    facts["image"] = toolchain.image
    facts["worker"] = result.worker
    if result.is_test and result.attempt_count > 1:
        facts["tries"] = str(result.attempt_count)
    if result.known_status:
        facts["known as"] = result.known_status.value
    return facts


def _list_stage_facts(result: Result) -> dict[str, str | None]:
    """List what the build and the check produced."""
    durations = [
        f"{phase} {format_seconds(duration_s)}" for phase, duration_s in result.phases_s.items() if duration_s
    ]
    facts: dict[str, str | None] = {"phases": ", ".join(durations)}
    if result.is_build_cached:
        facts["build"] = "from the cache"
    if result.peak_bytes:
        facts["peak memory"] = format_bytes(result.peak_bytes)
    if result.artifact_bytes:
        facts["artifact"] = f"{format_bytes(result.artifact_bytes)}, sha256 {result.artifact}"
    facts["reference"] = result.reference
    if result.max_abs_error is not None:
        facts["error"] = f"{result.max_abs_error:.3g} absolute, {result.max_rel_error:.3g} relative"
    facts["passes"] = ", ".join(dict.fromkeys(result.passes))
    facts["kernels"] = format_kernel_counts(result)
    for kernel_kind, kernel_names in sorted(result.kernels.items()):
        facts[kernel_kind] = ", ".join(kernel_names)
    return facts


def _list_latency_facts(latency: Latency) -> dict[str, str]:
    median = format_seconds(latency.median_s)
    if latency.metadata.get("pruned"):
        return {"latency": f"{median}; its samples were pruned"}
    samples_s = latency.samples_s
    sample_range = f"{format_seconds(min(samples_s))} to {format_seconds(max(samples_s))}"
    return {
        "latency": f"{median}, the median of {format_count(len(samples_s), 'sample')} from {sample_range}",
        "timed with": ", ".join(f"{key} {value}" for key, value in latency.metadata.items() if value),
    }


def _format_verdicts(comparison: Comparison) -> str:
    build_verdicts = [f"{name} {change.verdict}" for name, change in get_build_changes(comparison).items()]
    return ", ".join([comparison.change.verdict, *build_verdicts])
