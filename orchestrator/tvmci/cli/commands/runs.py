"""`tvmci run`, `compare`, `test` and `resume`"""

from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from tvmci.api.options import (
    DEFAULT_THRESHOLD,
    MAX_RETRY_COUNT,
    CompareOptions,
    ResumeOptions,
    RunOptions,
    RunTestsOptions,
)
from tvmci.cli.flags import BudgetFlag, MeasureBuildsFlag, PathsArgument, RunArgument, ThresholdFlag
from tvmci.cli.job_flags import add_job_flags
from tvmci_worker.protocol.errors import UsageError

_PYTEST_ARGS_KEY = "tvmci.pytest_args"


@add_job_flags(RunOptions.__optional_keys__)
def run_workloads(paths: PathsArgument = None, **flags: object) -> None:
    """Compile, run, check and time workloads."""
    from tvmci.api.option_reader import OptionReader
    from tvmci.api.run_requests import prepare_run
    from tvmci.cli.run_report import execute_and_report

    reader = OptionReader(**flags)
    raise Exit(execute_and_report(prepare_run(paths or [], reader), reader))


@add_job_flags(CompareOptions.__optional_keys__)
def compare_sides(
    base: Annotated[str, Argument(metavar="BASE", help="A toolchain, pipeline:NAME or target:SPEC.")],
    head: Annotated[str, Argument(metavar="HEAD", help="Another of the same kind.")],
    paths: PathsArgument = None,
    threshold: ThresholdFlag = DEFAULT_THRESHOLD,
    budget: BudgetFlag = None,
    measure_builds: MeasureBuildsFlag = False,
    **flags: object,
) -> None:
    """Say what HEAD breaks, fixes, slows down or speeds up."""
    from tvmci.api.option_reader import OptionReader
    from tvmci.api.run_requests import prepare_comparison
    from tvmci.cli.run_report import execute_and_report

    reader = OptionReader(threshold=threshold, budget=budget, measure_builds=measure_builds, **flags)
    raise Exit(execute_and_report(prepare_comparison(base, head, paths or [], reader), reader))


class PytestCommand(TyperCommand):
    """A command that keeps the arguments after `--` apart, for pytest."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        ctx.meta[_PYTEST_ARGS_KEY] = args[separator_index + 1 :]
        ctx.ignore_unknown_options = True  # `run_tests` refuses them with a better message
        return super().parse_args(ctx, args[:separator_index])


@add_job_flags(RunTestsOptions.__optional_keys__)
def run_tests(
    context: Context,
    paths: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH...] [-- PYTEST_ARGS]",
            help="Files, directories or ids of tests, or a suite file. Default: its [tests], or as pytest.",
        ),
    ] = None,
    k: Annotated[str | None, Option("-k", metavar="EXPRESSION", help="As pytest's -k.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="SPEC", help="For the target and dev fixtures. Repeats.")
    ] = None,
    retries: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            max=MAX_RETRY_COUNT,
            help="Try a failed test again; if it passes, it is flaky.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="RUN", help="For tests that are gone or newly skipped. Default: the last like it."),
    ] = None,
    include: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Also give containers and workers these hidden or ignored files."),
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="Cores for each test. Default: 1.")
    ] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="For each test. Default: 300.")] = None,
    **flags: object,
) -> None:
    """Run a pytest suite across the workers, with pytest-xdist."""
    from tvmci.api.option_reader import OptionReader
    from tvmci.api.run_requests import prepare_tests
    from tvmci.cli.run_report import execute_and_report

    for path in paths or ():
        if path.startswith("-"):
            raise UsageError(f"{path} is no option of tvmci test; pytest's own go after --")
    reader = OptionReader(
        k=k,
        target=target,
        retries=retries,
        against=against,
        include=include,
        threads=threads,
        timeout=timeout,
        pytest_args=context.meta[_PYTEST_ARGS_KEY],
        **flags,
    )
    raise Exit(execute_and_report(prepare_tests(paths or [], reader), reader))


@add_job_flags(ResumeOptions.__optional_keys__)
def resume_run(name: RunArgument = "last", **flags: object) -> None:
    """Finish a run: do its cancelled, lost and unschedulable jobs."""
    from tvmci.api.option_reader import OptionReader
    from tvmci.api.run_requests import prepare_resumption
    from tvmci.cli.run_report import execute_and_report

    reader = OptionReader(**flags)
    raise Exit(execute_and_report(prepare_resumption(name, reader), reader))
