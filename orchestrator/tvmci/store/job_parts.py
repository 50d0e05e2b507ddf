"""The rows of `workloads`, `targets` and `pipelines` that jobs refer to."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from tvmci.model.job import TEST_PIPELINE_NAME, DeviceClass, Job, Pipeline, TargetMap, TestJob, Workload
from tvmci.store import schema
from tvmci.store.row_ids import compute_content_id
from tvmci.store.statements import insert_missing_rows, list_rows_by_id
from tvmci.store.stored_forms import get_pipeline_definition, get_workload_definition
from tvmci_worker.protocol.json_codec import JsonObject

# A test has rows in these tables too, so that one query lists the jobs of both kinds by name.
_TEST_PIPELINE = Pipeline(TEST_PIPELINE_NAME)


@dataclass(frozen=True, slots=True)
class PartIds:
    """The ids of one job's parts."""

    workload_id: int
    target_id: int
    pipeline_id: int


class PartRows:
    """Collects the rows of many jobs' parts. It hashes an object that jobs share only once."""

    def __init__(self) -> None:
        self._workloads = _ContentRows()
        self._targets = _ContentRows()
        self._pipelines = _ContentRows()

    def add_job(self, job: Job) -> PartIds:
        """Add the parts of `job`, which the caller keeps alive, and return their ids."""
        if isinstance(job, TestJob):
            return PartIds(
                workload_id=self._workloads.add_part(job, _create_test_workload_row),
                target_id=self._targets.add_part(job.device_class, _create_test_target_row),
                pipeline_id=self._pipelines.add_part(_TEST_PIPELINE, _create_pipeline_row),
            )
        return PartIds(
            workload_id=self._workloads.add_part(job.workload, _create_workload_row),
            target_id=self._targets.add_part(job.target, _create_target_row),
            pipeline_id=self._pipelines.add_part(job.pipeline, _create_pipeline_row),
        )

    def insert_rows(self, connection: sa.Connection) -> None:
        """Insert the rows that the database lacks."""
        insert_missing_rows(connection, schema.workloads, list_rows_by_id(self._workloads.rows_by_id))
        insert_missing_rows(connection, schema.targets, list_rows_by_id(self._targets.rows_by_id))
        insert_missing_rows(connection, schema.pipelines, list_rows_by_id(self._pipelines.rows_by_id))


class _ContentRows:
    def __init__(self) -> None:
        self.rows_by_id: dict[int, JsonObject] = {}
        self._row_id_by_identity: dict[int, int] = {}

    def add_part[T](self, part: T, create_row: Callable[[T], JsonObject]) -> int:
        row_id = self._row_id_by_identity.get(id(part))
        if row_id is None:
            row = create_row(part)
            row_id = compute_content_id(row)
            self.rows_by_id[row_id] = row
            self._row_id_by_identity[id(part)] = row_id
        return row_id


def _create_workload_row(workload: Workload) -> JsonObject:
    return {"name": workload.name, "definition": get_workload_definition(workload)}


def _create_target_row(target: TargetMap) -> JsonObject:
    return {"name": target.text, "definition": target.definition}


def _create_pipeline_row(pipeline: Pipeline) -> JsonObject:
    return {"name": pipeline.name, "definition": get_pipeline_definition(pipeline)}


def _create_test_workload_row(job: TestJob) -> JsonObject:
    """The definition has a workload's keys, which keeps the ids that earlier runs gave these rows."""
    definition = {
        "kind": "pytest",
        "main": job.project_name,
        "digests": {},
        "data_sets": [],
        "dims": {},
        "symbolic": False,
        "params": {},
        "seed": 0,
    }
    return {"name": job.node_id, "definition": definition}


def _create_test_target_row(device_class: DeviceClass) -> JsonObject:
    return {"name": device_class.value, "definition": {}}
