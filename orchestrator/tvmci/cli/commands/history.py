"""`tvmci runs`, `show`, `cancel` and `accept`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tvmci.api.options import DEFAULT_RUN_LIMIT, MAX_RUN_LIMIT
from tvmci.cli.flags import ClusterFlag, DbFlag, JsonFlag, JunitFlag, MarkdownFlag, RunArgument

if TYPE_CHECKING:
    from tvmci.api.stored_run import StoredRun
    from tvmci.cli.output import Output


def list_runs(
    limit: Annotated[
        int, Option("-n", "--limit", metavar="N", min=1, max=MAX_RUN_LIMIT, help="How many.")
    ] = DEFAULT_RUN_LIMIT,
    cluster: ClusterFlag = None,
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """List the newest runs."""
    from tvmci.api import history
    from tvmci.cli.output import Output
    from tvmci.reports.json_report import encode_document
    from tvmci.reports.listings import format_runs

    output = Output(json=json)
    runs = history.list_runs(limit=limit, cluster=cluster, db=db)
    output.write_json({"runs": [encode_document(run) for run in runs]})
    output.print_lines(format_runs(runs))


def show_run(
    name: Annotated[
        str, Argument(metavar="RUN", help="A run's id, last, or a result's id such as 12-3.")
    ] = "last",
    show_all: Annotated[bool, Option("--all", help="List every result and every cause.")] = False,
    wait: Annotated[bool, Option("--wait", help="Wait for the run to end, and exit as `run` would.")] = False,
    cluster: ClusterFlag = None,
    db: DbFlag = None,
    json: JsonFlag = None,
    junit: JunitFlag = None,
    markdown: MarkdownFlag = None,
) -> None:
    """Report on a stored run, or show one result in full."""
    from tvmci.api.history import open_stored_run
    from tvmci.cli.output import Output
    from tvmci.reports.terminal import format_run

    output = Output(json=json, junit=junit, markdown=markdown)
    run_name, separator, job_text = name.partition("-")
    with open_stored_run(run_name, cluster=cluster, db=db, wait=wait) as stored_run:
        if separator:
            _show_result(stored_run, job_text, output)
            return
        summary = stored_run.summarize_results()
        stored_run.write_reports(output, summary)
        location_flags = stored_run.backend.location_flags
    output.print_lines(format_run(stored_run.run, summary, show_all=show_all, location_flags=location_flags))
    if wait:
        raise Exit(summary.exit_code)


def _show_result(stored_run: StoredRun, job_text: str, output: Output) -> None:
    from tvmci.reports.diagnoses import format_diagnosis
    from tvmci.reports.terminal import format_result

    result = stored_run.find_result(job_text)
    stored_run.write_result_reports(output, result)
    output.print_lines(format_result(stored_run.run, result))
    if diagnosis_lines := list(format_diagnosis(stored_run.backend.read_diagnosis(result.id))):
        output.print_lines(["", *diagnosis_lines])


def cancel_run(
    name: RunArgument, cluster: ClusterFlag = None, db: DbFlag = None, json: JsonFlag = None
) -> None:
    """Stop a run. It keeps what it has finished."""
    from tvmci.api.history import open_stored_run
    from tvmci.cli.output import Output
    from tvmci.reports.document_builder import create_run_document
    from tvmci.reports.json_report import encode_document

    output = Output(json=json)
    with open_stored_run(name, cluster=cluster, db=db) as before:
        after = before.request_cancel()
    run = after.run
    if not before.is_running:
        message = f"Run {run.id} is not going: it is {run.state}."
    elif after.is_running:
        message = f"Run {run.id} will stop when its driver next answers."
    else:
        resume_command = f"tvmci resume {run.id}{after.backend.location_flags}"
        message = f"Run {run.id} has stopped. To finish it: {resume_command}"
    output.write_json(encode_document(create_run_document(run)))
    output.print_lines([message])


def accept_run(
    name: RunArgument = "last",
    known_failures: Annotated[
        Path | None, Option(metavar="FILE", help="Default: the file that the run read.")
    ] = None,
    cluster: ClusterFlag = None,
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """Update the known-failures file to expect what a run found."""
    from tvmci.api.history import accept
    from tvmci.cli.output import Output
    from tvmci.reports.json_report import encode_document

    output = Output(json=json)
    report = accept(name, known_failures=known_failures, cluster=cluster, db=db)
    counts = f"{report.added:,} added, {report.changed:,} changed, {report.removed:,} removed"
    output.write_json(encode_document(report))
    output.print_lines([f"{report.file}: {counts}"])
