"""The options that say where a request runs."""

from contextlib import AbstractContextManager

from tvmci.api.option_reader import OptionReader
from tvmci.backends.backend import Backend
from tvmci.backends.selection import open_backend


def open_selected_backend(reader: OptionReader) -> AbstractContextManager[Backend]:
    """Open the backend that the options `cluster`, `db` and `detach` select."""
    return open_backend(
        cluster=reader.read_text("cluster"),
        db=reader.read_text("db"),
        is_detached=reader.read_flag("detach"),
    )


def read_max_slot_count(reader: OptionReader) -> int | None:
    return reader.read_integer("jobs", minimum=1)
