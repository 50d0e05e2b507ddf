"""Adds diagnoses, and the headline of the one that an alert shows."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "diagnoses",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("job", sa.Integer(), nullable=False),
        sa.Column("made_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("found", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id", "job"],
            ["results.run_id", "results.job"],
            name=op.f("fk_diagnoses_run_id_job"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("run_id", "job", name=op.f("pk_diagnoses")),
    )
    op.add_column("alerts", sa.Column("diagnosed", sa.Text()))
    op.add_column("alerts", sa.Column("diagnosis", sa.Text()))
    op.create_index(op.f("ix_findings_result"), "findings", ["result"])
