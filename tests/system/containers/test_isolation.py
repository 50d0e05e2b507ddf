"""Runs with --isolation docker, on a real engine."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.command_line import REPOSITORY_ROOT, wait_for_command, wait_until
from tests.support.dependencies import report_missing
from tests.support.samples import CASES_DIRECTORY, assert_known_outcomes, save_model, write_file, write_script
from tests.support.tvm_fork import create_fork

DOCKER_FLAGS = ["--isolation", "docker"]
UNPRIVILEGED_ID = 4321
# Prints what a job can see and do, then leaves files behind and signals the runner.
DESCRIBE_CONTAINER = """
import glob, json, socket
def is_refused(action):
    try:
        action()
    except OSError:
        return True
    return False
[artifact] = glob.glob("/tvmci/work/*.so")
print(json.dumps({
    "interfaces": [name for _, name in socket.if_nameindex()],
    "capabilities": open("/proc/self/status").read().split("CapEff:")[1].split()[0],
    "sees_host": "TOKEN" in os.environ or os.path.exists(HOME) or os.path.exists("/var/run/docker.sock"),
    "read_only": [is_refused(lambda: open(path, "a")) for path in (artifact, "/etc/passwd", "/new", "/user/new")],
    "is_runner_hidden": is_refused(lambda: os.readlink("/proc/1/fd/0")),
    "blob_count": len(os.listdir("/tvmci/in")),
    "leftovers": glob.glob("/tmp/mark") + glob.glob("/dev/shm/mark*"),
    "container": socket.gethostname(),
}))
os.makedirs("/tmp/mark/inner")
os.chmod("/tmp/mark", 0)
open("/dev/shm/mark2", "w")
os.kill(1, 9)
"""


def list_containers(docker_engine, process):
    return docker_engine.containers.list(
        all=True, filters={"label": f"tvmci={process.pid}"}, ignore_removed=True
    )


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def test_an_image_that_is_current_is_not_built_again(tvmci, toolchains, image):
    build = tvmci("image", "build")
    assert build.stdout == f"{image}\n"
    assert build.stderr == ""
    assert image in tvmci("toolchain", "list").stdout


def test_a_job_is_confined_and_finds_nothing_of_the_previous_job(tvmci, toolchains, image, private_home):
    for name in "first.py", "second.py":
        write_script(name, f"HOME = {str(private_home)!r}", when_run=DESCRIBE_CONTAINER)
    run = tvmci.run(".", *DOCKER_FLAGS, TOKEN="secret")
    assert run.exit_code == 0, run.stderr

    first, second = (json.loads(result["log"]) for result in run.results)
    assert first == second  # so one container ran both
    del first["container"]
    assert first == {
        "interfaces": ["lo"],
        "capabilities": "0" * 16,
        "sees_host": False,
        "read_only": [True] * 4,
        "is_runner_hidden": True,
        "blob_count": 4,
        "leftovers": [],
    }
    with contextlib.closing(sqlite3.connect(private_home / "tvmci.db")) as database:
        assert database.execute("SELECT DISTINCT isolation FROM series").fetchall() == [("docker",)]


def test_only_the_job_that_holds_a_declared_device_gets_its_nodes_and_mounts(tvmci, image, private_home):
    mounted_path = "/usr/sbin/dockerd"  # which the image lacks
    device = f'kind = "ext_dev", name = "NPU", nodes = ["/dev/kmsg"], mounts = ["{mounted_path}"]'
    write_file(private_home / "worker.toml", f"devices = [{{ {device} }}]")
    write_file(
        "driver.py",
        'import tvm\ntvm.register_global_func("device_api.ext_dev", tvm.get_global_func("device_api.cpu"))',
    )
    write_script("m.py", when_run=f'print(os.path.exists("/dev/kmsg"), os.path.exists("{mounted_path}"))')
    write_file(
        "tvmci.toml",
        'pipelines.a.imports = "driver"\ntargets = { npu = "llvm -target_device_type=12", cpu = "llvm" }',
    )

    with_device, without_device = tvmci.run("m.py", "--toolchain", f"docker:{image}").results
    assert with_device["log"] == "True True\n", with_device["message"]
    assert without_device["log"] == "False False\n"


def test_a_fault_in_a_container_fails_only_its_own_job(tvmci, toolchains, image):
    write_script("a_allocates.py", when_run="arrays = [np.ones(1 << 24) for _ in range(40)]")
    write_script("b_hangs.py", when_run="time.sleep(600)")
    write_script(
        "c_links.py", "def expected(x):\n    os.symlink('/dev/null', '/tvmci/work/inputs')\n    return x * 2"
    )
    save_model("d_passes.onnx")
    write_file(
        "tvmci.toml",
        'memory = "1G"\n[[workloads]]\npath = "."\n[[workloads]]\npath = "b_hangs.py"\ntimeout = 5',
    )

    run = tvmci("run", *DOCKER_FLAGS, "--json", "-")
    assert run.statuses == {
        "a_allocates": "out_of_memory",
        "b_hangs": "timeout",
        "c_links": "lost",
        "d_passes": "pass",
    }
    assert "not a regular file" in run["c_links"]["message"]
    assert run["d_passes"]["latency"]


def test_a_container_is_limited_and_ends_with_the_driver(
    tvmci, toolchains, image, docker_engine, private_home
):
    write_script("w.py", when_run="open('/tmp/waiting', 'w'); time.sleep(600)")
    process = tvmci.start_process("run", "w.py", *DOCKER_FLAGS, "--memory", "1G", "-j", "1")
    wait_until(lambda: list(private_home.glob("cache/scratch/*/*/work/waiting")))

    [container] = list_containers(docker_engine, process)
    host_config = container.attrs["HostConfig"]
    assert 1 << 30 < host_config["Memory"] < 2 << 30
    assert host_config["CpusetCpus"].isdecimal()
    assert host_config["PidsLimit"] > 0

    process.kill()
    wait_until(lambda: not list_containers(docker_engine, process))


def test_a_missing_daemon_or_image_gives_one_line_and_exit_code_3(tvmci, docker_engine, tmp_path):
    def assert_fails_with(expected_message, *flags, **env):
        run = tvmci.run("m.onnx", *flags, **env)
        assert run.exit_code == 3
        assert run.stdout == ""
        [line] = run.stderr.splitlines()
        assert expected_message in line

    save_model("m.onnx")
    assert_fails_with(
        "cannot reach the Docker daemon", *DOCKER_FLAGS, DOCKER_HOST=f"unix://{tmp_path}/absent"
    )
    assert_fails_with("docker pull absent", "--toolchain", "docker:absent")
    assert_fails_with("docker pull absent", *DOCKER_FLAGS, "--base-image", "absent")


def test_a_shell_gets_the_environment_of_a_job(tvmci, toolchains, image):
    code = "import os; print(os.getuid(), *(os.environ[name] for name in ('HOME', 'USER', 'PATH', 'TMPDIR', 'TVM_NUM_THREADS', 'A')))"
    run = tvmci.run(write_script("w.py", when_run=code), *DOCKER_FLAGS, "--env", "A=b c")
    shell = tvmci("shell", *DOCKER_FLAGS, "--env", "A=b c", "--", "python3", "-c", f"{code}; exit(9)")
    assert shell.stdout == run["w"]["log"]
    assert shell.exit_code == 9


def test_a_git_revision_is_built_in_a_container(tvmci, docker_engine, monkeypatch):
    _, bad_commit = create_fork(monkeypatch)
    save_model("m.onnx")
    script = (
        'test -e /.dockerenv && test -z "$TOKEN" && uv build --wheel --no-build-isolation -o "$TVMCI_WHEELS"'
    )
    base_image = os.environ["TVMCI_BASE_IMAGE"]
    write_file(
        "tvmci.toml", f"[toolchains.f]\ngit = 'fork@main'\nbuild = '{script}'\nbuild_image = '{base_image}'"
    )
    assert tvmci.run("m.onnx", "--toolchain", "f", TOKEN="secret").statuses == {"m": "mismatch"}

    run = tvmci.run("m.onnx", "--toolchain", "git:fork@main", *DOCKER_FLAGS)
    assert run.statuses == {"m": "mismatch"}
    assert run.json["installation"]["commit"] == bad_commit

    assert tvmci("toolchain", "remove", "--all").exit_code == 0
    assert run.json["installation"]["image"] not in [image.id for image in docker_engine.images.list()]


@pytest.fixture
def python_3_10_image(docker_engine):
    """The id of an image that tvmci has not built: it has Python 3.10, another user, and no linker."""
    python_directory = os.environ.get("PYTHON_3_10") or report_missing("Python 3.10")
    shutil.copytree(python_directory, "context/python", symlinks=True)
    python = "context/python/bin/python3"
    packages = ["apache-tvm==0.26.0", "apache-tvm-ffi==0.1.13.post2", "onnx", "pytest-xdist"]
    run_uv("pip", "install", "--python", python, *packages)
    # This writes the bytecode, which each container would otherwise compile again.
    subprocess.run([python, "-Ec", "import tvm.relax.frontend.onnx, pytest, xdist"], check=True)
    write_file(
        "context/Dockerfile",
        f"""
        FROM {os.environ["TVMCI_BASE_IMAGE"]}
        COPY python /py
        ENV PATH=/py/bin:$PATH
        USER nobody
        ENTRYPOINT ["false"]
        """,
    )
    built_image, _ = docker_engine.images.build(path="context", rm=True)
    yield built_image.id
    docker_engine.images.remove(built_image.id, force=True)


def test_a_users_image_with_python_3_10_runs_workloads_and_tests(tvmci, python_3_10_image):
    toolchain = f"docker:{python_3_10_image}"
    run = tvmci.run("builtin:smoke", "--toolchain", toolchain)
    assert run.exit_code == 0, run.stderr
    assert run.json["installation"]["python"].startswith("3.10")

    write_file("checks/pytest.ini", "")
    write_file(
        "checks/test_it.py",
        """
        import os
        def test_inside(target, dev): assert os.path.exists("/.dockerenv") and dev.exist
        def test_crash(): os.abort()
        """,
    )
    test_run = tvmci("test", "checks", "--toolchain", toolchain, "--target={kind = 'llvm'}", "--json=-")
    assert list(test_run.statuses.values()) == ["pass", "crash"], test_run.stderr


@pytest.fixture
def unprivileged_home():
    """A home directory of UNPRIVILEGED_ID, with tvmci's wheel installed in env/ and the test cases in cases/."""
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(
            sys.base_prefix, f"{home}/python", symlinks=True
        )  # the original may be in root's home
        run_uv("build", "--out-dir", ".", REPOSITORY_ROOT)  # the wheel, by way of the sdist
        [wheel_path] = Path().glob("*.whl")
        run_uv("venv", "--python", f"{home}/python/bin/python3", f"{home}/env")
        constraints_path = REPOSITORY_ROOT / "constraints.txt"
        run_uv(
            "pip",
            "install",
            "--link-mode=copy",
            "--python",
            f"{home}/env",
            "-c",
            constraints_path,
            wheel_path,
        )
        shutil.copytree(CASES_DIRECTORY, f"{home}/cases")
        subprocess.run(["chown", "-R", f"{UNPRIVILEGED_ID}:{UNPRIVILEGED_ID}", home], check=True)
        yield home


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as a user who is not root")
def test_the_installed_wheel_works_for_a_user_who_is_not_root(docker_engine, unprivileged_home):
    docker_gid = os.stat(os.environ["DOCKER_HOST"].removeprefix("unix://")).st_gid
    env = {
        "HOME": unprivileged_home,
        "TVMCI_HOME": f"{unprivileged_home}/tvmci",
        "USER": "first.last",
        "LOGNAME": "first.last",
        "PATH": "/usr/bin:/bin",
        "PYTHONDONTWRITEBYTECODE": "",
    }

    def run_as_user(subcommand, *arguments):
        executable = f"{unprivileged_home}/env/bin/tvmci"
        process = subprocess.Popen(
            [executable, subcommand, "--toolchain", "0.25.0.post1", *DOCKER_FLAGS, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=unprivileged_home,
            env=os.environ | env,
            user=UNPRIVILEGED_ID,
            group=UNPRIVILEGED_ID,
            extra_groups=[docker_gid],
        )
        return wait_for_command(process)

    run = run_as_user("run", "cases", "-k", "not elements_symbolic", "--json", "-")
    assert_known_outcomes(run, "0.25.0.post1")

    created_path = f"{unprivileged_home}/created"
    shell = run_as_user(
        "shell", "--mount", unprivileged_home, "--", "sh", "-c", f"id -un; id -G; touch {created_path}"
    )
    assert shell.stdout.split() == ["first.last", str(UNPRIVILEGED_ID), str(docker_gid)]
    assert os.stat(created_path).st_uid == UNPRIVILEGED_ID
