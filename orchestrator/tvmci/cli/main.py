"""The entry point of the `tvmci` command: its table of commands, and the exit codes of errors."""

import gc
import io
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from tvmci.cli.commands import clusters, dashboard, databases, diagnoses, history, nightly, runs, toolchains
from tvmci.common.errors import ExitCode
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

# Imports allocate many objects and no garbage. At the default of 2,000, collections delay a run's start.
_GC_ALLOCATION_THRESHOLD = 50_000

app = Typer(
    help="CI and benchmarks for Apache TVM. Start with: tvmci run builtin:smoke",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _add_group(name: str, description: str) -> Typer:
    group = Typer(help=description, no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name)
    return group


app.command("run")(runs.run_workloads)
app.command("compare")(runs.compare_sides)
app.command("test", cls=runs.PytestCommand)(runs.run_tests)
app.command("bisect")(diagnoses.bisect_revisions)
app.command("explain")(diagnoses.explain_result)
app.command("reduce")(diagnoses.reduce_model)
app.command("repro")(diagnoses.write_reproducer)
app.command("nightly")(nightly.run_nightly)
app.command("serve")(dashboard.serve_dashboard)
app.command("runs")(history.list_runs)
app.command("show")(history.show_run)
app.command("resume")(runs.resume_run)
app.command("cancel")(history.cancel_run)
app.command("accept")(history.accept_run)
app.command("doctor")(toolchains.check_machine)
app.command("shell")(toolchains.open_shell)

_cluster_group = _add_group("cluster", "Start, join, look at and stop a cluster.")
_cluster_group.command("start")(clusters.start_cluster)
_cluster_group.command("join")(clusters.join_cluster)
_cluster_group.command("status")(clusters.show_cluster_status)
_cluster_group.command("stop")(clusters.stop_cluster)

_toolchain_group = _add_group("toolchain", "List, install and remove toolchains.")
_toolchain_group.command("list")(toolchains.list_toolchains)
_toolchain_group.command("install")(toolchains.install_toolchain)
_toolchain_group.command("remove")(toolchains.remove_toolchains)

_db_group = _add_group("db", "Prune or copy the database.")
_db_group.command("prune")(databases.prune_database)
_db_group.command("copy")(databases.copy_database)

_image_group = _add_group("image", "Build Docker images of toolchains.")
_image_group.command("build")(toolchains.build_image)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print("tvmci", importlib.metadata.version("tvmci"))
        raise Exit


@app.callback()
def _declare_global_flags(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Typer takes the flags that come before a command from this signature."""


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tvmci")
    except UsageError as error:
        print(f"tvmci: {error}", file=sys.stderr)
        sys.exit(ExitCode.USAGE)
    except (InfrastructureError, OSError) as error:
        print(f"tvmci: {error}", file=sys.stderr)
        sys.exit(ExitCode.INFRASTRUCTURE)
    except Exception as error:  # a bug in tvmci must not exit 1, which means a finding about TVM
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(ExitCode.INFRASTRUCTURE)
    finally:
        gc.freeze()  # or the interpreter's last collections would traverse every module, for about 0.2 s
