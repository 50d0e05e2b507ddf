"""The tables, which docs/database.md documents. A change here needs a migration.

Table and column names are public, so some differ from the model's names. `row_ids` computes the ids that are
hashes.
"""

import sqlalchemy as sa
from sqlalchemy import Column, ForeignKey, ForeignKeyConstraint, Index, Table
from sqlalchemy.sql.schema import SchemaItem

from tvmci.store.column_types import EscapedText, UtcDateTime

# The column of `results` with the seconds of each timed phase, by the phase's value.
PHASE_COLUMNS = {
    "import": "import_s",
    "compile": "compile_s",
    "run": "run_s",
    "check": "check_s",
    "measure": "measure_s",
}


def _define_content_id() -> Column[int]:
    """Define a primary key that is a hash. As an INTEGER it is SQLite's rowid, so it needs no index."""
    id_type = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    return Column("id", id_type, primary_key=True, autoincrement=False)


def _define_reference(name: str, table_name: str, *, nullable: bool = False) -> Column[int]:
    """Define the column `name`, which holds the id of a row of `table_name`."""
    return Column(name, sa.BigInteger, ForeignKey(f"{table_name}.id"), nullable=nullable)


def _define_run_key() -> Column[int]:
    """Define the first key column of a row that is deleted with its run."""
    return Column("run_id", sa.Integer, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True)


def _define_job_key(parent_name: str) -> list[SchemaItem]:
    """Define the key of a row that is deleted with the same job's row in the table `parent_name`."""
    parent_key = [f"{parent_name}.run_id", f"{parent_name}.job"]
    return [
        Column("run_id", sa.Integer, primary_key=True),
        Column("job", sa.Integer, primary_key=True),
        ForeignKeyConstraint(["run_id", "job"], parent_key, ondelete="CASCADE"),
    ]


def _define_change() -> list[SchemaItem]:
    """Define the columns that hold a `Change`."""
    return [
        Column("verdict", EscapedText, nullable=False),
        Column("ratio", sa.Double),
        Column("ratio_low", sa.Double),
        Column("ratio_high", sa.Double),
        Column("confidence", sa.Double),
        Column("ratios", sa.JSON, nullable=False),
    ]


def _define_named_table(name: str) -> Table:
    """Define the table `name`, whose rows are a name and a JSON definition."""
    return Table(
        name,
        metadata,
        _define_content_id(),
        Column("name", EscapedText, nullable=False),
        Column("definition", sa.JSON, nullable=False),
    )


metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# What runs share.

workloads = _define_named_table("workloads")
targets = _define_named_table("targets")
pipelines = _define_named_table("pipelines")
operators = Table(
    "operators",
    metadata,
    Column("id", sa.BigInteger, ForeignKey("workloads.id"), primary_key=True, autoincrement=False),
    Column("operators", sa.JSON, nullable=False),
)
pass_lists = Table("pass_lists", metadata, _define_content_id(), Column("passes", sa.JSON, nullable=False))
toolchains = Table(
    "toolchains",
    metadata,
    _define_content_id(),
    Column("name", EscapedText, nullable=False),
    Column("version", EscapedText, nullable=False),
    Column("code", EscapedText, nullable=False),
    Column("python", EscapedText, nullable=False),
    Column("lock", sa.JSON, nullable=False),
    Column("commit", EscapedText),
    Column("image", EscapedText),
)
workers = Table(
    "workers",
    metadata,
    _define_content_id(),
    Column("name", EscapedText, nullable=False),
    Column("hardware_class", EscapedText, nullable=False),
    Column("inventory", sa.JSON, nullable=False),
)
series = Table(
    "series",
    metadata,
    _define_content_id(),
    _define_reference("workload_id", "workloads"),
    _define_reference("target_id", "targets"),
    _define_reference("pipeline_id", "pipelines"),
    Column("hardware_class", EscapedText, nullable=False),
    Column("threads", sa.Integer, nullable=False),
    Column("isolation", EscapedText, nullable=False),
    Index(None, "workload_id"),
)
tests = Table(
    "tests",
    metadata,
    _define_content_id(),
    Column("project", EscapedText, nullable=False),
    Column("name", EscapedText, nullable=False),
    Column("last_run", sa.Integer, nullable=False),
    Column("seconds", sa.Double, nullable=False),
    Column("results", sa.Integer, nullable=False),
    Column("flaky", sa.Integer, nullable=False),
    Column("since_failure", sa.Integer),
    Index(None, "project"),
)

# Runs, and what belongs to one.

