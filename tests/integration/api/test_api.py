"""The Python API, with real TVM and SQLite."""

import asyncio
import logging
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

import tvmci
from tests.support.command_line import REPOSITORY_ROOT, TvmciCommand, wait_until
from tests.support.samples import CASES_DIRECTORY, save_model, write_file, write_script
from tvmci.reports.json_report import encode_document

pytestmark = pytest.mark.usefixtures("initialized_home")


def get_process_state():
    """Return what the API must leave alone, on the calling thread."""
    loggers = [logging.getLogger(name) for name in ("", "tvmci", "tvmci_worker", "uvicorn.error")]
    return {
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "CPU affinity": os.sched_getaffinity(0),
        "logging": [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        "environment": dict(os.environ),
        "working directory": os.getcwd(),
    }


def write_blocking_workload(path):
    """Write a workload that blocks until the returned file exists."""
    release_file = Path("release").absolute()
    write_script(path, when_run=f"while not os.path.exists({str(release_file)!r}): time.sleep(0.05)")
    return release_file


def test_a_timed_run_leaves_the_callers_process_alone_and_matches_the_command(capfd):
    workload = save_model("m.onnx")
    initial_state = get_process_state()
    initial_children = psutil.Process().children()
    events = []

    def check_event(event):
        assert threading.current_thread() is threading.main_thread()
        assert get_process_state() == initial_state
        events.append(event)

    report = tvmci.run(workload, on_progress=check_event)
    assert get_process_state() == initial_state
    assert psutil.Process().children() == initial_children
    assert capfd.readouterr() == ("", "")
    assert report.exit_code == 0
    assert report.results[0].latency.median_s > 0
    assert events[0] == tvmci.RunStarted(run_id=1, job_count=1)
    assert events[-2] == tvmci.RunProgressed(run_id=1, job_count=1, done_count=1, finding_count=0)
    assert events[-1] == tvmci.RunEnded(run_id=1)
    assert encode_document(report) == TvmciCommand()("show", "--json=-").json
    assert tvmci.get_run(1) == report
    assert tvmci.get_result("1-1") == report.results[0]


def test_runs_work_at_once_in_a_thread_and_inside_a_running_loop():
    options = {"no_measure": True, "jobs": 1}
    workload = save_model("m.onnx")

    async def run_twice():
        threaded_run = asyncio.get_running_loop().run_in_executor(
            None, lambda: tvmci.run(workload, **options)
        )
        blocking_report = tvmci.run(workload, **options)
        return [blocking_report, await threaded_run]

    reports = asyncio.run(run_twice())
    assert {report.run for report in reports} == {1, 2}
    assert [report.counts for report in reports] == [{"pass": 1}] * 2


def test_ctrl_c_keeps_what_has_finished_and_the_run_resumes():
    save_model("a.onnx")
    release_file = write_blocking_workload("b.py")
    has_interrupted = threading.Event()

    def interrupt_after_first_result(event):
        if isinstance(event, tvmci.RunProgressed) and event.done_count and not has_interrupted.is_set():
            has_interrupted.set()
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()

    with pytest.raises(tvmci.RunInterrupted) as raised:
        tvmci.run("a.onnx", "b.py", no_measure=True, jobs=2, on_progress=interrupt_after_first_result)
    interrupted_report = tvmci.get_run(raised.value.run_id)
    assert interrupted_report.state == "interrupted"
    assert [result.status for result in interrupted_report.results] == ["pass", "cancelled"]

    release_file.touch()
    resumed_report = tvmci.resume(raised.value.run_id, jobs=1)
    assert resumed_report.counts == {"pass": 2}
    assert resumed_report.results[0] == interrupted_report.results[0]


def test_an_exception_from_the_callback_stops_the_run():
    write_blocking_workload("b.py")

    def raise_error(event):
        raise LookupError

    with pytest.raises(LookupError) as raised:
        tvmci.run("b.py", jobs=1, on_progress=raise_error)
    assert tvmci.get_run(raised.value.run_id).state == "interrupted"


def test_an_exception_at_the_end_of_a_run_leaves_no_process_behind():
    initial_children = psutil.Process().children()

    def raise_at_end(event):
        if isinstance(event, tvmci.RunEnded):
            raise LookupError

    with pytest.raises(LookupError):
        tvmci.run(save_model("m.onnx"), no_measure=True, jobs=1, on_progress=raise_at_end)
    assert psutil.Process().children() == initial_children


def test_a_run_is_cancelled_from_another_thread():
    write_blocking_workload("b.py")
    with ThreadPoolExecutor(1) as pool:
        future_report = pool.submit(tvmci.run, "b.py", jobs=1)
        wait_until(lambda: future_report.done() or tvmci.list_runs())
        tvmci.cancel("last")
        assert future_report.result().exit_code == 130


def test_tests_are_run():
    write_file("test_it.py", "def test_good(): pass\ndef test_bad(): assert False\ndef test_other(): pass")
    report = tvmci.run_tests(k="good or bad", jobs=1)
    assert report.exit_code == 1
    assert report.counts == {"pass": 1, "fail": 1}


def test_a_failure_is_explained_reduced_reproduced_and_accepted():
    explanation = tvmci.explain(CASES_DIRECTORY / "relu_nan", jobs=1)
    assert "Relu" in explanation.operator
    reduction = tvmci.reduce(explanation.result, output=Path("small"), jobs=1)
    assert Path(reduction.output, "model.onnx").is_file()
    reproduction = tvmci.repro(explanation.result, jobs=1)
    assert reproduction.is_faithful
    assert Path(reproduction.output, "repro.py").is_file()
    assert tvmci.get_diagnosis(explanation.result).explanation.operator == explanation.operator
    assert tvmci.accept().added == 1


def test_the_machines_toolchain_is_checked_and_used():
    assert tvmci.doctor().exit_code == 0
    report = tvmci.install_toolchain("current")
    assert {"format": 1, **encode_document(report)} == TvmciCommand()("toolchain", "install", "--json=-").json
    assert tvmci.list_toolchains() == []
    assert tvmci.run_shell("sh", "-c", "exit $CODE", env={"CODE": "7"}) == 7


def test_the_documented_examples_work_and_their_runs_are_copied_pruned_and_served():
    save_model("model.onnx", "(float[batch, 3] x) => (float[batch, 3] y) { y = Tanh(x) }")
    page = (REPOSITORY_ROOT / "docs/python-api.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec("\n".join(examples), {})
    assert [run.state for run in tvmci.list_runs()] == ["finished"] * len(examples)
    assert Path("report.xml").is_file()

    copy_path = Path("copy.db")
    assert tvmci.copy_database(copy_path).rows["runs"] == len(examples)
    assert tvmci.prune_database(older_than=0, dry_run=True, db=copy_path).samples == 2
    initial_state = get_process_state()
    with tvmci.serve(db=copy_path, port=0) as server:
        assert httpx.get(f"{server.url}/runs/1", trust_env=False).status_code == 200
        assert get_process_state() == initial_state
