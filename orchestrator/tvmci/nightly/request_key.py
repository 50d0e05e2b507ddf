"""The key under which a night stores the run for one comparison request.

An interrupted night finds its runs by their keys, also after an upgrade. So what is hashed here is a stored
format, and goes through the store's explicit forms.
"""

from dataclasses import replace

from tvmci.analysis.night_context import ComparisonRequest
from tvmci.planning.run_spec import RunSpec, WorkloadEntry
from tvmci.store.stored_forms import encode_settings, encode_workload, get_pipeline_definition
from tvmci_worker.protocol.json_codec import JsonObject, compute_fingerprint

_KEY_HEX_DIGITS = 10


def compute_request_key(track: str, spec: RunSpec, request: ComparisonRequest, description: str) -> str:
    """Return a key that changes with the track, the suite's contents, and the request."""
    suite = [_encode_entry(entry) for entry in spec.entries]
    suite.extend(get_pipeline_definition(pipeline) for pipeline in spec.pipelines.values())
    job_names = sorted(key.names for key in request.keys or ())
    parts: list[object] = [track, suite, description, job_names, request.measures_builds]
    if spec.project:
        parts.extend([spec.project.selection_digest, spec.project.snapshot_digest])
    return str(int(compute_fingerprint(*parts)[:_KEY_HEX_DIGITS], 16))


def _encode_entry(entry: WorkloadEntry) -> JsonObject:
    """The paths are left out, so that the night can continue from another checkout of the same files."""
    return {
        "workload": encode_workload(replace(entry.workload, paths={})),
        "settings": encode_settings(entry.settings),
        "targets": entry.target_keys,
        "pipelines": entry.pipeline_names,
        "known": [[failure.target, failure.pipeline, failure.status] for failure in entry.known_failures],
    }
