"""The flags that the commands which run jobs share. Each fills the API's option of the same name."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tvmci.cli.flags import (
    BaseImageFlag,
    ClusterFlag,
    CudaFlag,
    DbFlag,
    DetachFlag,
    EnvFlag,
    IsolationFlag,
    JobsFlag,
    JsonFlag,
    JunitFlag,
    MarkdownFlag,
    ToolchainFlag,
)

type CommandFunction = Callable[..., None]


def _declare_job_flags(
    target: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A suite's target, or any spelling of one. Repeats.")
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="default, fused, nhwc, a suite's or FILE.py:NAME; add :compiled for that mode. Repeats.",
        ),
    ] = None,
    k: Annotated[
        str | None, Option("-k", metavar="PATTERN", help="Only workloads whose names match.")
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=N[,N...]", help="Sizes for a symbolic dimension. Repeats.")
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE", exists=True, dir_okay=False, help="An .npz of a model's inputs.")
    ] = None,
    rtol: Annotated[
        float | None, Option(metavar="X", min=0, help="Relative tolerance. Default: by dtype.")
    ] = None,
    atol: Annotated[
        float | None, Option(metavar="X", min=0, help="Absolute tolerance. Default: by dtype.")
    ] = None,
    build_only: Annotated[
        bool, Option("--build-only", help="Compile for each target, and run nothing.")
    ] = False,
    no_measure: Annotated[bool, Option("--no-measure", help="Check, but do not time.")] = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Build everything again.")] = False,
    jobs: JobsFlag = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="Cores for a job's compiled code. Default: 1.")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For each task of a job. Default: 300.")
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="For each job, such as 4G. Default: half a worker's.")
    ] = None,
    worker_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Run only where this much can be reserved for each job.")
    ] = None,
    worker_label: Annotated[
        list[str] | None, Option(metavar="LABEL", help="Run only on workers with it. Repeats.")
    ] = None,
    toolchain: ToolchainFlag = None,
    with_: Annotated[
        list[str] | None,
        Option("--with", metavar="PACKAGE", help="Add it to the toolchains that tvmci installs. Repeats."),
    ] = None,
    isolation: IsolationFlag = None,
    base_image: BaseImageFlag = None,
    cuda: CudaFlag = False,
    env: EnvFlag = None,
    known_failures: Annotated[
        Path | None, Option(metavar="FILE", help="Default: the suite's, or tvmci-known-failures.toml.")
    ] = None,
    label: Annotated[
        str | None, Option(metavar="TEXT", help="Such as a pull request. Cancels older runs with this label.")
    ] = None,
    cluster: ClusterFlag = None,
    detach: DetachFlag = False,
    db: DbFlag = None,
    json: JsonFlag = None,
    junit: JunitFlag = None,
    markdown: MarkdownFlag = None,
) -> None:
    """Only the signature is used. It has the flags in the order of `--help`."""


_JOB_FLAGS = inspect.signature(_declare_job_flags).parameters


def add_job_flags(option_names: Collection[str]) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that gives a command `--json`, and the job flags among `option_names`.

    The command receives them in its `**flags`. A parameter that it declares itself replaces the flag of the
    same name.
    """

    def decorate_command(command: CommandFunction) -> CommandFunction:
        signature = inspect.signature(command)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind is not inspect.Parameter.VAR_KEYWORD
        ]
        for name, parameter in _JOB_FLAGS.items():
            if (name in option_names or name == "json") and name not in signature.parameters:
                parameters.append(parameter)

        @functools.wraps(command)
        def call_command(**values: Any) -> None:
            command(**values)

        # Typer reads a command's flags from these two attributes.
        call_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate_command
