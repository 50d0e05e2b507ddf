"""What a task's function receives besides its request: its files, and its connection to the sandbox."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tvmci_worker.protocol import blob_names
from tvmci_worker.protocol.failure import TaskProgress
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.status import Phase
from tvmci_worker.protocol.workload import WorkloadDescription


class TaskReporter(Protocol):
    """Sends messages from a running task to the sandbox's main process, which survives the task's crash."""

    def enter_phase(self, phase: Phase) -> None:
        """End the current phase, and start timing `phase`."""

    def report_progress(self, progress: TaskProgress) -> None:
        """Replace the progress that a failure of the task would have."""

    def send_event(self, payload: object) -> JsonObject:
        """Send a dataclass or a JSON object to the driver's `EventHandler`, and return its reply.

        The task's timeout restarts.
        """


class NullReporter:
    """Discards phases and progress, for task code that runs as a part of another task."""

    def enter_phase(self, phase: Phase) -> None:
        pass

    def report_progress(self, progress: TaskProgress) -> None:
        pass

    def send_event(self, payload: object) -> JsonObject:
        raise RuntimeError("this task has no connection to the driver")


@dataclass
class TaskContext:
    """The environment of one task.

    Attributes:
        blobs: The path of each read-only input file, by blob name.
        scratch_directory: An empty directory, which is the task's working directory at its start.
        board_sessions: See `RunTaskMessage`.
        output_paths: The path of each output file, by blob name.
        is_reusable: A task clears it if its outcome depends on something that the cache key does not cover.
    """

    blobs: dict[str, str]
    scratch_directory: Path
    reporter: TaskReporter = field(default_factory=NullReporter)
    board_sessions: list[BoardSession | None] = field(default_factory=list)
    output_paths: dict[str, str] = field(default_factory=dict)
    is_reusable: bool = True

    @property
    def board_session(self) -> BoardSession | None:
        """The session of a task that runs one program, or None if that runs on the worker."""
        return self.board_sessions[0] if self.board_sessions else None

    def add_output(self, blob_name: str, suffix: str = "") -> str:
        """Declare the output `blob_name`, and return the path to write it to, which ends in `suffix`."""
        path = f"{self.scratch_directory}/{blob_name}{suffix}"
        self.output_paths[blob_name] = path
        return path

    def get_workload_file(self, relative_path: str) -> str:
        """Return the read-only path of one of the workload's files, without staging it."""
        return self.blobs[blob_names.WORKLOAD_PREFIX + relative_path]

    def stage_workload(self, workload: WorkloadDescription) -> Path:
        """Copy the workload's files to the scratch directory, and return the path of its main file."""
        return self._stage_blobs(blob_names.WORKLOAD_PREFIX) / workload.main

    def stage_pipeline(self) -> Path:
        """Copy the pipeline's files to the scratch directory, and return their root, which may not exist."""
        return self._stage_blobs(blob_names.PIPELINE_PREFIX)

    def _stage_blobs(self, prefix: str) -> Path:
        """Recreate the user's directory layout from the blobs whose names start with `prefix`."""
        for blob_name, source in self.blobs.items():
            if blob_name.startswith(prefix):
                destination = self.scratch_directory / blob_name
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)  # onnx rejects links
        return self.scratch_directory / prefix
