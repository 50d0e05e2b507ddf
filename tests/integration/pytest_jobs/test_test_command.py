"""`tvmci test`, with real pytest-xdist, crashes and hangs."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fastapi.testclient import TestClient

from tests.support.command_line import wait_for_command, wait_until
from tests.support.samples import FAKE_NVML, write_file
from tvmci.dashboard.app import create_app

PYTEST_INI = """
[pytest]
testpaths = checks
python_files = check_*.py
addopts = -p plugin -n7 --strict-markers
pythonpath = .
markers = excluded
"""
PLUGIN = """
import pytest

@pytest.fixture
def from_plugin(): pass

def pytest_addoption(parser): parser.addoption("--flavor")
"""
CONFTEST = """
import pytest, workers

assert workers.OWNER == "project"

@pytest.fixture
def from_conftest(): pass
"""
TESTS_WITH_EVERY_OUTCOME = """
import os, unittest, pytest, workers

@pytest.fixture
def failing_setup(): raise RuntimeError("in setup")
@pytest.fixture
def failing_teardown():
    yield
    raise RuntimeError("in teardown")

def test_fail(): assert [1] == [2]
def test_pass(from_conftest, from_plugin, request):
    print("hello")
    assert workers.OWNER == "project"
    assert request.config.getoption("--flavor") == "mint"
    assert os.environ["PYTEST_XDIST_WORKER"]
def test_setup(failing_setup): pass
def test_teardown(failing_teardown): pass
def test_skip(): pytest.skip("not today")
@pytest.mark.xfail(reason="a bug")
def test_xfail(): assert 0
@pytest.mark.xfail
def test_xpass(): pass
@pytest.mark.xfail(strict=True)
def test_strict(): pass
@pytest.mark.parametrize("text", ["<b>&", "a::b", "\\0\\u00e9"])
def test_names(text): pass
@pytest.mark.excluded
def test_deselected(): assert 0
class TestWithUnittest(unittest.TestCase):
    def test_subtests(self):
        for number in range(2):
            with self.subTest(number): self.assertFalse(number)
@pytest.mark.xdist_group("steps")
@pytest.mark.parametrize("step", range(30))
def test_group(step, earlier_steps=[]):
    assert earlier_steps == list(range(step))
    earlier_steps.append(step)
"""
TESTS_THAT_KILL_THEIR_PROCESS = """
import ctypes, os, time, pytest

def test_segfault():
    os.write(2, b"last output " + os.environ["TOKEN"].encode())
    if not os.fork(): time.sleep(600)
    ctypes.string_at(0)
def test_allocate():
    memory = bytearray(b"x") * (1 << 30)
    time.sleep(600)
def test_pytest_exit(): pytest.exit("enough", returncode=0)
@pytest.mark.parametrize("number", range(10))
def test_exit(number): os._exit(3)
@pytest.mark.xdist_group("steps")
@pytest.mark.parametrize("step", range(3))
def test_group(step, steps=[]):
    steps.append(step)
    if step == 1: os.abort()
    assert steps[0] == 0
"""
TESTS_THAT_LOG_THEIR_ORDER = """
import pytest

def log_call(name):
    with open("order", "a") as file: print(name, file=file)

def test_removed(): log_call("removed")
def test_skipped_later(): log_call("skipped_later")
def test_failing():
    log_call("failing")
    assert 0
def test_flaky():
    log_call("flaky")
    assert open("order").read().count("flaky") > 1
