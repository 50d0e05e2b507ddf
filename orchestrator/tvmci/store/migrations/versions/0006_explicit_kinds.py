"""Gives columns to what was implied by a job's number, a pipeline's name, a label or a message.

It also moves a comparison's build metrics from JSON to rows, and a plan's jobs to chunks that can be added.
Each step is a set-based statement that changes only the rows that differ from a new column's default.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_DIGITS = "0123456789"
_NIGHT_LABEL_PREFIX = "night: "
_DATA_SET_PREFIX = "in data set "
_MAX_INDEX_DIGITS = 9
_UNFINISHED_BISECTION = "the search has not finished"
_MISSING_HARDWARE_PATTERNS = (
    "%the target is%",
    "%the target has%",
    "%the target needs%",
    "%the CPU lacks%",
    "%there is no % device%",
)


def upgrade() -> None:
    _add_job_kinds()
    _add_job_sides()
    _add_run_kinds()
    _add_failure_details()
    _move_build_changes()
    _move_plans()
    _flag_unfinished_bisections()


def _add_job_kinds() -> None:
    for table_name in ("jobs", "watches"):
        op.add_column(table_name, sa.Column("kind", sa.Text(), nullable=False, server_default="workload"))
    op.execute(
        """
        UPDATE jobs SET kind = 'test'
        WHERE run_id IN (SELECT id FROM runs WHERE project IS NOT NULL)
          AND pipeline_id IN (SELECT id FROM pipelines WHERE name = 'pytest')
        """
    )
    op.execute("UPDATE watches SET kind = 'test' WHERE pipeline = 'pytest'")


def _add_job_sides() -> None:
    """In a comparison, an odd job was a base, and the next job its head."""
    op.add_column("jobs", sa.Column("side", sa.Text()))
    op.add_column("jobs", sa.Column("peer_job", sa.Integer()))
    op.execute(
        """
        UPDATE jobs
        SET side = CASE job % 2 WHEN 1 THEN 'base' ELSE 'head' END,
            peer_job = CASE job % 2 WHEN 1 THEN job + 1 ELSE job - 1 END
        WHERE run_id IN (SELECT id FROM runs WHERE contrast IS NOT NULL)
        """
    )


def _add_run_kinds() -> None:
    """A night labelled its runs `night: RANGE #KEY`, and its follow-ups `night: PURPOSE, RANGE #KEY`."""
    op.add_column("runs", sa.Column("kind", sa.Text(), nullable=False, server_default="manual"))
    op.add_column("runs", sa.Column("request_key", sa.Text()))
    runs = sa.table("runs", sa.column("label", sa.Text), sa.column("kind"), sa.column("request_key"))
    is_nightly = _starts_with(runs.c.label, _NIGHT_LABEL_PREFIX)
    kind = sa.case((runs.c.label.like("%, %"), "follow_up"), else_="night")
    op.execute(runs.update().where(is_nightly).values(kind=kind))

    without_key = sa.func.rtrim(runs.c.label, _DIGITS, type_=sa.Text)
    has_key = without_key.like("% #") & (without_key != runs.c.label)
    request_key = sa.func.substr(runs.c.label, sa.func.length(without_key) + 1)
    label = sa.func.substr(runs.c.label, 1, sa.func.length(without_key) - len(" #"))
    op.execute(runs.update().where(is_nightly, has_key).values(request_key=request_key, label=label))


def _add_failure_details() -> None:
    """Read `reason` and `data_set_index` from the messages, in one scan of `results`."""
    op.add_column("results", sa.Column("reason", sa.Text()))
    op.add_column("results", sa.Column("data_set_index", sa.Integer()))
    status = sa.column("status", sa.Text)
    message = sa.column("message", sa.Text)
    results = sa.table("results", status, message, sa.column("reason"), sa.column("data_set_index"))

    names_hardware = sa.or_(*(message.like(pattern) for pattern in _MISSING_HARDWARE_PATTERNS))
    reason = sa.case(
        ((status == "unschedulable") & names_hardware, "missing_hardware"),
        ((status == "cancelled") & (message == "--maxfail was reached"), "maxfail_reached"),
        ((status == "error") & _starts_with(message, "linking failed"), "link_failed"),
    )

    # A workload's own exception can begin with these words too, so the number is checked before its cast.
    after_prefix = sa.func.substr(message, len(_DATA_SET_PREFIX) + 1, _MAX_INDEX_DIGITS + 1)
    after_digits = sa.func.ltrim(after_prefix, _DIGITS)
    digit_count = sa.func.length(after_prefix) - sa.func.length(after_digits)
    has_index = _starts_with(message, _DATA_SET_PREFIX) & (digit_count > 0) & _starts_with(after_digits, ",")
    data_set_index = sa.case((has_index, sa.cast(sa.func.substr(after_prefix, 1, digit_count), sa.Integer)))

    has_details = (message != "") & (reason.is_not(None) | has_index)
    op.execute(results.update().where(has_details).values(reason=reason, data_set_index=data_set_index))


def _move_build_changes() -> None:
    """`comparisons.builds` had a change for each build metric, and `tuning` if kernels were lost."""
    build_changes = op.create_table(
        "build_changes",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("job", sa.Integer(), nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("ratio", sa.Double()),
        sa.Column("ratio_low", sa.Double()),
        sa.Column("ratio_high", sa.Double()),
        sa.Column("confidence", sa.Double()),
        sa.Column("ratios", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id", "job"],
            ["comparisons.run_id", "comparisons.job"],
            name=op.f("fk_build_changes_run_id_job"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("run_id", "job", "metric", name=op.f("pk_build_changes")),
    )
    op.add_column(
        "comparisons", sa.Column("is_detuned", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    builds = sa.column("builds", sa.JSON)
    comparisons = sa.table(
        "comparisons", sa.column("run_id"), sa.column("job"), builds, sa.column("is_detuned")
    )
    has_changes = sa.cast(builds, sa.Text) != "{}"  # spares most rows the parsing
    for metric in ("compile_time", "peak_memory"):
        verdict = builds[metric, "verdict"].as_string()
        changes = sa.select(
            comparisons.c.run_id,
            comparisons.c.job,
            sa.literal(metric),
            verdict,
            builds[metric, "ratio"].as_float(),
            builds[metric, "interval", 0].as_float(),
            builds[metric, "interval", 1].as_float(),
            builds[metric, "confidence"].as_float(),
            builds[metric, "ratios"],
        ).where(has_changes, verdict.is_not(None))
        op.execute(build_changes.insert().from_select(list(build_changes.c), changes))
    is_detuned = builds["tuning", "verdict"].as_string().is_not(None)
    op.execute(comparisons.update().where(has_changes, is_detuned).values(is_detuned=sa.true()))
    op.drop_column("comparisons", "builds")


def _move_plans() -> None:
    """Each plan becomes one chunk of format 1, unchanged."""
    op.create_table(
        "plan_chunks",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("first_job", sa.Integer(), nullable=False),
        sa.Column("last_job", sa.Integer(), nullable=False),
        sa.Column("format", sa.Integer(), nullable=False),
        sa.Column("jobs", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_plan_chunks_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "first_job", name=op.f("pk_plan_chunks")),
    )
    op.execute(
        """
        INSERT INTO plan_chunks (run_id, first_job, last_job, format, jobs)
        SELECT plans.run_id, 1, runs.jobs, 1, plans.jobs
        FROM plans JOIN runs ON runs.id = plans.run_id
        WHERE runs.jobs > 0
        """
    )
    op.drop_column("plans", "jobs")


def _flag_unfinished_bisections() -> None:
    """Only its `problem` said that a bisection could be continued. At most a few rows are like that."""
    diagnosis = sa.column("found", sa.JSON)
    diagnoses = sa.table("diagnoses", sa.column("run_id"), sa.column("job"), diagnosis)
    # PostgreSQL's JSON operators refuse a document with an escaped NUL, so this goes by the text.
    is_candidate = sa.cast(diagnosis, sa.Text).like(f"%{_UNFINISHED_BISECTION}%")
    for row in op.get_bind().execute(diagnoses.select().where(is_candidate)).all():
        bisection = row.found["bisection"]
        if bisection and bisection["problem"] == _UNFINISHED_BISECTION:
            bisection["is_finished"] = False
            is_this_row = (diagnoses.c.run_id == row.run_id) & (diagnoses.c.job == row.job)
            op.execute(diagnoses.update().where(is_this_row).values(found=row.found))


def _starts_with(text: sa.ColumnElement[str], prefix: str) -> sa.ColumnElement[bool]:
    """Build a test for `prefix` that respects case, which SQLite's LIKE does not."""
    return sa.func.substr(text, 1, len(prefix)) == prefix
