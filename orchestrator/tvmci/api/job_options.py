"""The validated options that define a run's jobs, and the command-line arguments that repeat them."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tvmci.api.option_reader import OptionReader
from tvmci.common.units import parse_bytes
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError

_MAX_LABEL_LENGTH = 200
_DIM = re.compile(r"(?P<name>.+?)\s*=\s*(?P<sizes>\d{1,18}(?:\s*,\s*\d{1,18})*)")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Sizes and dimensions stay text, so that a report can repeat them as the user wrote them."""

    paths: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    pipelines: list[str] = field(default_factory=list)
    pattern: str | None = None
    dims: list[str] = field(default_factory=list)
    inputs_path: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    is_build_only: bool = False
    should_measure: bool = True
    use_cache: bool = True
    thread_count: int | None = None
    timeout_s: float | None = None
    memory: str | None = None
    worker_memory: str | None = None
    worker_labels: list[str] = field(default_factory=list)
    toolchain: str | None = None
    packages: list[str] = field(default_factory=list)
    isolation: str | None = None
    base_image: str | None = None
    use_cuda: bool = False
    env: list[str] = field(default_factory=list)
    known_failures_path: Path | None = None
    label: str | None = None

    @property
    def sizes_by_dim(self) -> dict[str, list[int]]:
        return dict(map(_parse_dim, self.dims))

    @property
    def memory_bytes(self) -> int | None:
        return _parse_size("--memory", self.memory)

    @property
    def worker_memory_bytes(self) -> int | None:
        return _parse_size("--worker-memory", self.worker_memory)


def read_job_options(paths: list[str], reader: OptionReader) -> JobOptions:
    """Read and validate the options. Raises `UsageError` for an invalid one."""
    options = JobOptions(
        paths=paths,
        targets=reader.read_targets(),
        pipelines=reader.read_pipelines(),
        pattern=reader.read_text("k"),
        dims=reader.read_dims(),
        inputs_path=reader.read_path("inputs"),
        rtol=reader.read_number("rtol", minimum=0),
        atol=reader.read_number("atol", minimum=0),
        is_build_only=reader.read_flag("build_only"),
        should_measure=not reader.read_flag("no_measure"),
        use_cache=not reader.read_flag("no_cache"),
        thread_count=reader.read_integer("threads", minimum=1),
        timeout_s=reader.read_number("timeout"),
        memory=reader.read_size("memory"),
        worker_memory=reader.read_size("worker_memory"),
        worker_labels=reader.read_texts("worker_label"),
        toolchain=reader.read_text("toolchain"),
        packages=reader.read_texts("with_"),
        isolation=reader.read_isolation(),
        base_image=reader.read_text("base_image"),
        use_cuda=reader.read_flag("cuda"),
        env=reader.read_environment(),
        known_failures_path=reader.read_path("known_failures"),
        label=reader.read_text("label"),
    )
    _check_options(options)
    return options


def _check_options(options: JobOptions) -> None:
    if len(options.label or "") > _MAX_LABEL_LENGTH:
        raise UsageError(f"--label takes at most {_MAX_LABEL_LENGTH} characters")
    if options.timeout_s is not None and not 0 < options.timeout_s < math.inf:
        raise UsageError(f"--timeout takes a finite number above 0, not {options.timeout_s:g}")
    if not math.isfinite((options.rtol or 0) + (options.atol or 0)):
        raise UsageError("--rtol and --atol take finite numbers")
    inputs_path = options.inputs_path
    if inputs_path and (inputs_path.is_dir() or not os.access(inputs_path, os.R_OK)):
        raise UsageError(f"--inputs {inputs_path} is not a readable file")


def _parse_size(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _parse_dim(text: str) -> tuple[str, list[int]]:
    match = _DIM.fullmatch(text.strip())
    if not match:
        raise UsageError(f"--dim {text!r} should look like batch=1,8")
    return match["name"], [int(size) for size in match["sizes"].split(",")]


def get_repeat_args(options: JobOptions) -> list[str]:
    """Return the paths and flags that a command needs to repeat one job, without any secret.

    A report adds the job's workload, target and pipeline.
    """
    variable_names = [variable.partition("=")[0] for variable in options.env]  # reports get published
    values_by_flag = {
        "--toolchain": options.toolchain,
        "--with": options.packages,
        "--dim": options.dims,
        "--inputs": options.inputs_path,
        "--rtol": options.rtol,
        "--atol": options.atol,
        "--build-only": options.is_build_only,
        "--no-measure": not options.should_measure,
        "--threads": options.thread_count,
        "--timeout": options.timeout_s,
        "--memory": options.memory,
        "--isolation": options.isolation,
        "--base-image": options.base_image,
        "--cuda": options.use_cuda,
        "--env": variable_names,
        "--worker-label": options.worker_labels,
        "--worker-memory": options.worker_memory,
    }
    args = list(options.paths)
    for flag, value in values_by_flag.items():
        args.extend(format_flag(flag, value))
    return [strip_credentials(arg) for arg in args]


def format_flag(flag: str, value: object) -> list[str]:
    """Return the arguments that give `flag` its `value`. A list repeats the flag, and a bool is a switch."""
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    if isinstance(value, list):
        return [arg for item in value for arg in (flag, str(item))]
    return [flag, str(value)]
