"""Reads the machines that have produced results."""

import sqlalchemy as sa

from tvmci.store.database import Database
from tvmci.store.schema import workers
from tvmci_worker.protocol.json_codec import JsonObject

_MAX_WORKERS = 1_000


def list_worker_inventories(database: Database) -> list[JsonObject]:
    """Return one inventory for each worker's name, sorted by that, as `encode_inventory` stored it."""
    query = sa.select(workers.c.inventory).order_by(workers.c.name).limit(_MAX_WORKERS)
    with database.transaction() as connection:
        inventories_by_name = {inventory["name"]: inventory for inventory in connection.scalars(query)}
    return list(inventories_by_name.values())
