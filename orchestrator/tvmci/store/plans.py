"""Writes and reads a run's planned jobs and toolchains."""

import itertools
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from tvmci.model.job import Job
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainInfo, ToolchainSpec
from tvmci.store import schema
from tvmci.store.database import Database
from tvmci.store.job_parts import PartRows
from tvmci.store.plan_format import PLAN_FORMAT, decode_chunk, encode_chunk
from tvmci.store.stored_forms import decode_toolchain_spec, encode_toolchain_spec
from tvmci_worker.protocol.json_codec import JsonObject

# Bounds the rows that are in memory at once, and what is decoded to read one job. A pair counts once.
MAX_CHUNK_SIZE = 2_000


def insert_planned_toolchains(
    connection: sa.Connection, run_id: int, specs: BySide[ToolchainSpec], toolchains: BySide[ToolchainInfo]
) -> None:
    """Store `specs`, each pinned to the commit that its installation in `toolchains` has."""
    stored_specs = [
        encode_toolchain_spec(spec, toolchain.commit)
        for spec, toolchain in zip(specs, toolchains, strict=True)
    ]
    connection.execute(sa.insert(schema.plans), {"run_id": run_id, "toolchains": stored_specs})


def insert_planned_jobs(connection: sa.Connection, run_id: int, jobs: Sequence[BySide[Job]]) -> None:
    """Store `jobs`, which are in order of their numbers: as rows to query, and as chunks to run again."""
    for chunk_jobs in itertools.batched(jobs, MAX_CHUNK_SIZE, strict=False):
        parts = PartRows()
        job_rows = [_create_job_row(run_id, job, parts) for sides in chunk_jobs for job in sides]
        parts.insert_rows(connection)
        connection.execute(sa.insert(schema.jobs), job_rows)
        chunk_row = {
            "run_id": run_id,
            "first_job": job_rows[0]["job"],
            "last_job": job_rows[-1]["job"],
            "format": PLAN_FORMAT,
            "jobs": encode_chunk(chunk_jobs),
        }
        connection.execute(sa.insert(schema.plan_chunks), chunk_row)


def _create_job_row(run_id: int, job: Job, parts: PartRows) -> JsonObject:
    part_ids = parts.add_job(job)
    return {
        "run_id": run_id,
        "job": job.number,
        "workload_id": part_ids.workload_id,
        "target_id": part_ids.target_id,
        "pipeline_id": part_ids.pipeline_id,
        "known": job.known_status,
        "kind": job.kind,
        "side": job.side,
        "peer_job": job.peer_number,
    }


def read_planned_toolchains(database: Database, run_id: int) -> BySide[ToolchainSpec]:
    """Return how to install the toolchains of the run `run_id`, which must exist."""
    query = sa.select(schema.plans.c.toolchains).where(schema.plans.c.run_id == run_id)
    with database.transaction() as connection:
        stored_specs = connection.execute(query).scalar_one()
    return BySide.from_sequence([decode_toolchain_spec(stored) for stored in stored_specs])


def read_planned_jobs(database: Database, run_id: int, job_numbers: Collection[int]) -> list[BySide[Job]]:
    """Return the jobs in `job_numbers` in order, each with its other side. Unknown numbers are ignored."""
    if not job_numbers:
        return []
    chunks = schema.plan_chunks
    query = (
        sa.select(chunks.c.format, chunks.c.jobs)
        .where(chunks.c.run_id == run_id)
        .where(chunks.c.first_job <= max(job_numbers), chunks.c.last_job >= min(job_numbers))
        .order_by(chunks.c.first_job)
    )
    with database.transaction() as connection:
        rows = connection.execute(query).all()
    jobs: list[BySide[Job]] = []
    for row in rows:
        jobs.extend(decode_chunk(row.format, row.jobs, job_numbers))
    return jobs
