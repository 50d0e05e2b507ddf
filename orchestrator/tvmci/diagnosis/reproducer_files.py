"""Renders the text files of a reproducer: repro.py, requirements.txt and report.md."""

import re
from dataclasses import replace

import jinja2

from tvmci.analysis.pairs import ResultPair
from tvmci.common.text import escape_unprintable
from tvmci.execution.workload_runner import FinishedJob
from tvmci.model.diagnosis import Diagnosis
from tvmci.model.job import Pipeline
from tvmci.model.result import COMPLETED_STATUSES, Result
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo
from tvmci.reports.changes import describe_change
from tvmci.reports.diagnoses import describe_diagnosis
from tvmci.reports.markdown import format_code_span
from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.diagnosis_tasks import ExportValuesResponse
from tvmci_worker.protocol.input_tasks import PrepareResponse
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain_tasks import PassContextOptions
from tvmci_worker.protocol.workload import ResolvedTargetMap, WorkloadKind

_TVM_PACKAGE = "apache-tvm"
_DEPENDENCY_PACKAGES = ("apache-tvm-ffi", "numpy", "ml-dtypes", "onnx", "torch")
_MIN_FENCE_LENGTH = 3
_MAX_TITLE_OPERATORS = 3
_MAX_EVIDENCE_LENGTH = 2_000
_MAX_FINDING_LENGTH = 1_000


def _format_fenced_block(text: str, language: str = "text") -> str:
    """Put `text` in a Markdown fence that is longer than any run of backticks in it."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(_MIN_FENCE_LENGTH, longest_run + 1)
    return f"{fence}{language}\n{escape_unprintable(text).rstrip()}\n{fence}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters.update(repr=repr, fenced=_format_fenced_block, code=format_code_span)


def render_script(
    finished: FinishedJob,
    values: ExportValuesResponse | None,
    options: PassContextOptions | None,
    *,
    is_timed: bool,
) -> str:
    """Render repro.py. Without `values` it only builds, and with `is_timed` it also prints the latency."""
    record = finished.record
    job = record.job
    workload = job.workload
    prepared = record.prepared or PrepareResponse()
    built = record.build.outcome.response if record.build else None
    target_map = ResolvedTargetMap.from_json(job.target.definition)
    runs_locally = not (job.target.is_build_only or job.target.board)
    return _TEMPLATES.get_template("repro.py.jinja").render(
        kind=record.tasks.workload.kind.value,
        is_pytorch=record.tasks.workload.kind is WorkloadKind.PT2 or prepared.is_pytorch,
        main_path=blob_names.WORKLOAD_PREFIX + workload.main_path,
        dims={} if workload.is_symbolic else workload.dims,
        params=workload.dims | workload.params,
        seed=workload.seed,
        device_type=target_map.primary_device_type,
        target=target_map.devices[target_map.primary_device_type],
        host=target_map.host,
        pipeline=job.pipeline,
        pass_context_arguments=_format_pass_context_arguments(job.pipeline, options),
        passes=[_format_pass(step) for step in job.pipeline.passes],
        dlight_rules=[f"dlight.{_format_call(rule)}" for rule in job.pipeline.dlight or ()],
        exported=values if runs_locally else None,
        check_statements=values.check_statements if values and not prepared.random_operator else [],
        entry=workload.call_name or prepared.entry,
        call_name=workload.call_name,
        module_functions=built.functions if built else [],
        weight_names=prepared.weight_names,
        is_timed=is_timed,
        timeout_s=job.settings.limits.timeout_s if finished.result.status is Status.TIMEOUT else None,
    )


def render_requirements(toolchain: ToolchainInfo, *, is_onnx: bool) -> str:
    """Render requirements.txt, which pins the packages that the script imports."""
    unused_package = "torch" if is_onnx else "onnx"
    lines = []
    if toolchain.commit:
        lines.append(f"# TVM was built from the commit {toolchain.commit}.\n")
    for name in (_TVM_PACKAGE, *_DEPENDENCY_PACKAGES):
        if name in toolchain.lock and name != unused_package:
            lines.append(f"{name}=={toolchain.lock[name]}\n")
    return "".join(lines)


def render_report(
    results: BySide[Result],
    toolchains: BySide[ToolchainInfo],
    *,
    reference_name: str | None,
    variables: list[str],
    slower_pair: ResultPair | None,
    diagnosis: Diagnosis,
    script: str,
) -> str:
    """Render report.md: an issue's text about the head's failure or, with `slower_pair`, its slowdown."""
    head = results.head
    if slower_pair:
        symptom = "slower"
        expected = "It takes no longer than before."
        actual = "It takes longer:"
        evidence = describe_change(slower_pair)
    else:
        symptom = f"{head.status} in {head.phase}"
        expected = _describe_expected_behavior(results, toolchains, reference_name)
        actual = f"It ends with `{head.status}`, in the {head.phase} phase:"
        evidence = head.message[:_MAX_EVIDENCE_LENGTH]
    has_few_operators = 0 < len(head.operators) <= _MAX_TITLE_OPERATORS
    subject = ", ".join(head.operators) if has_few_operators else head.workload
    findings = describe_diagnosis(replace(diagnosis, reduction=None, reproducer=None))
    return _TEMPLATES.get_template("report.md.jinja").render(
        title=f"{format_code_span(subject)}: {symptom}",
        expected=expected,
        actual=actual,
        evidence=evidence,
        findings=[format_code_span(finding, _MAX_FINDING_LENGTH) for finding in findings],
        explanation=diagnosis.explanation,
        environment=_describe_environment(toolchains.head, head.target, variables),
        script=script,
    )


def _format_call(step: JsonObject) -> str:
    """Format a pass or a rule, which is a `name` with keyword arguments, as a Python call."""
    arguments = ", ".join(f"{key}={value!r}" for key, value in step.items() if key != "name")
    return f"{step['name']}({arguments})"


def _format_pass(step: JsonObject) -> str:
    module = "backend" if step["name"].startswith("Dispatch") else "transform"
    return f"relax.{module}.{_format_call(step)}"


def _format_pass_context_arguments(pipeline: Pipeline, options: PassContextOptions | None) -> list[str]:
    arguments = []
    if options:
        arguments.append(f"opt_level={options.opt_level!r}")
        arguments.append(f"config={options.config!r}")
    if pipeline.skip:
        arguments.append("instruments=[SkipPasses()]")
    return arguments


def _describe_expected_behavior(
    results: BySide[Result], toolchains: BySide[ToolchainInfo], reference_name: str | None
) -> str:
    text = "It compiles and runs"
    if reference_name:
        text += f", and matches the {reference_name} outputs"
    text += "."
    base_passes = results.base is not None and results.base.status in COMPLETED_STATUSES
    if base_passes and toolchains.base and toolchains.base != toolchains.head:
        text += f" It does on TVM {format_code_span(toolchains.base.commit or toolchains.base.version)}."
    return text


def _describe_environment(toolchain: ToolchainInfo, target: str, variables: list[str]) -> dict[str, str]:
    """Return the facts that a maintainer needs, by their label, without the empty ones."""
    facts = {"TVM": toolchain.version, "commit": toolchain.commit, "Python": toolchain.python_version}
    for name in _DEPENDENCY_PACKAGES:
        facts[name] = toolchain.lock.get(name)
    facts["target"] = target
    facts["variables that were set"] = ", ".join(variables)
    return {label: fact for label, fact in facts.items() if fact}
