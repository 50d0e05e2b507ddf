"""One stored run, from which reports are streamed without holding its logs in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from tvmci.analysis.summary import RunSummary, summarize_results
from tvmci.api.report_files import ReportFiles
from tvmci.backends.backend import Backend
from tvmci.common.clock import SYSTEM_CLOCK, Clock
from tvmci.model.result import Result
from tvmci.model.run import Run, RunState
from tvmci.reports.document_builder import create_run_report
from tvmci.reports.documents import RunReport
from tvmci.reports.json_report import write_json
from tvmci.reports.junit import write_junit
from tvmci.reports.markdown import write_markdown
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

_WAIT_POLL_INTERVAL_S = 0.5
_CANCEL_POLL_INTERVAL_S = 0.1
_MAX_JOB_NUMBER_LENGTH = 9


@dataclass(frozen=True)
class StoredRun:
    """A snapshot of `run`, with the open `backend` that stores its results."""

    backend: Backend
    run: Run
    clock: Clock = SYSTEM_CLOCK

    @classmethod
    def find(cls, backend: Backend, name: str | int) -> Self:
        """Look up a run by its id, or `last`. Raises `UsageError` if there is none."""
        return cls(backend, backend.find_run(str(name)))

    @property
    def is_running(self) -> bool:
        return self.run.state is RunState.RUNNING

    def take_snapshot(self) -> StoredRun:
        """Return the run as it is now."""
        return StoredRun(self.backend, self.backend.find_run(str(self.run.id)), self.clock)

    def wait_for_end(self, *, outage_timeout_s: float = 120) -> StoredRun:
        """Return a snapshot of the run once it has no driver.

        Raises `InfrastructureError` if the backend fails for `outage_timeout_s` in a row.
        """
        snapshot: StoredRun = self
        deadline_s = self.clock.read_monotonic_s() + outage_timeout_s
        while snapshot.is_running:
            self.clock.block_thread(_WAIT_POLL_INTERVAL_S)
            try:
                snapshot = self.take_snapshot()
            except InfrastructureError:
                if self.clock.read_monotonic_s() > deadline_s:
                    raise
            else:
                deadline_s = self.clock.read_monotonic_s() + outage_timeout_s
        return snapshot

    def request_cancel(self, *, timeout_s: float = 15) -> StoredRun:
        """Stop the run if it is going. Return a snapshot once it has stopped, or after `timeout_s`."""
        if not self.is_running:
            return self
        self.backend.request_cancel(self.run.id)
        deadline_s = self.clock.read_monotonic_s() + timeout_s
        snapshot = self.take_snapshot()
        while snapshot.is_running and self.clock.read_monotonic_s() < deadline_s:
            self.clock.block_thread(_CANCEL_POLL_INTERVAL_S)
            snapshot = self.take_snapshot()
        return snapshot

    def summarize_results(self, job_numbers: range | None = None) -> RunSummary:
        """Summarize the results of `job_numbers`, or of all jobs, without their details."""
        baseline_results: Iterable[Result] = ()
        baseline_run_id = self.run.project.baseline_run_id if self.run.project else None
        if baseline_run_id and job_numbers is None and not self.is_running:
            baseline_run = self.backend.find_run(str(baseline_run_id))
            baseline_results = self.backend.read_results(baseline_run, with_details=False)
        results = self.backend.read_results(self.run, with_details=False, job_numbers=job_numbers)
        return summarize_results(results, baseline_results)

    def write_reports(
        self, files: ReportFiles, summary: RunSummary, job_numbers: range | None = None
    ) -> None:
        """Write each of `files` for `summary`, which covers `job_numbers` or all jobs."""
        show_command = f"tvmci show {self.run.id}{self.backend.location_flags}"
        advice = f"\nThe results are stored. For their reports: {show_command}"
        writers = [(files.json, write_json), (files.junit, write_junit), (files.markdown, write_markdown)]
        for name, write_report in writers:
            if name:
                with files.open_report(name, advice) as file:
                    write_report(file, self.run, summary, self._read_details(summary, job_numbers))

    def write_result_reports(self, files: ReportFiles, result: Result) -> None:
        """Write each of `files` for `result` alone or, in a comparison, for both sides of its job."""
        pair_numbers = (result.job_number, result.peer_number or result.job_number)
        job_numbers = range(min(pair_numbers), max(pair_numbers) + 1)
        self.write_reports(files, self.summarize_results(job_numbers), job_numbers)

    def create_report(self, files: ReportFiles) -> RunReport:
        """Write `files`, and return the report with all its results in memory."""
        summary = self.summarize_results()
        self.write_reports(files, summary)
        return create_run_report(self.run, summary, self._read_details(summary, job_numbers=None))

    def find_result(self, job_text: str) -> Result:
        """Return the result whose job number is `job_text`. Raises `UsageError` if it does not exist yet."""
        run = self.run
        is_number = job_text.isdecimal() and len(job_text) <= _MAX_JOB_NUMBER_LENGTH
        if not (is_number and 1 <= int(job_text) <= run.job_count):
            valid_ids = f"{run.id}-1 to {run.id}-{run.job_count}"
            raise UsageError(f"there is no result {run.id}-{job_text}; run {run.id} has {valid_ids}")
        result = self.read_result(int(job_text))
        if result is None:
            raise UsageError(f"{run.id}-{job_text} has not finished yet")
        return result

    def read_result(self, job_number: int) -> Result | None:
        """Return the result of `job_number` with its details, or None if it has not finished."""
        job_numbers = range(job_number, job_number + 1)
        results = list(self.backend.read_results(self.run, with_details=True, job_numbers=job_numbers))
        return results[0] if results else None

    def _read_details(self, summary: RunSummary, job_numbers: range | None) -> Iterator[Result]:
        # A run that is going has gained more results since its summary.
        summarized_numbers = {result.job_number for result in summary.results}
        results = self.backend.read_results(self.run, with_details=True, job_numbers=job_numbers)
        return (result for result in results if result.job_number in summarized_numbers)
