"""What commands print, and where."""

import io
import json
import sys
from dataclasses import replace

import pytest

from tests.support.fake_backend import install_fake_backend, invoke_command
from tests.support.records import create_result
from tests.support.samples import write_file
from tvmci.api.stored_run import StoredRun
from tvmci.cli.main import main
from tvmci.cli.output import Output
from tvmci.model.run import RunState
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.status import Status


@pytest.fixture
def backend(monkeypatch):
    write_file("w.py", "")
    return install_fake_backend(monkeypatch)


def test_a_report_on_standard_output_is_utf_8_in_any_locale(backend, monkeypatch):
    written_bytes = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written_bytes, "latin-1"))
    backend.results = [create_result(workload="板")]
    stored_run = StoredRun(backend, backend.run)
    stored_run.write_reports(Output(junit="-"), stored_run.summarize_results())
    assert "板" in written_bytes.getvalue().decode()


def test_a_report_on_standard_output_moves_the_text_to_standard_error(backend):
    command = invoke_command("run", "w.py", "--json", "-")
    assert json.loads(command.stdout)["counts"] == {"pass": 1}
    assert "1 pass" in command.stderr


def test_an_interrupted_run_is_still_reported(backend):
    backend.response = KeyboardInterrupt()
    backend.run = replace(backend.run, state=RunState.INTERRUPTED)
    backend.results = [create_result(status=Status.CANCELLED)]
    command = invoke_command("run", "w.py")
    assert command.exit_code == 130
    assert "tvmci resume 1" in command.stdout


def test_a_detached_run_prints_only_its_id(backend):
    backend.location_flags = " --cluster head"
    command = invoke_command("run", "w.py", "--detach")
    assert command.stdout == "1\n"
    assert command.stderr == "To follow it: tvmci show 1 --wait --cluster head\n"


def test_show_exits_as_the_run_did_only_if_it_waits(backend):
    backend.results = [create_result(status=Status.ERROR, cause="failed")]
    assert invoke_command("show").exit_code == 0
    assert invoke_command("show", "--wait").exit_code == 1


def test_cancel_says_what_it_did(backend):
    backend.run = replace(backend.run, state=RunState.RUNNING)
    assert invoke_command("cancel", "1").stdout == "Run 1 has stopped. To finish it: tvmci resume 1\n"
    assert invoke_command("cancel", "1").stdout == "Run 1 is not going: it is interrupted.\n"


def test_a_pytest_flag_before_the_separator_is_refused(backend):
    with pytest.raises(UsageError, match="pytest's own go after --"):
        invoke_command("test", "--maxfail=1")


@pytest.mark.parametrize(
    ("error", "expected_exit_code", "expected_text"),
    [
        (UsageError("bad input"), 2, "tvmci: bad input"),
        (InfrastructureError("no database"), 3, "tvmci: no database"),
        (OSError("no space"), 3, "tvmci: no space"),
        (KeyError("a bug"), 3, "Traceback"),
    ],
)
def test_an_error_never_exits_as_a_finding(
    backend, monkeypatch, capsys, error, expected_exit_code, expected_text
):
    backend.response = error
    monkeypatch.setattr("sys.argv", ["tvmci", "run", "w.py"])
    monkeypatch.setattr("sys.excepthook", sys.__excepthook__)  # Typer replaces it
    monkeypatch.setattr("gc.set_threshold", lambda threshold: None)
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code == expected_exit_code
    assert expected_text in capsys.readouterr().err
