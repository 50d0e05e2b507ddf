"""The submission: a request in the form in which a client sends it to its driver on the head.

It is gzipped JSON lines: a header, and then one line for each workload entry, so that the driver need not
hold all entries both as JSON and as objects. It has the toolchains' secrets, so it is never stored.
"""

import gzip
import io
import json
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from tvmci.cluster.wire_format import decode_message, encode_message
from tvmci.model.diagnosis import DiagnosisRequest, DiagnosisResponse
from tvmci.model.nightly import NightlyOptions, NightlyReport
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSource
from tvmci.planning.run_spec import RunSpec
from tvmci.workflows.requests import DiagnoseRequest, NightlyRequest, Request, ResumeRequest, RunRequest


class RequestKind(StrEnum):
    RUN = "run"
    RESUME = "resume"
    NIGHTLY = "nightly"
    DIAGNOSE = "diagnose"


_RESPONSE_TYPES: dict[RequestKind, type] = {
    RequestKind.RUN: int,
    RequestKind.RESUME: int,
    RequestKind.NIGHTLY: NightlyReport,
    RequestKind.DIAGNOSE: DiagnosisResponse,
}


@dataclass(frozen=True, kw_only=True)
class Submission:
    """The fields of any request, as plain data. Those that its `kind` lacks are None."""

    kind: RequestKind
    max_slot_count: int | None
    sources: BySide[ToolchainSource]
    spec: RunSpec | None = None
    run_id: int | None = None
    nightly_options: NightlyOptions | None = None
    diagnosis: DiagnosisRequest | None = None

    @property
    def response_type(self) -> type:
        return _RESPONSE_TYPES[self.kind]


def create_submission(request: Request[Any]) -> Submission:
    """Return the fields of `request`. For a `RunRequest`, this reads the workloads' files."""
    match request:
        case RunRequest():
            return Submission(
                kind=RequestKind.RUN,
                max_slot_count=request.max_slot_count,
                sources=request.sources,
                spec=request.read_spec(),
            )
        case ResumeRequest():
            return Submission(
                kind=RequestKind.RESUME,
                max_slot_count=request.max_slot_count,
                sources=request.sources,
                run_id=request.run_id,
            )
        case NightlyRequest():
            return Submission(
                kind=RequestKind.NIGHTLY,
                max_slot_count=request.max_slot_count,
                sources=BySide(head=request.source),
                spec=request.spec,
                nightly_options=request.options,
            )
        case DiagnoseRequest():
            return Submission(
                kind=RequestKind.DIAGNOSE,
                max_slot_count=request.max_slot_count,
                sources=request.sources,
                spec=request.spec,
                diagnosis=request.diagnosis,
            )
    raise TypeError(f"cannot submit a {type(request).__name__}")


def create_request(submission: Submission) -> Request[Any]:
    """Invert `create_submission`. Raises `ValueError` if a field that the kind needs is None."""
    max_slot_count = submission.max_slot_count
    sources = submission.sources
    match submission:
        case Submission(kind=RequestKind.RUN, spec=RunSpec() as spec):
            return RunRequest(max_slot_count=max_slot_count, sources=sources, read_spec=lambda: spec)
        case Submission(kind=RequestKind.RESUME, run_id=int() as run_id):
            return ResumeRequest(max_slot_count=max_slot_count, sources=sources, run_id=run_id)
        case Submission(
            kind=RequestKind.NIGHTLY, spec=RunSpec() as spec, nightly_options=NightlyOptions() as options
        ):
            return NightlyRequest(
                max_slot_count=max_slot_count, source=sources.head, spec=spec, options=options
            )
        case Submission(kind=RequestKind.DIAGNOSE, diagnosis=DiagnosisRequest() as diagnosis):
            return DiagnoseRequest(
                max_slot_count=max_slot_count, sources=sources, spec=submission.spec, diagnosis=diagnosis
            )
    raise ValueError(f"the {submission.kind} submission lacks a required field")


def encode_submission(submission: Submission) -> bytes:
    """Return the body of the HTTP request. It omits the files' paths on the client."""
    header = submission
    entries = []
    if spec := submission.spec:
        pipelines = {name: replace(pipeline, paths={}) for name, pipeline in spec.pipelines.items()}
        header = replace(submission, spec=replace(spec, entries=[], pipelines=pipelines))
        entries = spec.entries
    body = io.BytesIO()
    with gzip.GzipFile(fileobj=body, mode="wb", compresslevel=1) as file:
        file.write(encode_message(header))
        for entry in entries:
            file.write(encode_message(replace(entry, workload=replace(entry.workload, paths={}))))
    return body.getvalue()


def decode_submission(body: bytes) -> Submission:
    """Invert `encode_submission`."""
    lines = map(json.loads, gzip.GzipFile(fileobj=io.BytesIO(body)))
    header = next(lines)
    if header["spec"]:
        header["spec"]["entries"] = lines  # pydantic consumes the iterator one entry at a time
    return decode_message(Submission, header)
