"""The file in which a run's results wait while the database is unavailable."""

import json
import os
from collections.abc import Iterator
from datetime import datetime

from tvmci.common.home import get_home
from tvmci.store import format_1
from tvmci.store.result_rows import RowsByTable
from tvmci_worker.protocol.errors import UsageError

SPOOL_FORMAT = 2


class Spool:
    """Batches of rows, one line of JSON for each: `{"format": 2, "rows": {table name: rows}}`."""

    def __init__(self, run_id: int, started_at: datetime) -> None:
        # `started_at` tells the run from those of other databases that have its id.
        self.path = get_home() / "spool" / f"{run_id}-{started_at:%Y%m%dT%H%M%S.%f}.jsonl"

    def append_batch(self, rows: RowsByTable) -> None:
        """Append all of `rows` durably. Raises `OSError` having appended none, so that it can be retried."""
        if not rows:
            return
        line = json.dumps({"format": SPOOL_FORMAT, "rows": rows}) + "\n"
        self.path.parent.mkdir(exist_ok=True)
        self.path.touch()
        size_before = self.path.stat().st_size
        try:
            with open(self.path, "ab") as file:
                file.write(line.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self.path, size_before)
            raise

    def read_batches(self) -> Iterator[RowsByTable]:
        """Yield each batch, in the current format. Raises `UsageError` for the format of a newer tvmci."""
        if not self.path.exists():
            return
        with open(self.path, "rb") as file:
            for line in file:
                if line.endswith(b"\n"):  # a driver that was killed can leave half a line
                    yield self._decode_batch(line)

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)

    def _decode_batch(self, line: bytes) -> RowsByTable:
        document = json.loads(line)
        if "format" not in document:
            return format_1.upgrade_spooled_rows(document)
        if document["format"] != SPOOL_FORMAT:
            raise UsageError(f"a newer tvmci wrote {self.path}; upgrade this one")
        rows: RowsByTable = document["rows"]
        return rows
