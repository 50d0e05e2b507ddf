"""The ids of rows that are identified by their content.

Any number of drivers can add such rows without asking the database for ids, and no index holds a long text.
An id must never change between versions of tvmci, or every series and tracked job would start anew.
"""

from tvmci.model.job import JobKey
from tvmci_worker.protocol.json_codec import compute_fingerprint

_ID_BITS = 63  # a signed 64-bit column holds it
_JAVASCRIPT_INTEGER_BITS = 53


def compute_content_id(*parts: object) -> int:
    """Hash the JSON values `parts` to a non-negative 63-bit integer."""
    first_64_bits = int(compute_fingerprint(*parts)[:16], 16)
    return first_64_bits >> (64 - _ID_BITS)


def compute_track_id(track: str) -> int:
    """Return the id in `tracks` of the track with the name `track`."""
    return compute_content_id(track)


def compute_tracked_job_id(track: str, key: JobKey) -> int:
    """Return the id in `watches`. It appears in the dashboard's JSON, so it fits a JavaScript number."""
    return compute_content_id(track, key.names) >> (_ID_BITS - _JAVASCRIPT_INTEGER_BITS)
