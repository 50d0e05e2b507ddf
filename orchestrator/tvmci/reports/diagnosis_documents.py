"""The public form of diagnoses: what `bisect`, `explain`, `reduce` and `repro` return, and write as JSON.

As in `documents`, each attribute is a key of the JSON, in the same order. docs/diagnosis.md describes them.
"""

from dataclasses import dataclass
from pathlib import Path

from tvmci.model.diagnosis import (
    Bisection,
    Diagnosis,
    Explanation,
    KernelTiming,
    Reduction,
    Reproducer,
    StepVerdict,
)
from tvmci.reports.diagnoses import get_bisection_problem


@dataclass(frozen=True, kw_only=True)
class StepDocument:
    """The judgement of one revision in a bisection."""

    revision: str
    verdict: StepVerdict
    why: str


@dataclass(frozen=True, kw_only=True)
class BisectionDocument:
    """The outcome of a search for the first bad revision."""

    last_good: str | None
    first_bad: str | None
    subject: str  # of the first bad commit
    remaining: list[str]  # the revisions that may be the first bad one
    steps: list[StepDocument]
    problem: str  # why there is no `first_bad`


@dataclass(frozen=True, kw_only=True)
class KernelDocument:
    """The time of all a kernel's calls in one call of the workload. A side that lacks the kernel has None."""

    name: str
    calls: int
    seconds: float | None
    base_seconds: float | None
    interval: tuple[float, float] | None  # of head over base
    is_suspect: bool


@dataclass(frozen=True, kw_only=True)
class DiffDocument:
    """The difference in one function's IR, after the first pass that makes the sides differ."""

    function: str
    after: str  # that pass
    text: str


@dataclass(frozen=True, kw_only=True)
class ExplanationDocument:
    """The operator, stage and kernel behind a failure or a change in time."""

    toolchains: list[str]
    summary: str
    operator: str | None
    stage: str | None
    kernel: str | None
    kernels: list[KernelDocument]
    passes: dict[str, float]  # the seconds that each took
    diffs: list[DiffDocument]


@dataclass(frozen=True, kw_only=True)
class ReductionDocument:
    """The fewest nodes of an ONNX model that still fail, and how they fail."""

    nodes_before: int
    nodes: list[str]
    compilations: int
    status: str
    message: str


@dataclass(frozen=True, kw_only=True)
class ReproducerDocument:
    """How a generated script behaved when it was tried."""

    outcomes: dict[str, str]  # by toolchain
    is_faithful: bool  # it fails as the job did
    variables: list[str]  # the names of those that the script may need


@dataclass(frozen=True, kw_only=True)
class _ResultReference:
    """As the last base class of a document, this puts `result` first among its keys."""

    result: str  # the id of the diagnosed result, as in `12-3`


@dataclass(frozen=True, kw_only=True)
class DiagnosisDocument(_ResultReference):
    """All that has been found about one result."""

    bisection: BisectionDocument | None
    explanation: ExplanationDocument | None
    reduction: ReductionDocument | None
    reproducer: ReproducerDocument | None


@dataclass(frozen=True, kw_only=True)
class BisectReport(BisectionDocument, _ResultReference):
    """What `bisect` found."""


@dataclass(frozen=True, kw_only=True)
class ExplainReport(ExplanationDocument, _ResultReference):
    """What `explain` found."""


@dataclass(frozen=True, kw_only=True)
class ReduceReport(ReductionDocument, _ResultReference):
    """What `reduce` found."""

    output: str  # the directory with the reduced case


@dataclass(frozen=True, kw_only=True)
class ReproReport(ReproducerDocument, _ResultReference):
    """What `repro` found."""

    output: str  # the directory with the script


def create_diagnosis_document(diagnosis: Diagnosis) -> DiagnosisDocument:
    """Describe every part of `diagnosis`."""
    return DiagnosisDocument(
        result=str(diagnosis.result_id),
        bisection=_create_bisection_document(diagnosis.bisection) if diagnosis.bisection else None,
        explanation=_create_explanation_document(diagnosis.explanation) if diagnosis.explanation else None,
        reduction=_create_reduction_document(diagnosis.reduction) if diagnosis.reduction else None,
        reproducer=_create_reproducer_document(diagnosis.reproducer) if diagnosis.reproducer else None,
    )


def create_bisect_report(diagnosis: Diagnosis) -> BisectReport:
    """Describe the bisection of `diagnosis`, which must have one."""
    assert diagnosis.bisection is not None
    bisection = _create_bisection_document(diagnosis.bisection)
    return BisectReport(result=str(diagnosis.result_id), **vars(bisection))


def create_explain_report(diagnosis: Diagnosis) -> ExplainReport:
    """Describe the explanation of `diagnosis`, which must have one."""
    assert diagnosis.explanation is not None
    explanation = _create_explanation_document(diagnosis.explanation)
    return ExplainReport(result=str(diagnosis.result_id), **vars(explanation))


def create_reduce_report(diagnosis: Diagnosis, output_directory: Path | str) -> ReduceReport:
    """Describe the reduction of `diagnosis`, which must have one."""
    assert diagnosis.reduction is not None
    reduction = _create_reduction_document(diagnosis.reduction)
    return ReduceReport(result=str(diagnosis.result_id), **vars(reduction), output=str(output_directory))


def create_repro_report(diagnosis: Diagnosis, output_directory: Path | str) -> ReproReport:
    """Describe the reproducer of `diagnosis`, which must have one."""
    assert diagnosis.reproducer is not None
    reproducer = _create_reproducer_document(diagnosis.reproducer)
    return ReproReport(result=str(diagnosis.result_id), **vars(reproducer), output=str(output_directory))


def _create_bisection_document(bisection: Bisection) -> BisectionDocument:
    steps = [
        StepDocument(revision=step.revision, verdict=step.verdict, why=step.reason)
        for step in bisection.steps
    ]
    return BisectionDocument(
        last_good=bisection.last_good,
        first_bad=bisection.first_bad,
        subject=bisection.subject,
        remaining=bisection.remaining,
        steps=steps,
        problem=get_bisection_problem(bisection),
    )


def _create_explanation_document(explanation: Explanation) -> ExplanationDocument:
    diffs = [
        DiffDocument(function=diff.function, after=diff.after_pass, text=diff.text)
        for diff in explanation.diffs
    ]
    return ExplanationDocument(
        toolchains=explanation.toolchains,
        summary=explanation.summary,
        operator=explanation.operator,
        stage=explanation.stage,
        kernel=explanation.kernel,
        kernels=[_create_kernel_document(timing) for timing in explanation.kernels],
        passes=explanation.pass_times_s,
        diffs=diffs,
    )


def _create_kernel_document(timing: KernelTiming) -> KernelDocument:
    return KernelDocument(
        name=timing.name,
        calls=timing.call_count,
        seconds=timing.head_s,
        base_seconds=timing.base_s,
        interval=timing.interval,
        is_suspect=timing.is_suspect,
    )


def _create_reduction_document(reduction: Reduction) -> ReductionDocument:
    return ReductionDocument(
        nodes_before=reduction.original_node_count,
        nodes=reduction.nodes,
        compilations=reduction.compilation_count,
        status=reduction.status,
        message=reduction.message,
    )


def _create_reproducer_document(reproducer: Reproducer) -> ReproducerDocument:
    return ReproducerDocument(
        outcomes=reproducer.outcomes, is_faithful=reproducer.is_faithful, variables=reproducer.variables
    )
