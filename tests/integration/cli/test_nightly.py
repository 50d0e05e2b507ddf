"""`tvmci nightly`, with real releases and a real branch."""

import pytest

from tests.support.command_line import wait_until
from tests.support.samples import save_model, write_file, write_script
from tests.support.tvm_fork import create_fork


def test_a_killed_night_of_a_branch_continues_where_it_was(tvmci, monkeypatch, tmp_path):
    good, bad = create_fork(monkeypatch)
    write_file("tvmci.toml", 'toolchain = "fork"\n[toolchains.fork]\ngit = "fork@main"')
    block_file = tmp_path / "block"
    blocked_file = tmp_path / "blocked"
    write_script(
        "blocking.py",
        when_run=f"while os.path.exists({str(block_file)!r}): open({str(blocked_file)!r}, 'w').close(); time.sleep(0.05)",
    )
    paths = save_model("neg.onnx"), "blocking.py"
    command = "nightly", *paths, "--no-measure", "--budget=0.1", "--diagnose=0", "--json=-"
    assert tvmci(*command, "--revision", good[:10]).json["nights"] == [[good, 1]]

    block_file.touch()
    process = tvmci.start_process(*command)
    wait_until(blocked_file.exists)
    assert tvmci(*command).json["is_busy"]
    process.kill()
    process.wait()
    block_file.unlink()

    continued = tvmci(*command)
    assert continued.exit_code == 1
    assert continued.json["nights"] == [[bad, 2]]
    [alert] = continued.json["raised"]
    assert (alert["kind"], alert["base"], alert["revision"]) == ("broke", good, bad)
    repeat_command = tvmci("show", "2", "--json=-").json["comparisons"][0]["command"]
    assert repeat_command.startswith(f"tvmci compare fork@{good} fork@{bad} ")
    assert tvmci.run("neg.onnx", "--toolchain", f"fork@{good}").statuses == {"neg": "pass"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--toolchain current", "has no revisions"),
        ("--backfill 1 --revision 0.26.0", "give one of them"),
        ("--revision main", "is not a release"),
        ("--revision 0.27.0rc1", "final releases"),
        ("--toolchain 0.1.0", "cannot resolve"),
    ],
)
def test_bad_usage_exits_2(tvmci, flags, message):
    refused = tvmci("nightly", save_model("m.onnx"), *flags.split())
    assert refused.exit_code == 2
    assert message in refused.stderr
