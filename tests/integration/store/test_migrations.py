"""Each migration keeps and converts the rows from before it, on SQLite and PostgreSQL."""

from datetime import UTC, datetime

import pytest

from tests.support.old_databases import open_at_revision
from tvmci.store.database import Database
from tvmci.store.runs import list_runs

TIME = datetime(2027, 1, 1, tzinfo=UTC)
CONTRAST = {
    "kind": "toolchain",
    "base": "a",
    "head": "b",
    "threshold": 0.1,
    "budget_s": None,
    "builds": False,
}
DEFAULT_PIPELINE_ID = 1
PYTEST_PIPELINE_ID = 2


def insert_shared_rows(database):
    database.insert_row("toolchains", id=1, name="a", version="1", code="c", python="3", lock={})
    database.insert_row("workloads", id=1, name="w", definition={})
    database.insert_row("targets", id=1, name="llvm", definition={})
    database.insert_row("pipelines", id=DEFAULT_PIPELINE_ID, name="default", definition={})
    database.insert_row("pipelines", id=PYTEST_PIPELINE_ID, name="pytest", definition={})


def insert_run(database, run_id, jobs=0, **columns):
    database.insert_row(
        "runs",
        id=run_id,
        command="run",
        title="m.onnx n.onnx",
        toolchain_id=1,
        base_toolchain_id=1,
        jobs=jobs,
        started_at=TIME,
        asked_at=TIME,
        seconds=1,
        finished=True,
        cancel_requested=False,
        target_names={},
        known_failures="",
        **columns,
    )


def insert_result(database, run_id, job, status="pass", message="", pipeline_id=DEFAULT_PIPELINE_ID):
    database.insert_row("jobs", run_id=run_id, job=job, workload_id=1, target_id=1, pipeline_id=pipeline_id)
    database.insert_row(
        "results",
        run_id=run_id,
        job=job,
        toolchain_id=1,
        finished_at=TIME,
        status=status,
        message=message,
        attempts=1,
        build_cached=False,
    )


def insert_track(database):
    database.insert_row("tracks", id=1, name="main", source="releases", every_s=0, called_at=TIME)


@pytest.fixture
def database_0005(database_url):
    with open_at_revision(database_url, "0005") as database:
        insert_shared_rows(database)
        yield database


def test_0002_gives_every_run_a_repeat_command(database_url):
    with open_at_revision(database_url, "0001") as database:
        insert_shared_rows(database)
        insert_run(database, 1)
        insert_run(database, 2, contrast={**CONTRAST, "command": ["tvmci", "compare", "a", "b"]})
        database.upgrade_to("0002")
        assert database.read_columns("runs", "repeat", "contrast") == [
            (["tvmci", "run", "m.onnx", "n.onnx"], None),
            (["tvmci", "compare", "a", "b"], CONTRAST),
        ]
    with Database(database_url) as newest_database:
        runs = [counted.run for counted in list_runs(newest_database, 9)]
    assert [run.repeat_command[1] for run in runs] == ["compare", "run"]
    assert runs[0].comparison.threshold == 0.1


def test_0003_replaces_the_tables_of_tests_and_keeps_runs(database_url):
    with open_at_revision(database_url, "0002") as database:
        insert_shared_rows(database)
        insert_run(database, 1, label="label")
        database.upgrade_to("0003")
        assert database.read_columns("runs", "label", "project", "selection") == [("label", None, None)]
        assert "test_results" not in {table.name for table in database.tables}
        assert database.read_columns("tests", "project", "name", "since_failure") == []


def test_0004_adds_diagnoses_and_keeps_marks(database_url):
    with open_at_revision(database_url, "0003") as database:
        insert_track(database)
        database.insert_row(
            "alerts",
            track_id=1,
            kind="broke",
            cause="",
            title="title",
            workloads="w",
            size=1,
            is_open=True,
            raised_at=TIME,
            announced=True,
            mark="expected",
        )
        database.upgrade_to("0004")
        assert database.read_columns("alerts", "mark", "diagnosed", "diagnosis") == [("expected", None, None)]
        assert database.read_columns("diagnoses", "found") == []


def test_0005_gives_results_no_kernels(database_url):
    with open_at_revision(database_url, "0004") as database:
        insert_shared_rows(database)
        insert_run(database, 1)
        insert_result(database, 1, 1, "crash")
        database.upgrade_to("0005")
        assert database.read_columns("results", "status", "kernels") == [("crash", None)]


def test_0006_gives_jobs_a_kind_and_a_side(database_0005):
    database = database_0005
    insert_run(database, 1)
    insert_run(database, 2, contrast=CONTRAST, project={"name": "project"})
    for run_id, job in [(1, 1), (1, 2), (2, 1), (2, 2)]:
        insert_result(database, run_id, job)
    for job in (3, 4):
        insert_result(database, 2, job, pipeline_id=PYTEST_PIPELINE_ID)
    insert_track(database)
    database.insert_row("watches", id=1, track_id=1, workload="w", target="llvm", pipeline="default")
    database.insert_row("watches", id=2, track_id=1, workload="t.py::t", target="cpu", pipeline="pytest")

    database.upgrade_to("0006")

    assert database.read_columns("jobs", "kind", "side", "peer_job") == [
        ("workload", None, None),
        ("workload", None, None),
        ("workload", "base", 2),
        ("workload", "head", 1),
        ("test", "base", 4),
        ("test", "head", 3),
    ]
    assert database.read_columns("watches", "kind") == [("workload",), ("test",)]


