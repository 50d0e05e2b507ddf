"""`tvmci db`"""

from typing import Annotated

from typer import Argument, Option

from tvmci.api.options import DEFAULT_RETENTION_DAYS, MAX_RETENTION_DAYS
from tvmci.cli.flags import DbFlag, JsonFlag


def prune_database(
    older_than: Annotated[
        int, Option(metavar="DAYS", min=0, max=MAX_RETENTION_DAYS, help="Runs that ended longer ago.")
    ] = DEFAULT_RETENTION_DAYS,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """Delete old samples and logs. Results, verdicts, charts and alerts stay."""
    from tvmci.api import databases
    from tvmci.cli.output import Output
    from tvmci.common.text import format_count
    from tvmci.reports.json_report import encode_document

    output = Output(json=json)
    report = databases.prune_database(older_than=older_than, dry_run=dry_run, db=db)
    verb = "Would delete" if dry_run else "Deleted"
    contents = f"the samples of {format_count(report.samples, 'result')} and the logs of {report.logs:,}"
    output.write_json(encode_document(report))
    output.print_lines([f"{verb} {contents}, in {format_count(report.runs, 'run')}."])


def copy_database(
    destination: Annotated[
        str, Argument(metavar="URL", help="An empty database, such as postgresql://user@host/name.")
    ],
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """Copy the whole database into another."""
    from tvmci.api import databases
    from tvmci.cli.output import Output
    from tvmci.common.text import format_count

    output = Output(json=json)
    report = databases.copy_database(destination, db=db)
    counts = [
        format_count(report.rows["runs"], "run"),
        format_count(report.rows["results"], "result"),
        format_count(report.rows["alerts"], "alert"),
    ]
    summary = f"Copied {', '.join(counts)} from {report.source_name} to {report.destination_name}."
    output.write_json({"rows": report.rows})
    output.print_lines([f"{summary} Name it in TVMCI_DB from now on."])