runs = Table(
    "runs",
    metadata,
    Column("id", sa.Integer, primary_key=True),
    Column("command", EscapedText, nullable=False),
    Column("title", EscapedText, nullable=False),
    _define_reference("toolchain_id", "toolchains"),
    Column("jobs", sa.Integer, nullable=False),
    Column("started_at", UtcDateTime, nullable=False),
    Column("seconds", sa.Double, nullable=False),  # under a driver, summed over resumptions
    Column("finished", sa.Boolean, nullable=False),
    Column("cancel_requested", sa.Boolean, nullable=False),
    Column("driver", EscapedText),  # see `driver_identity`
    Column("heartbeat_at", UtcDateTime),
    Column("target_names", sa.JSON, nullable=False),
    Column("known_failures", EscapedText, nullable=False),
    Column("label", EscapedText),
    Column("asked_at", UtcDateTime, nullable=False),  # an install can lie between this and `started_at`
    Column("contrast", sa.JSON(none_as_null=True)),  # a `ComparisonSpec`
    _define_reference("base_toolchain_id", "toolchains", nullable=True),
    Column("repeat", sa.JSON),
    Column("counts", sa.JSON(none_as_null=True)),  # cached while the run has no driver
    Column("project", sa.JSON(none_as_null=True)),
    Column("selection", EscapedText),  # set if the run can be the baseline of a later run of these tests
    Column("kind", EscapedText, nullable=False, server_default="manual"),
    Column("request_key", EscapedText),
    Index(None, "selection"),
    Index(None, "label"),
    Index(None, "toolchain_id"),
    Index(None, "driver"),
    sqlite_autoincrement=True,  # so that an id is never used twice
)
plans = Table("plans", metadata, _define_run_key(), Column("toolchains", sa.JSON, nullable=False))
plan_chunks = Table(
    "plan_chunks",
    metadata,
    _define_run_key(),
    Column("first_job", sa.Integer, primary_key=True),
    Column("last_job", sa.Integer, nullable=False),
    Column("format", sa.Integer, nullable=False),
    Column("jobs", sa.LargeBinary, nullable=False),
)
jobs = Table(
    "jobs",
    metadata,
    _define_run_key(),
    Column("job", sa.Integer, primary_key=True),
    _define_reference("workload_id", "workloads"),
    _define_reference("target_id", "targets"),
    _define_reference("pipeline_id", "pipelines"),
    Column("known", EscapedText),
    Column("kind", EscapedText, nullable=False, server_default="workload"),
    Column("side", EscapedText),
    Column("peer_job", sa.Integer),
    sqlite_with_rowid=False,
)
results = Table(
    "results",
    metadata,
    *_define_job_key("jobs"),
    _define_reference("series_id", "series", nullable=True),
    _define_reference("toolchain_id", "toolchains"),
    _define_reference("worker_id", "workers", nullable=True),
    _define_reference("pass_list_id", "pass_lists", nullable=True),
    Column("finished_at", UtcDateTime, nullable=False),
    Column("status", EscapedText, nullable=False),
    Column("phase", EscapedText),
    Column("message", EscapedText, nullable=False),
    Column("cause", EscapedText),
    Column("signal", EscapedText),
    Column("attempts", sa.Integer, nullable=False),
    Column("build_cached", sa.Boolean, nullable=False),
    Column("reference", EscapedText),
    Column("max_abs_error", sa.Double),
    Column("max_rel_error", sa.Double),
    Column("median_s", sa.Double),
    *(Column(name, sa.Double) for name in PHASE_COLUMNS.values()),
    Column("peak_bytes", sa.BigInteger),
    Column("artifact", EscapedText),
    Column("artifact_bytes", sa.BigInteger),
    Column("kernels", sa.JSON(none_as_null=True)),
    Column("reason", EscapedText),
    Column("data_set_index", sa.Integer),
    Index(None, "series_id", "run_id"),
)
samples = Table(
    "samples",
    metadata,
    *_define_job_key("results"),
    Column("samples_s", sa.JSON, nullable=False),
    Column("circumstances", sa.JSON, nullable=False),  # a `Latency`'s metadata
)
logs = Table(
    "logs",
    metadata,
    *_define_job_key("results"),
    Column("mismatches", sa.JSON, nullable=False),
    Column("traceback", EscapedText, nullable=False),
    Column("log", EscapedText, nullable=False),
)
comparisons = Table(
    "comparisons",
    metadata,
    *_define_job_key("results"),  # of the head side
    Column("base_job", sa.Integer, nullable=False),
    *_define_change(),
    Column("same_code", sa.Boolean, nullable=False),
    Column("is_detuned", sa.Boolean, nullable=False, server_default=sa.false()),
    ForeignKeyConstraint(["run_id", "base_job"], ["results.run_id", "results.job"], ondelete="CASCADE"),
    Index(None, "run_id", "base_job"),
)
build_changes = Table(
    "build_changes",
    metadata,
    *_define_job_key("comparisons"),
    Column("metric", EscapedText, primary_key=True),
    *_define_change(),
)
diagnoses = Table(
    "diagnoses",
    metadata,
    *_define_job_key("results"),
    Column("made_at", UtcDateTime, nullable=False),
    Column("found", sa.JSON, nullable=False),
)

