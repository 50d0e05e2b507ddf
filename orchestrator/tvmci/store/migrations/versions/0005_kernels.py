"""Adds the kernels that a result's build tuned or offloaded."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("results", sa.Column("kernels", sa.JSON(none_as_null=True)))
