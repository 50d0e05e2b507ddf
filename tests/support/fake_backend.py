"""A backend that records requests and executes nothing, for tests of the API and the command line."""

import contextlib
from dataclasses import replace

from typer.testing import CliRunner

from tests.support.records import RUN, create_result
from tvmci.model.diagnosis import Diagnosis
from tvmci.model.progress import RunEnded, RunStarted
from tvmci.model.run import CountedRun, RunState
from tvmci.model.side import BySide
from tvmci.model.toolchain import ToolchainSpec
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.toolchain import InstallSpec


class FakeBackend:
    """Implements `Backend` with the single stored `run`, whose results are `results`.

    Executing a request sends `RunStarted` and `RunEnded`, then returns `response`, or raises it if it is an
    exception.
    """

    location_flags = ""

    def __init__(self):
        self.run = replace(RUN, job_count=1)
        self.results = [create_result(max_abs_error=0.0)]
        self.response = RUN.id
        self.requests = []
        self.submitted_requests = []
        self.blobs = {}

    def get_cluster_isolation(self):
        return None

    def execute_request(self, request, on_progress):
        self.requests.append(request)
        try:
            on_progress(RunStarted(self.run.id, self.run.job_count))
        finally:
            on_progress(RunEnded(self.run.id))
        if isinstance(self.response, BaseException):
            raise self.response
        return self.response

    def submit_request(self, request):
        self.submitted_requests.append(request)
        return self.run.id

    def find_run(self, name):
        if name not in ("last", str(self.run.id)):
            raise UsageError(f"there is no run {name}")
        return self.run

    def list_runs(self, limit):
        return [CountedRun(self.run, {"pass": len(self.results)})]

    def read_results(self, run, *, with_details, job_numbers=None):
        return (result for result in self.results if job_numbers is None or result.job_number in job_numbers)

    def read_toolchain_specs(self, run_id):
        return BySide(head=ToolchainSpec(InstallSpec(name="0.26.0", kind="release", source="0.26.0")))

    def read_diagnosis(self, result_id):
        return Diagnosis(result_id)

    def request_cancel(self, run_id):
        self.run = replace(self.run, state=RunState.INTERRUPTED)

    def copy_blob(self, digest, destination):
        destination.write_bytes(self.blobs[digest])


def install_fake_backend(monkeypatch):
    """Make the API use a new `FakeBackend`, and return it."""
    backend = FakeBackend()
    monkeypatch.setattr("tvmci.api.backend_options.open_backend", lambda **_: contextlib.nullcontext(backend))
    return backend


def invoke_command(*arguments):
    """Run a command in this process. An error propagates, where `main` would print it and exit."""
    from tvmci.cli.main import app

    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)