def test_0006_moves_a_nights_request_key_out_of_its_label(database_0005):
    expected_by_label = {
        None: ("manual", None, None),
        "pull request #12": ("manual", "pull request #12", None),
        "NIGHT: mine #12": ("manual", "NIGHT: mine #12", None),
        "night: 0.26.0 #1099511627775": ("night", "night: 0.26.0", "1099511627775"),
        "night: 0123456789 to 9876543210 #0": ("night", "night: 0123456789 to 9876543210", "0"),
        "night: drift, again, 0.25.0 to 0.26.0 #5": (
            "follow_up",
            "night: drift, again, 0.25.0 to 0.26.0",
            "5",
        ),
        "night: 0.26.0": ("night", "night: 0.26.0", None),
        "night: #": ("night", "night: #", None),
    }
    for run_id, label in enumerate(expected_by_label, start=1):
        insert_run(database_0005, run_id, label=label)
    database_0005.upgrade_to("0006")
    assert database_0005.read_columns("runs", "kind", "label", "request_key") == list(
        expected_by_label.values()
    )


def test_0006_reads_the_reason_and_the_data_set_from_the_message(database_0005):
    expected_by_failure = {
        ("pass", ""): (None, None),
        ("unschedulable", "on a, the target is aarch64, and the machine is x86_64"): (
            "missing_hardware",
            None,
        ),
        ("unschedulable", "on a, the target needs a cuda GPU that runs sm_90"): ("missing_hardware", None),
        ("unschedulable", "on a, the CPU lacks avx512f"): ("missing_hardware", None),
        ("unschedulable", "on a, there is no vulkan device in worker.toml"): ("missing_hardware", None),
        ("unschedulable", "on a, there is no GPU"): (None, None),
        ("error", "the target is wrong"): (None, None),
        ("cancelled", "--maxfail was reached"): ("maxfail_reached", None),
        ("cancelled", "the run was stopped"): (None, None),
        ("error", "linking failed: undefined symbol"): ("link_failed", None),
        ("mismatch", "in data set 0, output 'y' differs"): (None, 0),
        ("crash", "in data set 127, killed by SIGSEGV"): (None, 127),
        ("fail", "in data set x, a test's own text"): (None, None),
        ("fail", "in data set 99999999999999, a test's own text"): (None, None),
    }
    insert_run(database_0005, 1)
    for job, (status, message) in enumerate(expected_by_failure, start=1):
        insert_result(database_0005, 1, job, status, message)
    database_0005.upgrade_to("0006")
    assert database_0005.read_columns("results", "reason", "data_set_index") == list(
        expected_by_failure.values()
    )


def test_0006_moves_build_changes_into_rows(database_0005):
    database = database_0005
    slower = {
        "verdict": "slower",
        "ratio": 1 / 3,
        "interval": [1e-9, 2],
        "confidence": 0.99,
        "ratios": [1.5, 2.5],
    }
    undecided = {"verdict": "inconclusive", "ratio": None, "interval": None, "confidence": None, "ratios": []}
    detuned = {**undecided, "verdict": "detuned"}
    builds_by_head = {2: {}, 4: {"compile_time": slower, "peak_memory": undecided}, 6: {"tuning": detuned}}
    insert_run(database, 1, contrast=CONTRAST)
    for job, builds in builds_by_head.items():
        insert_result(database, 1, job - 1)
        insert_result(database, 1, job)
        database.insert_row(
            "comparisons",
            run_id=1,
            job=job,
            base_job=job - 1,
            verdict="same",
            ratios=[],
            same_code=False,
            builds=builds,
        )

    database.upgrade_to("0006")

    assert database.read_columns("comparisons", "job", "is_detuned") == [(2, False), (4, False), (6, True)]
    columns = ("job", "metric", "verdict", "ratio", "ratio_low", "ratio_high", "confidence", "ratios")
    assert database.read_columns("build_changes", *columns) == [
        (4, "compile_time", "slower", 1 / 3, 1e-9, 2, 0.99, [1.5, 2.5]),
        (4, "peak_memory", "inconclusive", None, None, None, None, []),
    ]


def test_0006_makes_each_plan_a_chunk_of_format_1(database_0005):
    for run_id, job_count in [(1, 7), (2, 0)]:
        insert_run(database_0005, run_id, jobs=job_count)
        database_0005.insert_row("plans", run_id=run_id, toolchains=[run_id], jobs=b"\0\xff")
    database_0005.upgrade_to("0006")
    assert database_0005.read_columns("plans", "toolchains") == [([1],), ([2],)]
    chunks = database_0005.read_columns("plan_chunks", "run_id", "first_job", "last_job", "format", "jobs")
    assert chunks == [(1, 1, 7, 1, b"\0\xff")]


def test_0006_flags_only_unfinished_bisections(database_0005):
    unfinished = {"problem": "the search has not finished"}
    diagnoses = [
        {"bisection": unfinished, "explanation": {"summary": "\0"}},
        {"bisection": {"problem": ""}},
        {"bisection": None, "explanation": {"summary": "the search has not finished"}},
    ]
    insert_run(database_0005, 1)
    for job, diagnosis in enumerate(diagnoses, start=1):
        insert_result(database_0005, 1, job)
        database_0005.insert_row("diagnoses", run_id=1, job=job, made_at=TIME, found=diagnosis)
    database_0005.upgrade_to("0006")
    bisections = [diagnosis["bisection"] for (diagnosis,) in database_0005.read_columns("diagnoses", "found")]
    assert bisections == [{**unfinished, "is_finished": False}, {"problem": ""}, None]
