"""Executes a call of the nightly with a progress display and an optional dashboard, and prints its report."""

import contextlib
import sys

from tvmci.api.backend_options import open_selected_backend
from tvmci.api.nights import create_nightly_request, execute_nightly_request
from tvmci.api.option_reader import OptionReader
from tvmci.cli.commands.dashboard import announce_server, serve_until_interrupted
from tvmci.cli.flags import DEFAULT_DASHBOARD_HOST
from tvmci.cli.output import Output, print_note
from tvmci.cli.progress import ProgressDisplay
from tvmci.cli.signals import stop_work_on_signal
from tvmci.common.errors import ExitCode
from tvmci.reports.json_report import encode_document
from tvmci.reports.nights import format_nightly_report


def run_nights_and_report(paths: list[str], reader: OptionReader, dashboard_port: int | None) -> ExitCode:
    """With a `dashboard_port`, serve the dashboard during the call, and after it until a signal."""
    output = Output.from_options(reader)
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(open_selected_backend(reader))
        database = None if dashboard_port is None else backend.open_database()
        server = None
        try:
            request = create_nightly_request(backend, paths, reader)
            if database is not None and dashboard_port is not None:
                from tvmci.dashboard.server import serve_dashboard

                server = stack.enter_context(
                    serve_dashboard(
                        database, host=DEFAULT_DASHBOARD_HOST, port=dashboard_port, cluster_address=None
                    )
                )
                announce_server(server)
            with stop_work_on_signal(), ProgressDisplay(sys.stderr) as progress_display:
                report = execute_nightly_request(backend, request, progress_display)
        except KeyboardInterrupt:
            print_note("Stopped. The same command goes on from here.")
            raise

        output.write_json(encode_document(report))
        output.print_lines(format_nightly_report(report))
        for problem in report.problems:
            print_note(f"tvmci: {problem}")
        if server:
            serve_until_interrupted(server)
    return report.exit_code
