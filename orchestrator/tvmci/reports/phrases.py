"""The phrases about a run and its jobs that the terminal, Markdown and the dashboard share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from tvmci.analysis.summary import RunSummary
from tvmci.common.text import format_count, to_single_line
from tvmci.common.units import format_seconds
from tvmci.model.job import DeviceClass
from tvmci.model.result import Result
from tvmci.model.run import Run, RunState

_STATE_SUFFIXES = {
    RunState.FINISHED: "",
    RunState.RUNNING: ", still going",
    RunState.INTERRUPTED: ", interrupted",
}
_TEST_TARGETS = frozenset(device_class.value for device_class in DeviceClass)
# The end of a commit's hash, after 10 characters. A suffix such as `-dirty` is not part of it.
_HASH_TAIL = re.compile(r"(?<=^\w{10})\w+")
_UNSAFE_IN_VERSION = re.compile(r"[^\w.+ -]")


@dataclass(frozen=True)
class Notice:
    """Results that are not failures, but that a report must still mention."""

    title: str
    results: list[Result]
    is_from_baseline_run: bool = False  # if set, the results belong to an earlier run


@dataclass(frozen=True, kw_only=True)
class JobNamer:
    """Names a job by its workload, and by its target and its pipeline where the run has several."""

    run: Run
    includes_target: bool
    includes_pipeline: bool

    @classmethod
    def for_results(cls, run: Run, results: Iterable[Result]) -> Self:
        """Create the namer that tells `results` apart."""
        keys = [result.key for result in results if not result.is_test]
        return cls(
            run=run,
            includes_target=len({key.target for key in keys}) > 1,
            includes_pipeline=len({key.pipeline for key in keys}) > 1,
        )

    def format_name(self, result: Result, max_length: int = 200) -> str:
        """Name the job of `result`, on one line of at most `max_length` characters."""
        qualifiers = []
        if self.includes_target:
            qualifiers.append(get_target_name(self.run, result))
        if self.includes_pipeline:
            qualifiers.append(result.pipeline)
        if result.is_test or not qualifiers:
            return to_single_line(result.workload, max_length)
        return to_single_line(f"{result.workload} ({', '.join(qualifiers)})", max_length)


def get_target_name(run: Run, result: Result) -> str:
    """Return what the user called the target of `result`."""
    return run.target_names.get(result.target, result.target)


def format_toolchain_versions(run: Run) -> str:
    """Name the toolchains of `run` by version and commit, as in `0.26.0 to 0.27.0 in Docker`.

    The text is safe to show unescaped. That is why it omits a toolchain's name, which is the user's text.
    """
    versions = [format_version(info.version, info.commit) for info in run.toolchains]
    return join_versions(versions, is_in_docker=bool(run.toolchains.head.image))


def format_version(version: str, commit: str | None) -> str:
    """Format TVM's `version` and any `commit`, with no character that could be markup."""
    if commit:
        version = f"{version} at {_HASH_TAIL.sub('', commit)}"
    return _UNSAFE_IN_VERSION.sub("", version)


def join_versions(versions: Iterable[str], *, is_in_docker: bool) -> str:
    """Join the versions of a run's sides. If they are equal, one stands for both."""
    joined = " to ".join(dict.fromkeys(versions))
    return f"{joined} in Docker" if is_in_docker else joined


def format_run_headline(run: Run) -> str:
    """Summarize `run`, as in `Run 12: 40 jobs on TVM 0.27.0, 8.1 s`."""
    if run.comparison:
        size = format_count(run.job_count // 2, "comparison")
    elif run.project and _TEST_TARGETS.issuperset(run.target_names):
        size = format_count(run.job_count, "test")
    else:
        size = format_count(run.job_count, "job")
    versions = format_toolchain_versions(run)
    duration = format_seconds(run.duration_s)
    return f"Run {run.id}: {size} on TVM {versions}, {duration}{_STATE_SUFFIXES[run.state]}"


def format_counts[K](counts: Mapping[K, int]) -> str:
    """Format `counts` by status or by verdict, as in `38 pass, 2 error`."""
    if not counts:
        return "no results yet"
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def format_status_counts(summary: RunSummary) -> str:
    """Count a run's results by status and, if some failures are known, say how many are new."""
    counts = format_counts(summary.status_counts)
    if not summary.known_failure_count:
        return counts
    new_count = sum(result.is_finding for result in summary.results)
    return f"{counts} ({format_count(summary.known_failure_count, 'known failure')}, {new_count:,} new)"


def list_notices(run: Run, summary: RunSummary) -> list[Notice]:
    """List the notices that have any results."""
    baseline_run_id = run.project.baseline_run_id if run.project else None
    untuned_results = [
        result for result in summary.results if result.kernels.get("untuned") and not result.kernels["tuned"]
    ]
    notices = [
        Notice("unexpected pass", summary.unexpected_passes),
        Notice("flaky", summary.flaky),
        Notice("without a tuned kernel", untuned_results),
        Notice(f"newly skipped since run {baseline_run_id}", summary.newly_skipped),
        Notice(f"gone since run {baseline_run_id}", summary.gone, is_from_baseline_run=True),
    ]
    return [notice for notice in notices if notice.results]


def format_kernel_counts(result: Result) -> str:
    """Count the kernels of `result`, as in `3 of 5 tuned, 1 offloaded`. Empty if it has neither kind."""
    kernels = result.kernels
    parts = []
    if "tuned" in kernels:
        tuned_count = len(kernels["tuned"])
        parts.append(f"{tuned_count} of {tuned_count + len(kernels['untuned'])} tuned")
    if "offloaded" in kernels:
        parts.append(f"{len(kernels['offloaded'])} offloaded")
    return ", ".join(parts)


def format_latency(result: Result) -> str:
    """Format the median latency of `result`. Empty if it was not timed."""
    return format_seconds(result.latency.median_s) if result.latency else ""
