"""`tvmci nightly`"""

from typing import Annotated

from typer import Exit, Option

from tvmci.api.options import (
    DEFAULT_DIAGNOSIS_MINUTES,
    DEFAULT_INTERVAL_HOURS,
    DEFAULT_THRESHOLD,
    MAX_BACKFILL_COUNT,
    RunNightlyOptions,
)
from tvmci.cli.flags import (
    DEFAULT_DASHBOARD_PORT,
    BudgetFlag,
    MeasureBuildsFlag,
    PathsArgument,
    PortFlag,
    ThresholdFlag,
)
from tvmci.cli.job_flags import add_job_flags


@add_job_flags(RunNightlyOptions.__optional_keys__)
def run_nightly(
    paths: PathsArgument = None,
    toolchain: Annotated[
        str | None,
        Option(
            metavar="SPEC",
            help="To follow: releases, git:URL@BRANCH, or a suite's name. Default: the suite's, or releases.",
        ),
    ] = None,
    backfill: Annotated[
        int,
        Option(
            metavar="N",
            min=0,
            max=MAX_BACKFILL_COUNT,
            help="Also the N releases, or days of commits, before the newest.",
        ),
    ] = 0,
    revision: Annotated[
        list[str] | None, Option(metavar="REV", help="This one in place of the newest. Repeats.")
    ] = None,
    track: Annotated[
        str | None,
        Option(metavar="NAME", help="Names the history. Default: from the paths and what they follow."),
    ] = None,
    every: Annotated[
        float,
        Option(
            metavar="HOURS", min=0, help="How often this is called; a missed call is an alert. 0: by hand."
        ),
    ] = DEFAULT_INTERVAL_HOURS,
    threshold: ThresholdFlag = DEFAULT_THRESHOLD,
    budget: BudgetFlag = None,
    measure_builds: MeasureBuildsFlag = False,
    diagnose: Annotated[
        float, Option(metavar="MINUTES", min=0, help="For bisecting and explaining new alerts. 0: do not.")
    ] = DEFAULT_DIAGNOSIS_MINUTES,
    serve: Annotated[bool, Option("--serve", help="Show the dashboard meanwhile, and until Ctrl-C.")] = False,
    port: PortFlag = DEFAULT_DASHBOARD_PORT,
    **flags: object,
) -> None:
    """Compare the newest revision with the last, and alert."""
    from tvmci.api.option_reader import OptionReader
    from tvmci.cli.nightly_report import run_nights_and_report

    reader = OptionReader(
        toolchain=toolchain,
        backfill=backfill,
        revision=revision,
        track=track,
        every=every,
        threshold=threshold,
        budget=budget,
        measure_builds=measure_builds,
        diagnose=diagnose,
        **flags,
    )
    raise Exit(run_nights_and_report(paths or [], reader, dashboard_port=port if serve else None))