# Tracks. A column that refers to a night holds the position of its revision.

tracks = Table(
    "tracks",
    metadata,
    _define_content_id(),
    Column("name", EscapedText, nullable=False),
    Column("source", EscapedText, nullable=False),
    Column("every_s", sa.Double, nullable=False),
    Column("called_at", UtcDateTime, nullable=False),
)
nights = Table(
    "nights",
    metadata,
    Column("track_id", sa.BigInteger, ForeignKey("tracks.id"), primary_key=True),
    Column("position", sa.BigInteger, primary_key=True),
    Column("revision", EscapedText, nullable=False),
    Column("committed_at", UtcDateTime),
    Column("subject", EscapedText, nullable=False),
    Column("base", sa.BigInteger),
    Column("run_id", sa.Integer, ForeignKey("runs.id"), nullable=False),
    Column("is_check", sa.Boolean, nullable=False),
    Column("is_complete", sa.Boolean, nullable=False),
    Column("counts", sa.JSON, nullable=False),
    Column("finished_at", UtcDateTime, nullable=False),
    Index(None, "run_id"),
)
# One row for each `TrackedJob`.
watches = Table(
    "watches",
    metadata,
    _define_content_id(),
    _define_reference("track_id", "tracks"),
    Column("workload", EscapedText, nullable=False),
    Column("target", EscapedText, nullable=False),
    Column("pipeline", EscapedText, nullable=False),
    Column("status", EscapedText),
    Column("seen", sa.BigInteger),
    Column("undecided", sa.BigInteger),
    Column("baseline", sa.BigInteger),
    Column("kind", EscapedText, nullable=False, server_default="workload"),
    Index(None, "track_id"),
)
points = Table(
    "points",
    metadata,
    Column("watch_id", sa.BigInteger, ForeignKey("watches.id"), primary_key=True),
    Column("position", sa.BigInteger, primary_key=True),
    _define_reference("series_id", "series", nullable=True),
    Column("result", EscapedText, nullable=False),
    Column("status", EscapedText, nullable=False),
    Column("verdict", EscapedText),
    Column("median_s", sa.Double),
    Column("low_s", sa.Double),
    Column("high_s", sa.Double),
    Column("ratio", sa.Double),
    Column("ratio_low", sa.Double),
    Column("ratio_high", sa.Double),
    Column("compile_s", sa.Double),
    Column("peak_bytes", sa.BigInteger),
    Column("max_rel_error", sa.Double),
    sqlite_with_rowid=False,
)
alerts = Table(
    "alerts",
    metadata,
    Column("id", sa.Integer, primary_key=True),
    _define_reference("track_id", "tracks"),
    Column("kind", EscapedText, nullable=False),
    Column("cause", EscapedText, nullable=False),
    Column("title", EscapedText, nullable=False),
    Column("workloads", EscapedText, nullable=False),
    Column("size", sa.Integer, nullable=False),
    Column("since", sa.BigInteger),
    Column("until", sa.BigInteger),
    Column("closed", sa.BigInteger),
    Column("is_open", sa.Boolean, nullable=False),
    Column("raised_at", UtcDateTime, nullable=False),
    Column("announced", sa.Boolean, nullable=False),
    Column("mark", EscapedText),
    Column("note", EscapedText),
    Column("link", EscapedText),
    Column("diagnosed", EscapedText),
    Column("diagnosis", EscapedText),
    Column("marked_at", UtcDateTime),
    Index(None, "track_id", "until"),
    Index(None, "track_id", "closed"),
    Index(None, "is_open", "track_id"),
    sqlite_autoincrement=True,
)
findings = Table(
    "findings",
    metadata,
    Column("alert_id", sa.Integer, ForeignKey("alerts.id"), primary_key=True),
    Column("watch_id", sa.BigInteger, ForeignKey("watches.id"), primary_key=True),
    Column("since", sa.BigInteger, nullable=False),
    Column("until", sa.BigInteger, nullable=False),
    Column("closed", sa.BigInteger),
    Column("result", EscapedText),
    Column("message", EscapedText, nullable=False),
    Column("ratio", sa.Double),
    Column("ratio_low", sa.Double),
    Column("ratio_high", sa.Double),
    Column("error_before", sa.Double),
    Index(None, "watch_id"),
    Index(None, "result"),
)
