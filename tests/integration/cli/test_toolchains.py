"""Real installs of releases, wheels and git revisions."""

import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support.command_line import is_alive, wait_for_command, wait_until
from tests.support.samples import CASES_DIRECTORY, assert_known_outcomes, save_model, write_file, write_script
from tests.support.tvm_fork import commit_file, create_fork

RELEASES = ["0.25.0", "0.25.0.post1", "0.26.0", "0.27.0", "0.27.0.post1"]


def list_store_directories(home):
    return [path.name for path in (home / "toolchains").iterdir() if path.is_dir()]


def create_index_with_empty_package(directory):
    """Create a package index that has only-here 1."""
    wheel_name = "only_here-1-py3-none-any.whl"
    write_file(f"{directory}/only-here/index.html", f'<a href="{wheel_name}">{wheel_name}</a>')
    with zipfile.ZipFile(f"{directory}/only-here/{wheel_name}", "w") as wheel:
        wheel.writestr(
            "only_here-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1\n"
        )
        wheel.writestr(
            "only_here-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("only_here-1.dist-info/RECORD", "")


@pytest.mark.parametrize("release", RELEASES)
def test_every_release_passes_the_smoke_suite(tvmci, toolchains, release):
    run = tvmci.run("builtin:smoke", "--toolchain", release)
    assert run.exit_code == 0, run.stderr
    assert run.json["installation"]["lock"]["apache-tvm"] == release


@pytest.mark.parametrize("release", ["0.25.0.post1", "0.26.0"])
def test_older_releases_show_their_known_bugs(tvmci, toolchains, release):
    run = tvmci.run(CASES_DIRECTORY, "-k", "not elements_symbolic", "--toolchain", release)
    assert_known_outcomes(run, release)


def test_concurrent_installs_make_one_toolchain_which_can_be_used_and_removed(tvmci, private_home):
    processes = [tvmci.start_process("toolchain", "install", "0.26.0", "--json", "-") for _ in range(2)]
    installs = [wait_for_command(process) for process in processes]
    assert [install.exit_code for install in installs] == [0, 0]
    assert sum("Installing" in install.stderr for install in installs) == 1
    [manifest] = tvmci("toolchain", "list", "--json", "-").json["toolchains"]
    assert manifest["name"] == "0.26.0"

    run = tvmci.run(save_model("m.onnx"), "--toolchain", installs[0].json["interpreter"])
    assert run.exit_code == 0
    assert run.json["tvm_version"] == "0.26.0"
    shell = tvmci(
        "shell", "--toolchain", "0.26.0", "--", "python", "-c", "import tvm; print(tvm.__version__)"
    )
    assert shell.stdout == "0.26.0\n"

    assert tvmci("toolchain", "remove", "0.26.1").exit_code == 2
    assert tvmci("toolchain", "remove", "0.26.0").exit_code == 0
    assert list_store_directories(private_home) == []


def test_an_unknown_release_is_a_usage_error_and_leaves_nothing(tvmci, private_home):
    install = tvmci("toolchain", "install", "0.24.99")
    assert install.exit_code == 2
    assert "0.24.99" in install.stderr
    assert list_store_directories(private_home) == []


def test_a_toolchain_that_does_not_start_is_an_infrastructure_error_and_leaves_nothing(tvmci, private_home):
    write_file(
        "tvmci.toml",
        '[toolchains.broken]\nrelease = "0.25.0.post1"\npackages = ["apache-tvm-ffi==0.1.14.post1"]',
    )
    install = tvmci("toolchain", "install", "broken")
    assert install.exit_code == 3
    assert "did not start" in install.stderr
    assert list_store_directories(private_home) == []


def test_a_wheel_is_installed_with_packages_from_a_private_index(tvmci, monkeypatch):
    create_fork(monkeypatch)
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", ".", "fork"], check=True
    )
    [wheel_path] = Path().glob("patch-*.whl")
    create_index_with_empty_package("index")
    write_file(
        "tvmci.toml", f'[toolchains.w]\nwheel = "{wheel_path}"\npackages = ["only-here"]\nindexes = ["index"]'
    )

    run = tvmci.run(save_model("m.onnx"), "--toolchain", "w")
    assert run.statuses == {"m": "mismatch"}
    assert run.json["installation"]["lock"]["only-here"] == "1"


