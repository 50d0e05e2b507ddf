"""Turns a batch of results into rows, and inserts those. Between the two, the rows can wait in the spool."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from tvmci.model.comparison import Change, Comparison
from tvmci.model.job import Job, TestJob, WorkloadJob
from tvmci.model.result import Result
from tvmci.model.side import Side
from tvmci.model.toolchain import ToolchainInfo
from tvmci.store import schema
from tvmci.store.job_parts import PartRows
from tvmci.store.row_ids import compute_content_id
from tvmci.store.statements import insert_missing_rows, list_rows_by_id
from tvmci.store.stored_forms import encode_inventory, encode_toolchain_info
from tvmci.store.test_histories import create_history_row, merge_history_rows
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Inventory

type RowsByTable = dict[str, list[JsonObject]]  # by the table's name; every value is JSON
type ResultBatch = Sequence[tuple[Job, Result]]
type ToolchainsByWorker = Mapping[tuple[str, str | None], ToolchainInfo]  # by a result's toolchain and worker

# Each table follows those that it refers to.
_INSERTION_ORDER = (
    schema.toolchains,
    schema.workers,
    schema.pass_lists,
    schema.series,
    schema.operators,
    schema.results,
    schema.samples,
    schema.logs,
    schema.comparisons,
    schema.build_changes,
)


def create_result_rows(
    batch: ResultBatch,
    toolchains: ToolchainsByWorker,
    workers: Mapping[str, Inventory],
    finished_at: datetime,
) -> RowsByTable:
    """Create the rows for the results in `batch`, and for their toolchains, workers and series."""
    builder = _RowBuilder(toolchains, workers, finished_at)
    for job, result in batch:
        builder.add_result(job, result)
    return builder.collect_rows()


def insert_result_rows(connection: sa.Connection, rows: RowsByTable) -> None:
    """Insert `rows`. A stored result stays, since a commit can succeed although its reply is lost."""
    for table in _INSERTION_ORDER:
        table_rows = rows.get(table.name, [])
        if table is schema.results:
            table_rows = [
                {**row, "finished_at": datetime.fromisoformat(row["finished_at"])} for row in table_rows
            ]
        insert_missing_rows(connection, table, table_rows)
    merge_history_rows(connection, rows.get(schema.tests.name, []))


class _RowBuilder:
    def __init__(
        self, toolchains: ToolchainsByWorker, workers: Mapping[str, Inventory], finished_at: datetime
    ) -> None:
        self._toolchains = toolchains
        self._workers = workers
        self._finished_at = finished_at.isoformat()
        self._parts = PartRows()
        self._toolchain_ids: dict[tuple[str, str | None], int] = {}
        self._worker_ids: dict[str, int] = {}
        self._shared_rows: dict[str, dict[int, JsonObject]] = defaultdict(dict)  # by table, then by id
        self._job_rows: RowsByTable = defaultdict(list)

    def add_result(self, job: Job, result: Result) -> None:
        series_id = None
        if isinstance(job, TestJob):
            has_run = bool(result.phases_s)
            if has_run and result.side is not Side.BASE:
                self._job_rows[schema.tests.name].append(create_history_row(job, result))
        elif result.worker:
            series_id = self._add_series(job, result, self._workers[result.worker])
        self._add_job_row(schema.results, result, self._create_result_columns(result, series_id))
        if result.latency:
            samples = {"samples_s": result.latency.samples_s, "circumstances": result.latency.metadata}
            self._add_job_row(schema.samples, result, samples)
        if result.mismatches or result.traceback or result.log:
            logs = {"mismatches": result.mismatches, "traceback": result.traceback, "log": result.log}
            self._add_job_row(schema.logs, result, logs)
        if result.comparison:
            self._add_comparison(result, result.comparison)

    def collect_rows(self) -> RowsByTable:
        """Return all rows. Those that other drivers may write too are in order of id, to avoid deadlocks."""
        rows = dict(self._job_rows)
        if schema.tests.name in rows:
            rows[schema.tests.name].sort(key=lambda row: row["id"])
        for table_name, rows_by_id in self._shared_rows.items():
            rows[table_name] = list_rows_by_id(rows_by_id)
        return rows

    def _create_result_columns(self, result: Result, series_id: int | None) -> JsonObject:
        pass_list_id = None
        if result.passes:
            pass_list_id = self._add_shared_row(schema.pass_lists, {"passes": result.passes})
        columns = {
            "series_id": series_id,
            "toolchain_id": self._add_toolchain(result),
            "worker_id": self._add_worker(result.worker) if result.worker else None,
            "pass_list_id": pass_list_id,
            "finished_at": self._finished_at,
            "status": result.status,
            "phase": result.phase,
            "message": result.message,
            "cause": result.cause,
            "reason": result.reason,
            "signal": result.signal,
            "attempts": result.attempt_count,
            "build_cached": result.is_build_cached,
            "reference": result.reference,
            "max_abs_error": result.max_abs_error,
            "max_rel_error": result.max_rel_error,
            "data_set_index": result.data_set_index,
            "median_s": result.latency.median_s if result.latency else None,
            "peak_bytes": result.peak_bytes,
            "artifact": result.artifact,
            "artifact_bytes": result.artifact_bytes,
            "kernels": result.kernels or None,
        }
        for phase, column_name in schema.PHASE_COLUMNS.items():
            columns[column_name] = result.phases_s.get(phase)
        return columns

    def _add_comparison(self, result: Result, comparison: Comparison) -> None:
        columns = _create_change_columns(comparison.change)
        columns["base_job"] = result.peer_number
        columns["same_code"] = comparison.has_same_code
        columns["is_detuned"] = comparison.is_detuned
        self._add_job_row(schema.comparisons, result, columns)
        for metric, change in comparison.build_changes.items():
            columns = _create_change_columns(change)
            columns["metric"] = metric
            self._add_job_row(schema.build_changes, result, columns)

    def _add_series(self, job: WorkloadJob, result: Result, worker: Inventory) -> int:
        """Add the series of `result`, and its workload's operators. Return the series' id."""
        part_ids = self._parts.add_job(job)
        if result.operators:
            self._shared_rows[schema.operators.name][part_ids.workload_id] = {"operators": result.operators}
        if job.target.board:
            hardware_class = f"board {job.target.board.key}"
        else:
            hardware_class = worker.get_hardware_class(job.target.resources)
        toolchain = self._toolchains[result.toolchain, result.worker]
        row = {
            "workload_id": part_ids.workload_id,
            "target_id": part_ids.target_id,
            "pipeline_id": part_ids.pipeline_id,
            "hardware_class": hardware_class,
            "threads": job.settings.thread_count,
            "isolation": "docker" if toolchain.image else "process",
        }
        return self._add_shared_row(schema.series, row)

    def _add_toolchain(self, result: Result) -> int:
        key = (result.toolchain, result.worker)
        if key not in self._toolchain_ids:
            row = encode_toolchain_info(self._toolchains[key])
            self._toolchain_ids[key] = self._add_shared_row(schema.toolchains, row)
        return self._toolchain_ids[key]

    def _add_worker(self, name: str) -> int:
        if name not in self._worker_ids:
            worker = self._workers[name]
            row = {
                "name": name,
                "hardware_class": worker.hardware_class,
                "inventory": encode_inventory(worker),
            }
            self._worker_ids[name] = self._add_shared_row(schema.workers, row)
        return self._worker_ids[name]

    def _add_shared_row(self, table: sa.Table, row: JsonObject) -> int:
        row_id = compute_content_id(row)
        self._shared_rows[table.name][row_id] = row
        return row_id

    def _add_job_row(self, table: sa.Table, result: Result, columns: JsonObject) -> None:
        self._job_rows[table.name].append({"run_id": result.run_id, "job": result.job_number, **columns})


def _create_change_columns(change: Change) -> JsonObject:
    ratio_low, ratio_high = change.interval or (None, None)
    return {
        "verdict": change.verdict,
        "ratio": change.ratio,
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "confidence": change.confidence,
        "ratios": change.ratios,
    }