"""


def run_tests(tvmci, *arguments, **env):
    return tvmci("test", "--json=-", *arguments, **env)


def get_statuses_by_name(command_result):
    """Return the statuses by the name of the test, or of the file that could not be collected."""
    return {node_id.split("::", 1)[-1]: status for node_id, status in command_result.statuses.items()}


def read_junit_tags(path):
    """Return the outcome elements of each test case, by its class and name."""
    tags = {}
    for case in ElementTree.parse(path).iter("testcase"):
        child_tags = {child.tag for child in case}
        tags[case.get("classname"), case.get("name")] = child_tags & {"failure", "error", "skipped"}
    return tags


def test_outcomes_are_those_of_plain_pytest(tvmci):
    write_file("pytest.ini", PYTEST_INI)
    write_file("workers.py", "OWNER = 'project'")
    write_file("plugin.py", PLUGIN)
    write_file("checks/conftest.py", CONFTEST)
    write_file("checks/check_all.py", TESTS_WITH_EVERY_OUTCOME)
    write_file("checks/check_broken.py", "import nothing")
    write_file("checks/check_skipped.py", "import pytest\npytest.importorskip('nothing')")
    pytest_args = ["-m", "not excluded", "--flavor", "mint"]

    run = run_tests(tvmci, "--junit=tvmci.xml", "--", *pytest_args)
    plain_command = [sys.executable, "-m", "pytest", *pytest_args, "-n1", "--junitxml=plain.xml"]
    subprocess.run(plain_command, capture_output=True)

    assert run.exit_code == 1, run.stderr
    assert read_junit_tags("tvmci.xml") == read_junit_tags("plain.xml")
    assert run.json["counts"] == {"pass": 34, "fail": 3, "error": 3, "skipped": 2, "xfail": 1, "xpass": 1}
    error_phases = [result["phase"] for result in run.results if result["status"] == "error"]
    assert error_phases == ["setup", "teardown", "collect"]
    assert "hello" in run["checks/check_all.py::test_pass"]["log"]
    failure = run["checks/check_all.py::test_fail"]
    assert failure["message"].startswith("assert [1] == [2]")
    assert "check_all.py:11" in failure["traceback"]
    assert failure["phases_s"]["run"] > 0
    assert "check_all.py:11: AssertionError" in run.stderr

    repeat_arguments = shlex.split(failure["command"])[2:]
    assert get_statuses_by_name(run_tests(tvmci, *repeat_arguments)) == {"test_fail": "fail"}


def test_a_killed_process_fails_only_its_own_test(tvmci):
    write_file("test_crashes.py", TESTS_THAT_KILL_THEIR_PROCESS)
    write_file("test_import.py", "import os; os.abort()")
    # No test here depends on the timeout, which therefore cannot expire first on a busy machine.
    run = run_tests(tvmci, "--memory=600M", "--env=TOKEN", TOKEN="hunter2hunter2")

    assert get_statuses_by_name(run) == {
        "test_segfault": "crash",
        "test_allocate": "out_of_memory",
        "test_pytest_exit": "error",
        **{f"test_exit[{number}]": "crash" for number in range(10)},
        "test_group[0]": "pass",
        "test_group[1]": "crash",
        "test_group[2]": "pass",
        "test_import.py": "crash",
    }
    segfault = run["test_crashes.py::test_segfault"]
    assert segfault["signal"] == "SIGSEGV"
    assert segfault["log"] == "last output $TOKEN"
    assert "line 7 in test_segfault" in segfault["traceback"]
    assert "test_segfault" in Path(".pytest_cache/v/cache/lastfailed").read_text()
    assert run["test_import.py"]["phase"] == "collect"
    assert "hunter2" not in run.stdout + run.stderr


def test_a_hang_times_out_with_its_stack_and_the_next_test_runs(tvmci):
    write_file("test_it.py", "import time\ndef test_hang(): time.sleep(600)\ndef test_next(): pass")
    run = run_tests(tvmci, "-j1", "--timeout=3")
    assert get_statuses_by_name(run) == {"test_hang": "timeout", "test_next": "pass"}
    assert "in test_hang" in run["test_it.py::test_hang"]["traceback"]


def test_history_orders_tests_and_reports_flaky_known_skipped_and_gone(tvmci, database_url, database):
    write_file("test_it.py", TESTS_THAT_LOG_THEIR_ORDER)
    flags = ["-j1", "--retries=2", "--db", database_url]
    first_run = run_tests(tvmci, *flags, "--junit=report.xml")
    assert first_run.exit_code == 1, first_run.stderr
    assert [(result["status"], result["attempts"]) for result in first_run.results] == [
        ("pass", 1),
        ("pass", 1),
        ("fail", 3),
        ("flaky", 2),
    ]
    assert "<flakyFailure" in Path("report.xml").read_text()
    assert "1 added" in tvmci("accept", "--db", database_url).stdout

    Path("order").unlink()
    changed_tests = TESTS_THAT_LOG_THEIR_ORDER.replace("def test_removed", "def removed")
    changed_tests = changed_tests.replace('"skipped_later")', '"skipped_later"); pytest.skip("later")')
    write_file("test_it.py", changed_tests)
    second_run = run_tests(tvmci, *flags, "--markdown=report.md")
    assert second_run.exit_code == 0, second_run.stderr
    order = Path("order").read_text().split()
    assert set(order[:2]) == {"failing", "flaky"}
    assert order.count("failing") == 1  # a known failure is not retried
    assert second_run.json["gone"] == ["test_it.py::test_removed"]
    assert second_run.json["newly_skipped"] == ["test_it.py::test_skipped_later"]
    assert "flaky in 2 of 2 runs" in second_run["test_it.py::test_flaky"]["message"]
    assert "Gone since run 1" in Path("report.md").read_text()
    assert "newly skipped since run 1" in second_run.stderr

    client = TestClient(create_app(database, "token"))
    rows = client.get("/api/runs/2/tests").json()["rows"]["items"]
    assert {row["test"]: row["stopped"] or row["flaky"] for row in rows} == {
        "test_it.py::test_failing": 0,
        "test_it.py::test_removed": "gone",
        "test_it.py::test_skipped_later": "newly skipped",
        "test_it.py::test_flaky": 2,
    }
    assert "2 of 2" in client.get("/tests").text
    assert "test_failing" in client.get("/runs/2").text
    assert "assert 0" in client.get(f"/results/{rows[0]['result']}").text
    assert client.get("/api/runs/2/tests.csv?show=flaky").text.count("\n") == 2


def test_exitfirst_stops_the_run_and_resume_stores_results_as_they_come(tvmci):
    write_file(
        "test_it.py",
        """
        import os, time
        def test_a(): pass
        def test_b(): assert 0
        def test_c(): pass
        def test_d():
            while not os.path.exists("unblocked"): time.sleep(0.05)
        """,
    )
    stopped_run = run_tests(tvmci, "-j1", "--", "-x")
    assert stopped_run.exit_code == 1, stopped_run.stderr
    assert list(stopped_run.statuses.values()) == ["pass", "fail", "cancelled", "cancelled"]

    process = tvmci.start_process("resume", "-j1", "--json=-")
    wait_until(lambda: get_statuses_by_name(tvmci("show", "--json=-")).get("test_c") == "pass")
    process.send_signal(signal.SIGINT)
    assert wait_for_command(process).exit_code == 130

    Path("unblocked").touch()
    assert tvmci("resume", "--json=-").json["counts"] == {"pass": 3, "fail": 1}


def test_gpu_tests_need_a_gpu_that_tvm_can_use(tvmci, tmp_path):
    write_file(
        "test_it.py",
        """
        import os, pytest
        def test_cpu(): assert not os.environ["CUDA_VISIBLE_DEVICES"]
        def test_dev(dev): pass
        @pytest.mark.gpu
        def test_gpu(): pytest.skip("need " + os.environ["CUDA_VISIBLE_DEVICES"])
        """,
    )
    without_gpu = run_tests(tvmci, "--target=llvm", "--target=cuda -arch=sm_90")
    assert without_gpu.exit_code == 3, without_gpu.stderr
    assert list(without_gpu.statuses.values()) == ["pass", "pass", "unschedulable", "unschedulable"]
    assert "-- -m 'not gpu'" in without_gpu.stderr

    fake_nvml_path = write_file(tmp_path / "fake/pynvml.py", FAKE_NVML)
    with_fake_gpu = run_tests(tvmci, "-k", "not dev", PYTHONPATH=str(fake_nvml_path.parent))
    assert with_fake_gpu.exit_code == 1, with_fake_gpu.stderr
    assert get_statuses_by_name(with_fake_gpu) == {"test_cpu": "pass", "test_gpu": "error"}
    message = with_fake_gpu["test_it.py::test_gpu"]["message"]
    assert "finds no CUDA device" in message
    assert "need GPU-0000" in message


def test_links_secrets_and_internal_errors_lose_no_test(tvmci):
    write_file("real/pytest.ini", "[pytest]\ntestpaths = . ../shared")
    write_file(
        "real/test_a.py",
        """
        import pytest
        @pytest.fixture
        def failing_teardown():
            yield
            raise RuntimeError
        @pytest.mark.parametrize("url", ["http://localhost:1", "http://localhost:2"])
        def test_secret(url): assert "2" in url
        def test_last(failing_teardown): print("captured")
        """,
    )
    write_file(
        "real/test_b.py",
        """
        import pytest
        @pytest.mark.xdist_group("steps")
        def test_pytest_exit(): pytest.exit("enough")
        @pytest.mark.xdist_group("steps")
        def test_after(): pass
        def test_unserializable(): assert 0, "\\udc80"
        """,
    )
    write_file("shared/test_c.py", "def test_outside(): assert 0")
    Path("link").symlink_to("real")
    paths = [Path(name).absolute() for name in ("link/test_a.py", "link/test_b.py")]
    flags = ["-j1", "--retries=1", "--env=URLS", "--", "-s", "../shared/test_c.py"]
    run = run_tests(tvmci, *paths, *flags, URLS="http://localhost:1 http://localhost:2")
    assert run.statuses == {
        "test_a.py::test_secret[$URLS]": "fail",
        "test_a.py::test_secret[$URLS] #2": "pass",
        "test_a.py::test_last": "error",
        "test_b.py::test_pytest_exit": "error",
        "test_b.py::test_after": "pass",
        "test_b.py::test_unserializable": "error",
        "../shared/test_c.py::test_outside": "fail",
    }
    assert "captured" in run["test_a.py::test_last"]["log"]


def test_a_conftest_that_fails_to_import_is_the_only_job(tvmci):
    write_file("conftest.py", "import nothing")
    write_file("test_it.py", "def test_a(): pass")
    run = run_tests(tvmci, "-j1")
    assert run.exit_code == 1, run.stderr
    assert run.statuses == {"conftest.py": "error"}
    assert run["conftest.py"]["message"] == "ModuleNotFoundError: No module named 'nothing'"


def test_a_nightly_suite_alerts_on_its_tests(tvmci, toolchains):
    write_file("tvmci.toml", '[tests]\npath = "checks"\nargs = "-k \'not other\'"')
    write_file(
        "checks/test_it.py",
        """
        import importlib.metadata, pytest
        IS_OLD = importlib.metadata.version("apache-tvm") == "0.26.0"
        def test_breaks(): assert IS_OLD
        def test_stops():
            if not IS_OLD: pytest.skip("too new")
        def test_always_skipped(): pytest.skip()
        def test_other(): assert IS_OLD
        """,
    )
    nightly = tvmci("nightly", "--revision=0.26.0", "--revision=0.27.0", "--json=-")
    assert nightly.exit_code == 1, nightly.stderr
    alerts = nightly.json["raised"]
    assert [(alert["kind"], alert["workloads"]) for alert in alerts] == [
        ("broke", "checks/test_it.py::test_breaks"),
        ("missing", "checks/test_it.py::test_stops"),
    ]
    assert "too new" in alerts[1]["cause"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("-x", "go after --"),
        ("test_ti.py", "the nearest is 'test_it.py'"),
        ("-- --nonsense", "unrecognized arguments: --nonsense"),
        ("-k nothing", "collects no test"),
        ("test_it.py::test_z", "not found"),
        ("--against 7", "has no run 7"),
    ],
)
def test_a_usage_error_is_explained(tvmci, arguments, expected_message):
    write_file("test_it.py", "def test_a(): pass")
    run = tvmci("test", *arguments.split())
    assert run.exit_code == 2, run.stderr
    assert expected_message in run.stderr
