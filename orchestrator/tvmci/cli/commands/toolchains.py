"""`tvmci toolchain`, `image`, `doctor` and `shell`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tvmci.cli.flags import (
    BaseImageFlag,
    CudaFlag,
    DbFlag,
    EnvFlag,
    IsolationFlag,
    JsonFlag,
    ToolchainArgument,
    ToolchainFlag,
)

_MAX_LINE_LENGTH = 999


def list_toolchains(json: JsonFlag = None) -> None:
    """List the toolchains that tvmci has installed."""
    from tvmci.api import toolchains
    from tvmci.cli.output import Output
    from tvmci.reports.json_report import encode_document
    from tvmci.reports.listings import format_toolchains

    output = Output(json=json)
    documents = [encode_document(toolchain) for toolchain in toolchains.list_toolchains()]
    output.write_json({"toolchains": documents})
    output.print_lines(format_toolchains(documents))


def install_toolchain(
    spec: ToolchainArgument = None,
    isolation: IsolationFlag = None,
    base_image: BaseImageFlag = None,
    json: JsonFlag = None,
) -> None:
    """Install a toolchain, and verify it with a tiny job. A run does this by itself."""
    from tvmci.api import toolchains
    from tvmci.cli.output import Output
    from tvmci.cli.signals import stop_work_on_signal
    from tvmci.common.text import to_single_line
    from tvmci.reports.json_report import encode_document

    output = Output(json=json)
    with stop_work_on_signal():
        report = toolchains.install_toolchain(spec, isolation=isolation, base_image=base_image)
    line = f"{report.name} has TVM {report.version}, at {report.image or report.interpreter}"
    output.write_json(encode_document(report))
    output.print_lines([to_single_line(line, _MAX_LINE_LENGTH)])


def remove_toolchains(
    names: Annotated[
        list[str] | None, Argument(metavar="NAME", help="A name or an id from the list.")
    ] = None,
    remove_all: Annotated[
        bool, Option("--all", help="Every toolchain, and the caches of source builds.")
    ] = False,
    json: JsonFlag = None,
) -> None:
    """Remove toolchains and their images. Results stay."""
    from tvmci.api import toolchains
    from tvmci.cli.output import Output
    from tvmci.common.text import format_count
    from tvmci.reports.json_report import encode_document
    from tvmci.reports.listings import format_toolchains

    output = Output(json=json)
    removed_toolchains = toolchains.remove_toolchains(*(names or ()), all=remove_all)
    documents = [encode_document(toolchain) for toolchain in removed_toolchains]
    lines = [f"Removed {format_count(len(documents), 'toolchain')}"]
    if documents:
        lines += format_toolchains(documents)
    output.write_json({"removed": documents})
    output.print_lines(lines)


def build_image(
    spec: ToolchainArgument = None,
    toolchain: ToolchainFlag = None,
    base_image: BaseImageFlag = None,
    cuda: CudaFlag = False,
    json: JsonFlag = None,
) -> None:
    """Build a toolchain's image, unless it is current, and print its tag."""
    from tvmci.api import toolchains
    from tvmci.cli.output import Output
    from tvmci.cli.signals import stop_work_on_signal
    from tvmci.reports.json_report import encode_document

    output = Output(json=json)
    with stop_work_on_signal():
        report = toolchains.build_image(spec or toolchain, base_image=base_image, cuda=cuda)
    document = encode_document(report)
    del document["tag"]
    output.write_json(document)
    output.print_lines([report.tag])


def check_machine(
    toolchain: ToolchainFlag = None,
    isolation: IsolationFlag = None,
    base_image: BaseImageFlag = None,
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """Say what this machine lacks, and how to get it."""
    from tvmci.api.toolchains import doctor
    from tvmci.cli.output import Output
    from tvmci.cli.signals import stop_work_on_signal
    from tvmci.reports.json_report import encode_document
    from tvmci.reports.styles import Color, style_text

    output = Output(json=json)
    with stop_work_on_signal():
        report = doctor(toolchain=toolchain, isolation=isolation, base_image=base_image, db=db)
    lines = []
    for check in report.checks:
        if check.ok:
            state = style_text(f"{'ok':<8}", color=Color.GREEN)
        elif check.required:
            state = style_text(f"{'missing':<8}", color=Color.RED)
        else:
            state = style_text(f"{'absent':<8}", color=Color.YELLOW)
        lines.append(f"{state} {check.name:<14} {check.detail}")
        if not check.ok:
            lines.append(f"{'':<23} {check.remedy}")
    output.write_json(encode_document(report))
    output.print_lines(lines)
    raise Exit(report.exit_code)


def open_shell(
    command: Annotated[
        list[str] | None, Argument(metavar="COMMAND", help="After --. Default: an interactive shell.")
    ] = None,
    toolchain: ToolchainFlag = None,
    isolation: IsolationFlag = None,
    base_image: BaseImageFlag = None,
    env: EnvFlag = None,
    mount: Annotated[
        list[Path] | None,
        Option(metavar="PATH", exists=True, help="Share a path with the container. Repeats."),
    ] = None,
    gpu: Annotated[bool, Option("--gpu", help="Give the container the first GPU.")] = False,
) -> None:
    """Open the environment that a job gets."""
    from tvmci.api.toolchains import run_shell
    from tvmci.cli.signals import share_signals_with_shell

    with share_signals_with_shell() as on_start:
        exit_code = run_shell(
            *(command or ()),
            toolchain=toolchain,
            isolation=isolation,
            base_image=base_image,
            env=env,
            mount=mount,
            gpu=gpu,
            on_start=on_start,
        )
    raise Exit(exit_code)
