"""The options that name a comparison's sides, and say how it judges their times."""

import math
import re
from dataclasses import dataclass

from tvmci.api.job_options import JobOptions
from tvmci.api.option_reader import OptionReader
from tvmci.api.options import DEFAULT_THRESHOLD
from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci_worker.protocol.errors import UsageError

_PERCENTAGE = re.compile(r"\s*(?P<number>\d*\.?\d+)\s*(?P<sign>%?)\s*")
_WORKLOAD_SUFFIXES = (".onnx", ".py", ".toml")


@dataclass(frozen=True, kw_only=True)
class TimingOptions:
    """The validated `threshold`, `budget` and `measure_builds`."""

    threshold: float  # a fraction
    budget_s: float | None
    measures_builds: bool
    repeat_args: list[str]  # the flags that repeat `threshold` and `budget_s`


def read_timing_options(reader: OptionReader) -> TimingOptions:
    """Raises `UsageError` for an invalid option."""
    threshold_text = reader.read_text_or_number("threshold")
    if threshold_text is None:
        threshold_text = DEFAULT_THRESHOLD
    threshold = _parse_threshold(threshold_text)
    budget_s = reader.read_number("budget")
    if budget_s is not None and not 0 < budget_s < math.inf:
        raise UsageError("--budget takes a number of seconds above 0")

    repeat_args = []
    if threshold_text != DEFAULT_THRESHOLD:
        repeat_args += ["--threshold", threshold_text]
    if budget_s is not None:
        repeat_args += ["--budget", f"{budget_s:g}"]
    return TimingOptions(
        threshold=threshold,
        budget_s=budget_s,
        measures_builds=reader.read_flag("measure_builds"),
        repeat_args=repeat_args,
    )


def _parse_threshold(text: str) -> float:
    if match := _PERCENTAGE.fullmatch(text):
        percentage = float(match["number"])
        if not match["sign"] and 0 < percentage < 1:
            meanings = f"'{percentage:g}%' or '{percentage * 100:g}%'"
            raise UsageError(f"--threshold {text} is ambiguous; write it with its sign, as {meanings}")
        if 0 < percentage < 100:
            return percentage / 100
    raise UsageError(f"--threshold {text!r} should be a percentage with its sign, such as 1.5%")


def create_comparison_spec(
    base: str, head: str, options: JobOptions, timing: TimingOptions
) -> ComparisonSpec:
    """Raises `UsageError` unless `base` and `head` are of one kind, which `options` leaves to them."""
    kind, base_name = _parse_side(base)
    head_kind, head_name = _parse_side(head)
    if kind is not head_kind:
        raise UsageError(f"BASE is a {kind} and HEAD a {head_kind}; compare two of one kind")
    options_by_kind = {
        ComparisonKind.TOOLCHAIN: options.toolchain,
        ComparisonKind.PIPELINE: options.pipelines,
        ComparisonKind.TARGET: options.targets,
    }
    if options_by_kind[kind]:
        raise UsageError(f"BASE and HEAD name the {kind}s, so leave out --{kind}")
    return ComparisonSpec(
        kind=kind,
        base=base_name,
        head=head_name,
        threshold=timing.threshold,
        budget_s=timing.budget_s,
        measures_builds=timing.measures_builds,
    )


def _parse_side(text: str) -> tuple[ComparisonKind, str]:
    prefix, separator, suffix = text.partition(":")
    has_prefix = separator and prefix in (ComparisonKind.PIPELINE, ComparisonKind.TARGET)
    kind = ComparisonKind(prefix) if has_prefix else ComparisonKind.TOOLCHAIN
    name = suffix if has_prefix else text
    if not name:
        raise UsageError("BASE and HEAD each name a toolchain, pipeline:NAME or target:SPEC")
    if text.endswith(_WORKLOAD_SUFFIXES) or text.startswith("builtin:"):
        raise UsageError(f"{text} is a workload; name both BASE and HEAD ahead of it")
    return kind, name
