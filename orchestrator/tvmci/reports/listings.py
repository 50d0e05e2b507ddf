"""The terminal tables of `tvmci runs`, `tvmci cluster status` and `tvmci toolchain list`.

Each is formatted from what its command writes with `--json`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from tvmci.common.text import format_count, to_single_line
from tvmci.common.units import format_bytes
from tvmci.reports.documents import CountedRunDocument
from tvmci.reports.phrases import format_counts, format_version, join_versions
from tvmci.reports.tables import format_table
from tvmci_worker.protocol.json_codec import JsonObject

_RUN_HEADING = ("run", "started", "state", "TVM", "paths", "label", "jobs", "results")
_WORKER_HEADING = ("worker", "address", "state", "tasks", "CPU", "memory", "GPUs", "Docker", "labels")
_TOOLCHAIN_HEADING = ("id", "name", "TVM", "commit", "image", "installed")
_COMMIT_LENGTH = 12


def format_runs(runs: Sequence[CountedRunDocument]) -> list[str]:
    """Format a table of `runs`, with times in the local time zone."""
    if not runs:
        return ["No runs yet. Try: tvmci run builtin:smoke"]
    return format_table([_RUN_HEADING, *map(_format_run_row, runs)])


def format_workers(workers: Sequence[JsonObject]) -> Iterator[str]:
    """Yield a table of `workers`, and then a line for each quarantine and each running task."""
    if not workers:
        yield "No workers yet. `tvmci cluster join` adds one."
        return
    yield from format_table([_WORKER_HEADING, *map(_format_worker_row, workers)])
    for worker in workers:
        if quarantine_reason := worker.get("trouble"):
            yield to_single_line(f"{worker['name']} is set aside: {quarantine_reason}", 500)
        for task in worker.get("tasks", ()):
            run_name = f"run {task['run']}" if task["run"] else "a new run"
            yield to_single_line(f"{worker['name']}: {run_name}, {task['task']}, {task['seconds']} s")


def format_toolchains(toolchains: Sequence[JsonObject]) -> list[str]:
    """Format a table of installed `toolchains`."""
    if not toolchains:
        return ["No toolchains yet. Try: tvmci toolchain install 0.26.0"]
    return format_table([_TOOLCHAIN_HEADING, *map(_format_toolchain_row, toolchains)])


def _format_run_row(run: CountedRunDocument) -> list[str]:
    installations = [run.base, run.installation] if run.base else [run.installation]
    versions = [format_version(installation.version, installation.commit) for installation in installations]
    title = f"{run.contrast.base} to {run.contrast.head}: {run.title}" if run.contrast else run.title
    return [
        str(run.run),
        f"{run.started_at.astimezone():%Y-%m-%d %H:%M}",
        run.state,
        to_single_line(join_versions(versions, is_in_docker=bool(run.installation.image)), 40),
        to_single_line(title, 60),
        to_single_line(run.label or "", 30),
        f"{run.jobs:,}",
        format_counts(run.counts),
    ]


def _format_worker_row(worker: JsonObject) -> list[str]:
    cells = [worker["name"], worker["ip"], worker["state"]]
    if "slots" in worker:
        cells += _format_worker_capacity(worker)
    else:  # it has left the cluster, or did not answer
        cells += [""] * (len(_WORKER_HEADING) - len(cells))
    return [to_single_line(cell) for cell in cells]


def _format_worker_capacity(worker: JsonObject) -> list[str]:
    device_counts = Counter(f"{gpu['name']} ({gpu['arch']})" for gpu in worker["gpus"])
    device_counts.update(f"{device['name']} ({device['kind']})" for device in worker["devices"])
    return [
        f"{len(worker['tasks'])} of {worker['slots']}",
        f"{worker['arch']}, {format_count(len(worker['cores']), 'core')}, {worker['cpu_model']}",
        format_bytes(worker["memory_bytes"]),
        ", ".join(f"{count} {name}" for name, count in device_counts.items()),
        worker["docker"] or "",
        ", ".join(worker["labels"]),
    ]


def _format_toolchain_row(toolchain: JsonObject) -> list[str]:
    installed_date = toolchain["installed_at"][: len("YYYY-MM-DD")]
    return [
        toolchain["id"],
        to_single_line(toolchain["name"], 60),
        to_single_line(toolchain["version"]),
        (toolchain["commit"] or "")[:_COMMIT_LENGTH],
        toolchain["image"] or "",
        installed_date,
    ]
