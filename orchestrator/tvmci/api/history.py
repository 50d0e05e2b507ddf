"""Reads, cancels and accepts stored runs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tvmci.api.backend_options import open_selected_backend
from tvmci.api.option_reader import OptionReader, check_integer, convert_to_run_name
from tvmci.api.options import DEFAULT_RUN_LIMIT, MAX_RUN_LIMIT, PathArgument
from tvmci.api.report_files import ReportFiles
from tvmci.api.stored_run import StoredRun
from tvmci.model.side import Side
from tvmci.reports.diagnosis_documents import DiagnosisDocument, create_diagnosis_document
from tvmci.reports.document_builder import (
    create_counted_run_document,
    create_result_document,
    create_run_document,
)
from tvmci.reports.documents import CountedRunDocument, ResultDocument, RunDocument, RunReport
from tvmci_worker.protocol.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class AcceptReport:
    """How `accept` changed a known-failures file. Each attribute is a key of its JSON."""

    run: int
    file: str
    added: int
    changed: int
    removed: int


@contextlib.contextmanager
def open_stored_run(
    run: int | str, *, cluster: str | None, db: PathArgument | None, wait: bool = False
) -> Iterator[StoredRun]:
    """Look up `run` and keep its backend open, for a caller that streams. With `wait`, wait for its end."""
    reader = OptionReader(cluster=cluster, db=db, wait=wait)
    with open_selected_backend(reader) as backend:
        stored_run = StoredRun.find(backend, convert_to_run_name(run))
        yield stored_run.wait_for_end() if reader.read_flag("wait") else stored_run


def get_run(
    run: int | str = "last",
    *,
    wait: bool = False,
    cluster: str | None = None,
    db: PathArgument | None = None,
    json: PathArgument | None = None,
    junit: PathArgument | None = None,
    markdown: PathArgument | None = None,
) -> RunReport:
    """Return the report of a stored run, as `tvmci show RUN` does. With `wait`, wait for its end first."""
    files = ReportFiles.from_options(OptionReader(json=json, junit=junit, markdown=markdown))
    with open_stored_run(run, cluster=cluster, db=db, wait=wait) as stored_run:
        return stored_run.create_report(files)


def get_result(result: str, *, cluster: str | None = None, db: PathArgument | None = None) -> ResultDocument:
    """Return the stored result with the id `result`, such as `12-3`."""
    run_name, job_text = _split_result_id(result)
    with open_stored_run(run_name, cluster=cluster, db=db) as stored_run:
        return create_result_document(stored_run.run, stored_run.find_result(job_text))


def get_diagnosis(
    result: str, *, cluster: str | None = None, db: PathArgument | None = None
) -> DiagnosisDocument:
    """Return all that `bisect`, `explain`, `reduce` and `repro` have stored about the id `result`."""
    run_name, job_text = _split_result_id(result)
    with open_stored_run(run_name, cluster=cluster, db=db) as stored_run:
        result_id = stored_run.find_result(job_text).id
        return create_diagnosis_document(stored_run.backend.read_diagnosis(result_id))


def list_runs(
    *, limit: int = DEFAULT_RUN_LIMIT, cluster: str | None = None, db: PathArgument | None = None
) -> list[CountedRunDocument]:
    """Return the newest `limit` runs, the newest first."""
    limit = check_integer("limit", limit, minimum=1, maximum=MAX_RUN_LIMIT)
    with open_selected_backend(OptionReader(cluster=cluster, db=db)) as backend:
        return [create_counted_run_document(counted_run) for counted_run in backend.list_runs(limit)]


def cancel(run: int | str, *, cluster: str | None = None, db: PathArgument | None = None) -> RunDocument:
    """Stop a run, which keeps what it has finished. Its `state` stays `running` if its driver is slow."""
    with open_stored_run(run, cluster=cluster, db=db) as stored_run:
        return create_run_document(stored_run.request_cancel().run)


def accept(
    run: int | str = "last",
    *,
    known_failures: PathArgument | None = None,
    cluster: str | None = None,
    db: PathArgument | None = None,
) -> AcceptReport:
    """Update the file `known_failures`, or the one that the run read, to expect what the run found."""
    from tvmci.planning.known_failures import update_known_failures

    reader = OptionReader(known_failures=known_failures, cluster=cluster, db=db)
    with open_selected_backend(reader) as backend:
        accepted_run = backend.find_run(convert_to_run_name(run))
        path = reader.read_path("known_failures") or Path(accepted_run.known_failures_path)
        results = backend.read_results(accepted_run, with_details=False)
        counts = update_known_failures(path, (result for result in results if result.side is not Side.BASE))
    return AcceptReport(
        run=accepted_run.id,
        file=str(path),
        added=counts.added_count,
        changed=counts.changed_count,
        removed=counts.removed_count,
    )


def _split_result_id(result: object) -> tuple[str, str]:
    """Return the run's name and the job's number, as text."""
    if not isinstance(result, str) or "-" not in result:
        raise UsageError(f"{result!r} is not the id of a result, such as '12-3'")
    run_name, _, job_text = result.partition("-")
    return run_name, job_text