def test_git_revisions_are_built_once_and_their_commits_recorded(tvmci, monkeypatch):
    good_commit, bad_commit = create_fork(monkeypatch)
    save_model("m.onnx")
    good_run = tvmci.run("m.onnx", "--toolchain", "git:fork@main~1")
    assert good_run.statuses == {"m": "pass"}
    assert good_run.json["installation"]["commit"] == good_commit
    assert "Building" in good_run.stderr

    bad_run = tvmci.run("m.onnx", "--toolchain", "git:fork@main")
    assert bad_run.statuses == {"m": "mismatch"}
    assert bad_run.json["installation"]["commit"] == bad_commit

    repeated_run = tvmci.run("m.onnx", "--toolchain", f"git:fork@{good_commit[:8]}")
    assert "Building" not in repeated_run.stderr
    assert repeated_run["m"]["build_cached"]
    assert tvmci.run("m.onnx", "--toolchain", "git:fork@absent").exit_code == 2


def test_the_build_cache_outlives_a_commit_and_a_failed_build_shows_its_log(tvmci):
    script = "echo built before: $(cat $TVMCI_BUILD_CACHE/names) with $VARIANT; cat name >> $TVMCI_BUILD_CACHE/names; exit 4"
    write_file("tvmci.toml", f"[toolchains.f]\ngit = 'repo@main'\nenv.VARIANT = 'debug'\nbuild = '{script}'")
    commit_file("repo", "name", "first")
    tvmci("toolchain", "install", "f")
    commit_file("repo", "name", "second")

    install = tvmci("toolchain", "install", "f")
    assert install.exit_code == 3
    assert "built before: first with debug" in install.stderr


def test_a_killed_install_leaves_no_process_and_no_toolchain(tvmci, tmp_path, private_home):
    commit_file("repo", "name", "first")
    write_file(
        "tvmci.toml", f"[toolchains.f]\ngit = 'repo@main'\nbuild = 'touch {tmp_path}/building; sleep 600'"
    )
    process = tvmci.start_process("toolchain", "install", "f")
    wait_until((tmp_path / "building").exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()

    wait_until(lambda: not any(map(is_alive, descendants)))
    assert tvmci("toolchain", "list", "--json", "-").json["toolchains"] == []
    assert list_store_directories(private_home) == ["sources"]


def test_an_interpreter_without_tvm_is_reported(tvmci):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    run = tvmci.run(write_script("w.py"), "--toolchain", "bare/bin/python")
    assert run.exit_code == 3
    assert "No module named 'tvm'" in run.stderr


def test_the_callers_git_variables_do_not_send_the_checkout_to_their_work_tree(tvmci, monkeypatch):
    create_fork(monkeypatch)
    work_tree = write_file("work_tree/untracked", "text").parent.absolute()
    assert tvmci("toolchain", "install", "git:fork@main~1").exit_code == 0

    install = tvmci(
        "toolchain", "install", "git:fork@main", GIT_WORK_TREE=str(work_tree), GIT_DIR=str(work_tree)
    )
    assert install.exit_code == 0
    assert [path.name for path in work_tree.iterdir()] == ["untracked"]


def test_a_failed_verification_is_not_cached_for_the_same_files(tvmci):
    write_file(
        "broken/sitecustomize.py",
        "import os\nif 'BREAK' in os.environ:\n    import tvm\n    tvm.compile = None",
    )
    save_model("m.onnx")
    failed_run = tvmci.run("m.onnx", "--env", "PYTHONPATH=broken", "--env", "BREAK=1")
    assert failed_run.exit_code == 3
    assert "fails a tiny job" in failed_run.stderr
    assert tvmci.run("m.onnx", "--env", "PYTHONPATH=broken").exit_code == 0


def test_a_shell_ignores_sigint_and_ends_with_its_command_on_sigterm(tvmci, tmp_path):
    process = tvmci.start_process("shell", "--", "sh", "-c", f"touch {tmp_path}/started; exec sleep 600")
    wait_until((tmp_path / "started").exists)
    [command] = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)

    assert wait_for_command(process).exit_code == 128 + signal.SIGTERM
    assert not is_alive(command)
