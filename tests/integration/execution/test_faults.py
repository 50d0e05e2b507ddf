"""Real crashes, hangs, memory exhaustion and signals."""

import signal
import textwrap

import psutil
import pytest

from tests.support.command_line import is_alive, wait_for_command, wait_until
from tests.support.samples import save_model, write_file, write_script

# Only the jobs that hang have a short timeout. Each hangs soon after it starts, and for far longer than that.
FAULT_SUITE = """
memory = "1G"

[[workloads]]
path = "."

[[workloads]]
path = "?_hangs*"
timeout = 8
"""


def format_detaching_code(pid_path):
    """Return code that starts a process in its own session, and writes that process's id to `pid_path`."""
    return textwrap.dedent(f"""
        import subprocess
        detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open({str(pid_path)!r}, "w").write(str(detached.pid))
    """)


def test_each_fault_costs_only_its_own_job(tvmci, tmp_path):
    pid_path = tmp_path / "detached.pid"
    write_script("a_segfault.py", when_run="print('last output'); import ctypes; ctypes.string_at(0)")
    write_script("b_exits.py", "os._exit(7)")
    write_script("c_hangs.py", when_run="time.sleep(600)")
    write_script("d_hangs_compiling.py", "passes = [lambda module: time.sleep(600)]")
    write_script(
        "e_fills_memory.py", when_run="arrays = [np.ones(1 << 24) for _ in range(40)]; time.sleep(600)"
    )
    write_script("f_allocates_too_much.py", "np.ones(1 << 50)")
    write_script(
        "g_floods_its_log.py",
        when_run="print('first'); [print('x' * 999) for _ in range(200_000)]; print('\\0last')",
    )
    write_script("h_detaches.py", when_run=format_detaching_code(pid_path))
    write_script("i_kills_its_sandbox.py", "os.kill(os.getppid(), 9); time.sleep(600)")
    save_model("z_correct.onnx")
    write_file("tvmci.toml", FAULT_SUITE)

    run = tvmci.run()
    assert {result["workload"]: (result["status"], result["phase"]) for result in run.results} == {
        "a_segfault": ("crash", "run"),
        "b_exits": ("crash", "import"),
        "c_hangs": ("timeout", "run"),
        "d_hangs_compiling": ("timeout", "compile"),
        "e_fills_memory": ("out_of_memory", "run"),
        "f_allocates_too_much": ("out_of_memory", "import"),
        "g_floods_its_log": ("pass", None),
        "h_detaches": ("pass", None),
        "i_kills_its_sandbox": ("lost", None),
        "z_correct": ("pass", None),
    }
    assert run.exit_code == 3
    assert run["i_kills_its_sandbox"]["attempts"] == 3
    crash = run["a_segfault"]
    assert crash["signal"] == "SIGSEGV"
    assert "in hook" in crash["traceback"]
    assert "last output" in crash["log"]
    assert "in hook" in run["c_hangs"]["traceback"]
    assert "code 7" in run["b_exits"]["message"]
    log = run["g_floods_its_log"]["log"]
    assert log.startswith("first")
    assert log.endswith("last\n")
    assert "left out" in log
    assert len(log) < 33_000
    assert not psutil.pid_exists(int(pid_path.read_text()))


def test_jobs_see_only_the_environment_they_are_given(tvmci, private_home):
    code = "print({name: os.environ.get(name) for name in ('GIVEN', 'SECRET', 'OTHER', 'TVMCI_HOME')})"
    write_script("w.py", when_run=code)
    run = tvmci.run("w.py", "--env", "GIVEN=a=b", "--env", "SECRET", SECRET="swordfish", OTHER="private")
    assert run["w"]["log"] == "{'GIVEN': 'a=b', 'SECRET': '$SECRET', 'OTHER': None, 'TVMCI_HOME': None}\n"
    stored_files = [path for path in private_home.rglob("*") if path.is_file()]
    assert [path for path in stored_files if b"swordfish" in path.read_bytes()] == []


@pytest.mark.parametrize("stop_method", ["SIGINT", "SIGTERM", "SIGKILL", "cancel"])
def test_a_stopped_run_keeps_its_results_leaves_no_process_and_resumes(
    tvmci, tmp_path, private_home, stop_method
):
    if len(psutil.Process().cpu_affinity()) == 1:
        pytest.skip("the blocked job would hold the only core")
    pid_path = tmp_path / "detached.pid"
    unblock_path = tmp_path / "unblock"
    blocking_code = f"while not os.path.exists({str(unblock_path)!r}): time.sleep(0.1)"
    save_model("a.onnx")
    write_script("b.py", when_run=format_detaching_code(pid_path) + blocking_code)

    driver = tvmci.start_process("run", ".", "--no-measure")
    detached_pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
    [first_result] = wait_until(lambda: tvmci("show", "--json", "-").results)
    descendants = psutil.Process(driver.pid).children(recursive=True)
    assert detached_pid in {process.pid for process in descendants}

    if stop_method == "cancel":
        early_resume = tvmci("resume", "1")
        assert early_resume.exit_code == 2
        assert "still going" in early_resume.stderr
        assert "has stopped" in tvmci("cancel", "1").stdout
    else:
        driver.send_signal(signal.Signals[stop_method])
    assert wait_for_command(driver).exit_code == (-signal.SIGKILL if stop_method == "SIGKILL" else 130)
    wait_until(lambda: not any(is_alive(process) for process in descendants), timeout_s=20)
    stopped = tvmci("show", "--json", "-")
    assert stopped.json["state"] == "interrupted"
    assert stopped.statuses == {"a": "pass", "b": "cancelled"}

    unblock_path.touch()
    resumed = tvmci("resume", "1", "--json", "-")
    assert (resumed.exit_code, resumed.json["state"]) == (0, "finished")
    assert resumed.statuses == {"a": "pass", "b": "pass"}
    assert resumed["a"] == first_result
    assert list((private_home / "cache/scratch").iterdir()) == []


def test_resume_reopens_unschedulable_jobs_and_runs_the_planned_bytes(tvmci, tmp_path):
    model_path = save_model("m.onnx")
    assert tvmci.run(model_path, PATH=str(tmp_path)).statuses == {"m": "unschedulable"}  # there is no linker
    model_path.write_text("changed since")
    assert tvmci("resume", "last", "--json", "-").statuses == {"m": "pass"}


def test_two_concurrent_runs_share_a_database_and_a_cache(tvmci, database_url):
    for size in range(1, 7):
        save_model(f"m{size}.onnx", f"(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}")
    processes = [tvmci.start_process("run", ".", "--db", database_url, "--json", "-") for _ in range(2)]
    runs = [wait_for_command(process) for process in processes]
    assert [(run.exit_code, run.json["counts"]) for run in runs] == [(0, {"pass": 6})] * 2
    assert {run.json["run"] for run in runs} == {1, 2}
