"""The flags and arguments that several commands declare."""

from typing import Annotated, Literal

from typer import Argument, Option

DEFAULT_DASHBOARD_HOST = "127.0.0.1"
DEFAULT_DASHBOARD_PORT = 8480

_TOOLCHAIN_HELP = (
    "current, a release, a wheel, a Python interpreter, git:URL@REV, docker:IMAGE, or a name from the suite."
)

PathsArgument = Annotated[
    list[str] | None,
    Argument(
        metavar="PATH",
        help="A suite file, an .onnx, .pt2 or .py file, a directory, or builtin:smoke, builtin:vm, "
        "builtin:decoder, builtin:onnx-node or builtin:models. Default: tvmci.toml.",
    ),
]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A run's id, or last.")]
ToolchainArgument = Annotated[str | None, Argument(metavar="SPEC", help=_TOOLCHAIN_HELP)]

DbFlag = Annotated[
    str | None,
    Option(
        "--db",
        metavar="URL",
        help="A SQLite file or a postgresql:// URL. Default: $TVMCI_DB, or a file in $TVMCI_HOME.",
    ),
]
ClusterFlag = Annotated[
    str | None,
    Option(
        "--cluster", metavar="ADDRESS", help="A cluster's head, with $TVMCI_TOKEN. Default: $TVMCI_CLUSTER."
    ),
]
DetachFlag = Annotated[
    bool, Option("--detach", help="Print the run's id, and leave it going on the cluster.")
]
JobsFlag = Annotated[
    int | None,
    Option("-j", "--jobs", metavar="N", min=1, help="Tasks at once. Default and most: one for each CPU."),
]

JsonFlag = Annotated[str | None, Option("--json", metavar="FILE", help="Write JSON; - is standard output.")]
JunitFlag = Annotated[str | None, Option("--junit", metavar="FILE", help="Write JUnit XML.")]
MarkdownFlag = Annotated[str | None, Option("--markdown", metavar="FILE", help="Write Markdown.")]

ToolchainFlag = Annotated[
    str | None, Option("--toolchain", metavar="SPEC", help=f"{_TOOLCHAIN_HELP} Default: current.")
]
IsolationFlag = Annotated[
    Literal["process", "docker"] | None,
    Option("--isolation", help="Where jobs run. Default: process, or the cluster's."),
]
BaseImageFlag = Annotated[
    str | None,
    Option(
        "--base-image",
        metavar="IMAGE",
        help="What to build a toolchain's image on. Default: $TVMCI_BASE_IMAGE, or python:3.14-slim.",
    ),
]
CudaFlag = Annotated[bool, Option("--cuda", help="Build the image with the CUDA Dockerfile.")]
EnvFlag = Annotated[
    list[str] | None,
    Option(
        "--env", metavar="NAME[=VALUE]", help="Give jobs a variable. Pass a secret by name alone. Repeats."
    ),
]

ThresholdFlag = Annotated[
    str, Option("--threshold", metavar="PERCENT", help="A change in time that is too small to matter.")
]
BudgetFlag = Annotated[
    float | None,
    Option(
        "--budget", metavar="SECONDS", help="For timing each job. Default: 15 to 45; more for a slow model."
    ),
]
MeasureBuildsFlag = Annotated[
    bool, Option("--measure-builds", help="Compare every job's compile time and peak memory.")
]

PortFlag = Annotated[
    int, Option("--port", metavar="N", min=0, max=65_535, help="The dashboard's; 0 is any free one.")
]
