"""Encodes the public documents as JSON, and writes a run's JSON report."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import Enum
from typing import TextIO

from tvmci.analysis.pairs import pair_results
from tvmci.analysis.summary import RunSummary
from tvmci.model.result import Result
from tvmci.model.run import Run
from tvmci.reports.document_builder import (
    create_comparison_document,
    create_result_document,
    create_run_report,
)
from tvmci.reports.documents import AlertDocument, ComparisonDocument, ResultDocument, RunReport
from tvmci_worker.protocol.json_codec import JsonObject

_TEST_KEYS = ("against", "flaky", "newly_skipped", "gone")
_COMPARISON_KEYS = ("geometric_mean", "comparisons")
_ALERT_TIME_KEYS = ("raised_at", "marked_at")
_SCALAR_TYPES = frozenset((str, int, float, bool, type(None)))


def encode_document(document: object) -> JsonObject:
    """Convert one of the public documents to the plain values of its JSON."""
    encoded: JsonObject = {key: _encode_value(value) for key, value in vars(document).items()}
    if isinstance(document, RunReport):
        for key in _list_omitted_keys(document):
            del encoded[key]
    elif isinstance(document, AlertDocument):
        # An alert's times end in `Z`, unlike a run's, which end in `+00:00`.
        for key in _ALERT_TIME_KEYS:
            if encoded[key] is not None:
                encoded[key] = encoded[key].replace("+00:00", "Z")
    return encoded


def write_json(file: TextIO, run: Run, summary: RunSummary, results: Iterable[Result]) -> None:
    """Write the JSON report of `run` to `file`.

    `results` are those of `summary` with their details. Each is written on its own line as it is read, so a
    large run's logs are never all in memory.
    """
    list_key = "comparisons" if run.comparison else "results"
    header = encode_document(create_run_report(run, summary, results=()))
    del header[list_key]
    file.write(json.dumps(header).removesuffix("}"))
    file.write(f', "{list_key}": [')
    separator = "\n"
    for document in _create_list_documents(run, results):
        # These documents hold no times, so `vars` encodes them, and is much faster than `encode_document`.
        file.write(separator + json.dumps(document, default=vars, allow_nan=False))
        separator = ",\n"
    file.write("\n]}\n")


def _create_list_documents(
    run: Run, results: Iterable[Result]
) -> Iterator[ResultDocument | ComparisonDocument]:
    if run.comparison:
        return (create_comparison_document(run, pair) for pair in pair_results(results))
    return (create_result_document(run, result) for result in results)


def _list_omitted_keys(report: RunReport) -> list[str]:
    """List the keys that do not apply to this kind of run."""
    omitted_keys = ["results"] if report.contrast else list(_COMPARISON_KEYS)
    if report.flaky is None:
        omitted_keys.extend(_TEST_KEYS)
    return omitted_keys


def _encode_value(value: object) -> object:
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict):
        return {_encode_value(key): _encode_value(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return encode_document(value)
    return value
