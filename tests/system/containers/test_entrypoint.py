"""The images' entrypoint, under plain `docker run`."""

import os
import subprocess
import tempfile

import pytest

from tests.support.command_line import wait_until

# Prints the uid, the gids, the name from the passwd file, and the name that Python finds.
PRINT_IDENTITY = [
    "sh",
    "-c",
    'id -u; id -G; id -un; id -Gn >/dev/null && touch "$HOME/file" && python3 -c "import getpass; print(getpass.getuser())"',
]


def run_docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "uid", "gid"),
    [
        ("first.last", 1234, 1234),
        ("DOMAIN\\user", 1234, 100),
        ("user@corp.example", 1234, 1234),
        ("Upper Case", 1234, 1234),
        ("1digit", 1234, 1234),
        ("has-the-uid-of-www-data", 33, 33),
        ("daemon", 1234, 1234),
        ("root", 0, 0),
        ("alias-of-root", 0, 0),
        ("large", 2_100_000_000, 2_100_000_001),
    ],
)
def test_any_user_has_a_name_groups_and_a_home_on_a_read_only_root(image, name, uid, gid):
    options = ["--rm", "--read-only", f"--user={uid}:{gid}", "--group-add=777", f"--env=USER={name}"]
    result = run_docker("run", *options, image, *PRINT_IDENTITY)
    assert result.stdout.splitlines() == [str(uid), f"{gid} 777", name, name], result.stderr


def test_ids_that_are_too_large_for_docker_come_from_a_variable(image):
    options = ["--rm", "--env=TVMCI_IDS=3000000000 3000000001 777", "--env=USER=big"]
    result = run_docker("run", *options, image, *PRINT_IDENTITY)
    assert result.stdout.splitlines() == ["3000000000", "3000000001 777", "big", "big"], result.stderr


def test_files_belong_to_the_user_who_has_no_privileges(image):
    script = "touch /out/file; grep -E 'NoNewPrivs|CapEff' /proc/self/status; find / -xdev -type f -perm /6000; command -v sudo"
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        result = run_docker(
            "run", "--rm", "--user=1234:99", f"--volume={directory}:/out", image, "sh", "-c", script
        )
        file_status = os.stat(f"{directory}/file")
    assert (file_status.st_uid, file_status.st_gid) == (1234, 99)
    assert result.stdout.split() == ["CapEff:", "0" * 16, "NoNewPrivs:", "1"]


def test_arguments_and_the_exit_code_pass_through_on_a_second_start_too(image):
    script = 'printf "<%s>" "$@" "$(grep -c ^me: /etc/passwd)"; exit 42'
    command = ["sh", "-c", script, "sh", "two words", "'\"", "", "$HOME"]
    container = run_docker("create", "--user=1234:1234", "--env=USER=me", image, *command).stdout.strip()
    results = [run_docker("start", "--attach", container) for _ in range(2)]
    run_docker("rm", "--volumes", container)
    for result in results:
        assert result.returncode == 42
        assert result.stdout == "<two words><'\"><><$HOME><1>"


def test_a_missing_program_exits_with_127(image):
    assert run_docker("run", "--rm", image, "no-such-program").returncode == 127


@pytest.mark.parametrize("init_options", [[], ["--init"]])
def test_signals_pass_through(image, init_options):
    command = ["sh", "-c", "echo started; exec sleep 600"]
    container = run_docker("run", "--detach", *init_options, "--user=1234", image, *command).stdout.strip()
    wait_until(lambda: run_docker("logs", container).stdout)
    run_docker("kill", "--signal=TERM", container)
    assert run_docker("wait", container).stdout == "143\n"
    run_docker("rm", "--volumes", container)
