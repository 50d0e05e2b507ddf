"""Reads the plans and spool files that were written before schema revision 0006.

In that format, a comparison's base and head are consecutive jobs, a test is a workload of the kind `pytest`,
and only a result's message says why it failed. Nothing else in tvmci may rely on any of this, apart from
migration 0006.
"""

import gzip
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tvmci.model.job import DeviceClass, Job, TestJob, WorkloadJob
from tvmci.model.result import FailureReason
from tvmci.model.side import BySide, Side
from tvmci.store import stored_forms
from tvmci.store.result_rows import RowsByTable
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.status import Status

_PEER_OFFSET_BY_SIDE = {Side.BASE: 1, Side.HEAD: -1}
_DATA_SET_PREFIX = re.compile(r"in data set (\d{1,9}),")
_MISSING_HARDWARE = re.compile(r"the target (is|has|needs)|the CPU lacks|there is no \w+ device")


def decode_plan(compressed: bytes, job_numbers: Collection[int]) -> Iterator[BySide[Job]]:
    """Decode the jobs in `job_numbers`, with their other sides, from gzipped lines of one job each."""
    decoder = _JobDecoder()
    base = None
    for number, line in enumerate(gzip.GzipFile(fileobj=io.BytesIO(compressed)), start=1):
        if not any(neighbor in job_numbers for neighbor in (number - 1, number, number + 1)):
            continue
        job = decoder.decode_job(json.loads(line))
        if job.side is Side.BASE:
            base = job
        elif job.number in job_numbers or job.peer_number in job_numbers:
            yield BySide(base=base, head=job)


class _JobDecoder:
    """Decodes jobs so that equal targets, pipelines and settings are one object, as in a new plan."""

    def __init__(self) -> None:
        self._parts_by_json: dict[str, Any] = {}

    def decode_job(self, stored: JsonObject) -> Job:
        number = stored["number"]
        known_status = Status(stored["known"]) if stored["known"] else None
        side = Side(stored["side"]) if stored["side"] else None
        peer_number = number + _PEER_OFFSET_BY_SIDE[side] if side else None
        if stored["workload"]["kind"] == "pytest":
            return TestJob(
                number=number,
                known_status=known_status,
                side=side,
                peer_number=peer_number,
                project_name=stored["workload"]["main"],
                node_id=stored["workload"]["name"],
                device_class=DeviceClass(stored["target"]["text"]),
            )
        return WorkloadJob(
            number=number,
            known_status=known_status,
            side=side,
            peer_number=peer_number,
            workload=stored_forms.decode_workload(stored["workload"]),
            target=self._decode_shared(stored_forms.decode_target, stored["target"]),
            pipeline=self._decode_shared(stored_forms.decode_pipeline, stored["pipeline"]),
            settings=self._decode_shared(stored_forms.decode_settings, stored["settings"]),
        )

    def _decode_shared[T](self, decode: Callable[[JsonObject], T], stored: JsonObject) -> T:
        text = json.dumps(stored)
        if text not in self._parts_by_json:
            self._parts_by_json[text] = decode(stored)
        part: T = self._parts_by_json[text]
        return part


def upgrade_spooled_rows(rows: RowsByTable) -> RowsByTable:
    """Change one spooled batch in place, as migration 0006 changes stored rows, and return it."""
    for result_row in rows.get("results", []):
        result_row["reason"] = _infer_reason(result_row["status"], result_row["message"])
        match = _DATA_SET_PREFIX.match(result_row["message"])
        result_row["data_set_index"] = int(match[1]) if match else None
    for comparison_row in rows.get("comparisons", []):
        changes_by_metric = comparison_row.pop("builds")
        comparison_row["is_detuned"] = changes_by_metric.pop("tuning", None) is not None
        for metric, change in changes_by_metric.items():
            ratio_low, ratio_high = change["interval"] or (None, None)
            change_row = {
                "run_id": comparison_row["run_id"],
                "job": comparison_row["job"],
                "metric": metric,
                "verdict": change["verdict"],
                "ratio": change["ratio"],
                "ratio_low": ratio_low,
                "ratio_high": ratio_high,
                "confidence": change["confidence"],
                "ratios": change["ratios"],
            }
            rows.setdefault("build_changes", []).append(change_row)
    return rows


def _infer_reason(status: str, message: str) -> FailureReason | None:
    if status == Status.UNSCHEDULABLE and _MISSING_HARDWARE.search(message):
        return FailureReason.MISSING_HARDWARE
    if status == Status.CANCELLED and message == "--maxfail was reached":
        return FailureReason.MAXFAIL_REACHED
    if status == Status.ERROR and message.startswith("linking failed"):
        return FailureReason.LINK_FAILED
    return None
