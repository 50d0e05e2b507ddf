"""`tvmci bisect`, `explain`, `reduce` and `repro`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tvmci.api.options import DEFAULT_THRESHOLD, BisectOptions, ExplainOptions, ReduceOptions
from tvmci.cli.flags import BudgetFlag, ThresholdFlag
from tvmci.cli.job_flags import add_job_flags

SubjectArgument = Annotated[
    list[str] | None,
    Argument(
        metavar="RESULT | PATH | BASE HEAD PATH", help="A result's id, such as 12-3, or one job to run first."
    ),
]
OutputFlag = Annotated[
    Path | None,
    Option("--output", "-o", metavar="DIR", help="A new directory. Default: such as repro-12-3."),
]


@add_job_flags(BisectOptions.__optional_keys__)
def bisect_revisions(
    subject: Annotated[
        list[str],
        Argument(
            metavar="GOOD BAD PATH | RESULT",
            help="Two releases or git: revisions and one job, or a comparison's id.",
        ),
    ],
    threshold: ThresholdFlag = DEFAULT_THRESHOLD,
    budget: BudgetFlag = None,
    **flags: object,
) -> None:
    """Find the first release or commit that breaks a job or slows it down."""
    _run_diagnosis("bisect", subject, threshold=threshold, budget=budget, **flags)


@add_job_flags(ExplainOptions.__optional_keys__)
def explain_result(subject: SubjectArgument = None, **flags: object) -> None:
    """Name the operator, pass and kernel behind a failure or a slowdown."""
    _run_diagnosis("explain", subject, **flags)


@add_job_flags(ReduceOptions.__optional_keys__)
def reduce_model(subject: SubjectArgument = None, output: OutputFlag = None, **flags: object) -> None:
    """Shrink a failing ONNX model to the nodes that fail."""
    _run_diagnosis("reduce", subject, output=output, **flags)


@add_job_flags(ReduceOptions.__optional_keys__)
def write_reproducer(subject: SubjectArgument = None, output: OutputFlag = None, **flags: object) -> None:
    """Write a script that shows a failure with only TVM, and a report for an issue."""
    _run_diagnosis("repro", subject, output=output, **flags)


def _run_diagnosis(command_name: str, subject: list[str] | None, **flags: object) -> None:
    from tvmci.api.option_reader import OptionReader
    from tvmci.cli.diagnosis_report import diagnose_and_report
    from tvmci.model.diagnosis import DiagnosisCommand

    raise Exit(diagnose_and_report(DiagnosisCommand(command_name), subject or [], OptionReader(**flags)))
