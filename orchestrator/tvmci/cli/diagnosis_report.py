"""Executes a diagnosis with a progress display, and prints what it found and what to do next."""

import shlex
import sys
from dataclasses import dataclass

from tvmci.api.diagnoses import DiagnosisOutcome, execute_diagnosis
from tvmci.api.option_reader import OptionReader
from tvmci.cli.output import Output
from tvmci.cli.progress import ProgressDisplay
from tvmci.cli.signals import stop_work_on_signal
from tvmci.common.errors import ExitCode
from tvmci.model.diagnosis import Diagnosis, DiagnosisCommand
from tvmci.reports.diagnoses import format_diagnosis
from tvmci.reports.diagnosis_documents import (
    create_bisect_report,
    create_explain_report,
    create_reduce_report,
    create_repro_report,
)
from tvmci.reports.json_report import encode_document


@dataclass(frozen=True, kw_only=True)
class _CommandReport:
    """What one command shows."""

    document: object  # for --json
    diagnosis: Diagnosis  # without the parts that earlier commands found
    next_step: str
    is_conclusive: bool = True


def diagnose_and_report(command: DiagnosisCommand, subject: list[str], reader: OptionReader) -> ExitCode:
    """Return `FINDINGS` if a bisection names no revision, or a reproducer does not fail as its job did."""
    output = Output.from_options(reader)
    with stop_work_on_signal(), ProgressDisplay(sys.stderr) as progress_display:
        outcome = execute_diagnosis(command, subject, reader, progress_display)
    report = _create_command_report(command, outcome)
    output.write_json(encode_document(report.document))
    output.print_lines([*format_diagnosis(report.diagnosis), report.next_step])
    return ExitCode.SUCCESS if report.is_conclusive else ExitCode.FINDINGS


def _create_command_report(command: DiagnosisCommand, outcome: DiagnosisOutcome) -> _CommandReport:
    diagnosis = outcome.diagnosis
    result_id = diagnosis.result_id
    directory = shlex.quote(str(outcome.output_directory))
    match command:
        case DiagnosisCommand.BISECT:
            bisect_report = create_bisect_report(diagnosis)
            return _CommandReport(
                document=bisect_report,
                diagnosis=Diagnosis(result_id, bisection=diagnosis.bisection),
                next_step=f"Find the pass and the kernel: tvmci explain {result_id}{outcome.location_flags}",
                is_conclusive=bool(bisect_report.first_bad),
            )
        case DiagnosisCommand.EXPLAIN:
            return _CommandReport(
                document=create_explain_report(diagnosis),
                diagnosis=Diagnosis(result_id, explanation=diagnosis.explanation),
                next_step=f"See it again: tvmci show {result_id}{outcome.location_flags}",
            )
        case DiagnosisCommand.REDUCE:
            toolchain = shlex.quote(outcome.toolchain_name)
            return _CommandReport(
                document=create_reduce_report(diagnosis, outcome.output_directory),
                diagnosis=Diagnosis(result_id, reduction=diagnosis.reduction),
                next_step=f"Make a script of it: tvmci repro {directory} --toolchain {toolchain}",
            )
        case DiagnosisCommand.REPRO:
            repro_report = create_repro_report(diagnosis, outcome.output_directory)
            script_step = f"Run it: python {directory}/repro.py."
            return _CommandReport(
                document=repro_report,
                diagnosis=Diagnosis(result_id, reproducer=diagnosis.reproducer),
                next_step=f"{script_step} The text for an issue is in {directory}/report.md.",
                is_conclusive=repro_report.is_faithful,
            )
