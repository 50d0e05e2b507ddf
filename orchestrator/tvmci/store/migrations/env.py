"""Alembic's entry point. It runs the migrations on the connection that `upgrade_schema` provides."""

from alembic import context

from tvmci.store.database import VERSION_TABLE_NAME
from tvmci.store.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE_NAME,
)
context.run_migrations()
