"""Boards for jobs in containers, which have no network of their own."""

from pathlib import Path

from tests.support.boards import BoardFarm
from tests.support.samples import save_model, write_file


def test_a_job_in_a_container_reaches_only_what_worker_toml_allows(tvmci, image, private_home, tmp_path):
    save_model("m.onnx")
    marker_path = Path("deployed").absolute()
    with BoardFarm(tmp_path) as farm:
        farm.add_boards("pi")
        tracker = farm.tracker_address
        write_file(private_home / "worker.toml", f'trackers = ["{tracker}"]\ndeploys = ["touch"]')
        write_file(
            "tvmci.toml",
            f"""
            boards.pi = {{ tracker = "{tracker}" }}
            boards.unlisted = {{ tracker = "{tracker}", key = "pi", deploy = "touch {marker_path}" }}
            targets = {{ pi = "llvm -board=pi", unlisted = "llvm -board=unlisted" }}
            """,
        )
        allowed, unlisted = tvmci.run("--toolchain", f"docker:{image}").results

    assert allowed["status"] == "pass"
    assert unlisted["status"] == "unschedulable"
    assert "worker.toml" in unlisted["message"]
    assert not marker_path.exists()
