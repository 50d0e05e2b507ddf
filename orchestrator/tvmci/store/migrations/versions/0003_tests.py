"""Stores pytest tests as jobs, with each test's history in `tests`. The two dropped tables were empty."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_table("test_results")
    op.drop_table("tests")
    op.create_table(
        "tests",
        sa.Column(
            "id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=False, nullable=False
        ),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("last_run", sa.Integer(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("results", sa.Integer(), nullable=False),
        sa.Column("flaky", sa.Integer(), nullable=False),
        sa.Column("since_failure", sa.Integer()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tests")),
    )
    op.create_index(op.f("ix_tests_project"), "tests", ["project"])
    op.add_column("runs", sa.Column("project", sa.JSON(none_as_null=True)))
    op.add_column("runs", sa.Column("selection", sa.Text()))
    op.create_index(op.f("ix_runs_selection"), "runs", ["selection"])
