"""Bisects, explains, reduces and reproduces one job's failure or slowdown.

The `subject` of each function is a stored result's id, such as `12-3`; or the path of one job, which is run
first; or a base and a head followed by that path.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from tvmci.api.backend_options import open_selected_backend
from tvmci.api.diagnosis_requests import create_diagnose_request
from tvmci.api.option_reader import OptionReader, convert_paths
from tvmci.api.options import BisectOptions, ExplainOptions, PathArgument, ReduceOptions
from tvmci.api.progress import execute_with_progress
from tvmci.backends.backend import Backend
from tvmci.model.diagnosis import Diagnosis, DiagnosisCommand, OutputFiles
from tvmci.model.progress import ProgressCallback
from tvmci.reports.diagnosis_documents import (
    BisectReport,
    ExplainReport,
    ReduceReport,
    ReproReport,
    create_bisect_report,
    create_explain_report,
    create_reduce_report,
    create_repro_report,
)
from tvmci_worker.protocol.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class DiagnosisOutcome:
    """A finished diagnosis, with what a suggestion of the next command needs."""

    diagnosis: Diagnosis
    output_directory: Path  # the working directory, if the command writes no files
    toolchain_name: str  # the head's
    location_flags: str


def bisect(
    *subject: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[BisectOptions]
) -> BisectReport:
    """Find the first release or commit that breaks a job or slows it down."""
    reader = OptionReader.from_keywords("bisect", options, BisectOptions.__optional_keys__)
    outcome = execute_diagnosis(DiagnosisCommand.BISECT, convert_paths(subject), reader, on_progress)
    return create_bisect_report(outcome.diagnosis)


def explain(
    *subject: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[ExplainOptions]
) -> ExplainReport:
    """Name the operator, pass and kernel behind a failure or a slowdown."""
    reader = OptionReader.from_keywords("explain", options, ExplainOptions.__optional_keys__)
    outcome = execute_diagnosis(DiagnosisCommand.EXPLAIN, convert_paths(subject), reader, on_progress)
    return create_explain_report(outcome.diagnosis)


def reduce(
    *subject: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[ReduceOptions]
) -> ReduceReport:
    """Shrink a failing ONNX model to the nodes that fail, and write it to the new directory `output`."""
    reader = OptionReader.from_keywords("reduce", options, ReduceOptions.__optional_keys__)
    outcome = execute_diagnosis(DiagnosisCommand.REDUCE, convert_paths(subject), reader, on_progress)
    return create_reduce_report(outcome.diagnosis, outcome.output_directory)


def repro(
    *subject: PathArgument, on_progress: ProgressCallback | None = None, **options: Unpack[ReduceOptions]
) -> ReproReport:
    """Write a script that shows a failure with only TVM, and a report, to the new directory `output`."""
    reader = OptionReader.from_keywords("repro", options, ReduceOptions.__optional_keys__)
    outcome = execute_diagnosis(DiagnosisCommand.REPRO, convert_paths(subject), reader, on_progress)
    return create_repro_report(outcome.diagnosis, outcome.output_directory)


def execute_diagnosis(
    command: DiagnosisCommand, subject: list[str], reader: OptionReader, on_progress: ProgressCallback | None
) -> DiagnosisOutcome:
    """Execute `command` for `subject`, and write the files that it produces."""
    output_directory = reader.read_path("output")
    if output_directory and _has_content(output_directory):
        raise UsageError(f"{output_directory} already holds something; give --output a new directory")
    with open_selected_backend(reader) as backend:
        request = create_diagnose_request(backend, command, subject, reader)
        response = execute_with_progress(backend, request, on_progress)
        if response.files:
            if output_directory is None:
                output_directory = _find_unused_path(f"{command}-{response.diagnosis.result_id}")
            _write_output_files(backend, response.files, output_directory)
        return DiagnosisOutcome(
            diagnosis=response.diagnosis,
            output_directory=output_directory or Path(),
            toolchain_name=request.sources.head.name,
            location_flags=backend.location_flags,
        )


def _has_content(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _find_unused_path(stem: str) -> Path:
    """Return the first of `stem`, `stem-2`, `stem-3` and so on that does not exist."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def _write_output_files(backend: Backend, files: OutputFiles, directory: Path) -> None:
    for name, digest in files.blob_digests.items():
        if name not in files.texts:
            backend.copy_blob(digest, _prepare_output_path(directory, name))
    for name, text in files.texts.items():
        _prepare_output_path(directory, name).write_text(text, encoding="utf-8")


def _prepare_output_path(directory: Path, name: str) -> Path:
    """Create the parent of the file `name`. The name comes from a job, so it must not escape `directory`."""
    path = (directory / name).resolve()
    if not path.is_relative_to(directory.resolve()):
        raise UsageError(f"{name} would lie outside {directory}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
