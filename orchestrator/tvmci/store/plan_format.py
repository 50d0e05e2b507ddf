"""Encodes a chunk of a plan's jobs, with all that `resume` and a diagnosis need to run them again.

Format 2 is one gzipped JSON object. Its lists `workloads`, `targets`, `pipelines` and `settings` hold each
distinct part once, and a job refers to them by index. Each item of `jobs` is `[head]` or `[base, head]`.
"""

import gzip
import json
from collections.abc import Callable, Collection, Iterator, Sequence

from tvmci.model.job import DeviceClass, Job, JobKind, TestJob, WorkloadJob
from tvmci.model.side import BySide, Side
from tvmci.store import format_1, stored_forms
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Status

PLAN_FORMAT = 2
_FASTEST_COMPRESSION = 1


def encode_chunk(jobs: Sequence[BySide[Job]]) -> bytes:
    """Encode `jobs` in `PLAN_FORMAT`."""
    encoder = _ChunkEncoder()
    stored_jobs = [[encoder.encode_job(job) for job in sides] for sides in jobs]
    document = {
        "workloads": encoder.workloads.stored_parts,
        "targets": encoder.targets.stored_parts,
        "pipelines": encoder.pipelines.stored_parts,
        "settings": encoder.settings.stored_parts,
        "jobs": stored_jobs,
    }
    return gzip.compress(json.dumps(document).encode(), _FASTEST_COMPRESSION)


def decode_chunk(chunk_format: int, chunk: bytes, job_numbers: Collection[int]) -> Iterator[BySide[Job]]:
    """Decode the jobs of `chunk` that are in `job_numbers`, each with its other side.

    Raises `UsageError` if `chunk_format` is that of a newer tvmci.
    """
    if chunk_format == 1:
        yield from format_1.decode_plan(chunk, job_numbers)
        return
    if chunk_format != PLAN_FORMAT:
        raise UsageError(f"a newer tvmci wrote this run's plan, in format {chunk_format}; upgrade this one")
    document = json.loads(gzip.decompress(chunk))
    decoder = _ChunkDecoder(document)
    for stored_sides in document["jobs"]:
        if any(stored["number"] in job_numbers for stored in stored_sides):
            yield BySide.from_sequence([decoder.decode_job(stored) for stored in stored_sides])


class _PartList[T]:
    """The encoded parts of one type. The planner makes jobs share objects, so identity finds the repeats."""

    def __init__(self, encode: Callable[[T], JsonObject]) -> None:
        self.stored_parts: list[JsonObject] = []
        self._encode = encode
        self._index_by_identity: dict[int, int] = {}

    def add_part(self, part: T) -> int:
        """Return the index of `part`, which the caller keeps alive, adding it if it is new."""
        if id(part) not in self._index_by_identity:
            self._index_by_identity[id(part)] = len(self.stored_parts)
            self.stored_parts.append(self._encode(part))
        return self._index_by_identity[id(part)]


class _ChunkEncoder:
    def __init__(self) -> None:
        self.workloads = _PartList(stored_forms.encode_workload)
        self.targets = _PartList(stored_forms.encode_target)
        self.pipelines = _PartList(stored_forms.encode_pipeline)
        self.settings = _PartList(stored_forms.encode_settings)

    def encode_job(self, job: Job) -> JsonObject:
        stored: JsonObject = {
            "number": job.number,
            "kind": job.kind,
            "known": job.known_status,
            "side": job.side,
            "peer": job.peer_number,
        }
        if isinstance(job, TestJob):
            stored["project"] = job.project_name
            stored["node_id"] = job.node_id
            stored["device_class"] = job.device_class
        else:
            stored["workload"] = self.workloads.add_part(job.workload)
            stored["target"] = self.targets.add_part(job.target)
            stored["pipeline"] = self.pipelines.add_part(job.pipeline)
            stored["settings"] = self.settings.add_part(job.settings)
        return stored


class _ChunkDecoder:
    def __init__(self, document: JsonObject) -> None:
        self._workloads = [stored_forms.decode_workload(stored) for stored in document["workloads"]]
        self._targets = [stored_forms.decode_target(stored) for stored in document["targets"]]
        self._pipelines = [stored_forms.decode_pipeline(stored) for stored in document["pipelines"]]
        self._settings = [stored_forms.decode_settings(stored) for stored in document["settings"]]

    def decode_job(self, stored: JsonObject) -> Job:
        known_status = Status(stored["known"]) if stored["known"] else None
        side = Side(stored["side"]) if stored["side"] else None
        if JobKind(stored["kind"]) is JobKind.TEST:
            return TestJob(
                number=stored["number"],
                known_status=known_status,
                side=side,
                peer_number=stored["peer"],
                project_name=stored["project"],
                node_id=stored["node_id"],
                device_class=DeviceClass(stored["device_class"]),
            )
        return WorkloadJob(
            number=stored["number"],
            known_status=known_status,
            side=side,
            peer_number=stored["peer"],
            workload=self._workloads[stored["workload"]],
            target=self._targets[stored["target"]],
            pipeline=self._pipelines[stored["pipeline"]],
            settings=self._settings[stored["settings"]],
        )
