"""A real database of schema revision 0005 stays usable. tests/data/schema_0005/README.md describes its runs."""

import json
from dataclasses import replace

import pytest

from tests.support.dashboard import create_dashboard_client
from tests.support.history import JobBehavior, SimulatedTrack
from tests.support.old_databases import SCHEMA_0005_DIRECTORY, read_schema_0005_rows, restore_schema_0005
from tests.support.stored_runs import count_table_rows, read_all_results
from tvmci.common.clock import Stopwatch
from tvmci.common.home import get_home
from tvmci.model.alert import AlertKind, AlertState
from tvmci.model.job import JobKind
from tvmci.model.result import FailureReason, ResultId
from tvmci.model.run import Plan, RunKind, RunState
from tvmci.model.side import Side
from tvmci.store import schema
from tvmci.store.database import Database
from tvmci.store.plans import read_planned_jobs, read_planned_toolchains
from tvmci.store.results import read_result
from tvmci.store.run_writer import create_run, reopen_run
from tvmci.store.runs import find_requested_run, get_run
from tvmci_worker.protocol.json_codec import decode
from tvmci_worker.protocol.metrics import BUILD_METRICS
from tvmci_worker.protocol.resources import Inventory
from tvmci_worker.protocol.status import Status

TABLE_NAMES = [path.stem for path in (SCHEMA_0005_DIRECTORY / "tables").iterdir()]


@pytest.fixture
def database(database_url):
    restore_schema_0005(database_url)
    with Database(database_url) as migrated_database:
        yield migrated_database


def count_rows_by_table(database, table_names):
    return {name: count_table_rows(database, schema.metadata.tables[name]) for name in table_names}


def test_every_row_is_kept_and_the_dashboard_answers_as_it_did(database):
    expected_counts = {name: len(read_schema_0005_rows(name)) for name in TABLE_NAMES}
    assert count_rows_by_table(database, TABLE_NAMES) == expected_counts

    client = create_dashboard_client(database)
    expected_by_url = json.loads((SCHEMA_0005_DIRECTORY / "dashboard_responses.json").read_text())
    for url, expected in expected_by_url.items():
        response = client.get(url)
        if isinstance(expected, str):
            assert response.text == expected, url
        else:
            assert json.dumps(response.json(), indent=1) == json.dumps(expected, indent=1), (
                url
            )  # with key order


def test_the_new_columns_are_filled(database):
    assert read_result(database, get_run(database, 1), 3).data_set_index == 1
    stopped_test = read_result(database, get_run(database, 5), 1)
    assert stopped_test.kind is JobKind.TEST
    assert stopped_test.reason is FailureReason.MAXFAIL_REACHED
    head = read_result(database, get_run(database, 3), 2)
    assert head.side is Side.HEAD
    assert head.peer_id == ResultId(3, 1)
    assert tuple(head.comparison.build_changes) == BUILD_METRICS
    assert [get_run(database, run_id).kind for run_id in (1, 24, 25)] == ["manual", "night", "follow_up"]

    killed_night = find_requested_run(database, "night: 0.26.0 to 0.27.0", "222755226958")
    assert killed_night.id == 28
    assert killed_night.kind is RunKind.NIGHT
    assert killed_night.state is RunState.INTERRUPTED


def test_interrupted_runs_store_their_spools_and_resume(database):
    remaining_jobs = {}
    for run_id in (6, 7, 8):
        writer, remaining_jobs[run_id] = reopen_run(database, run_id, Stopwatch.start())
        with writer:
            assert writer.job_count == get_run(database, run_id).job_count
    assert list((get_home() / "spool").iterdir()) == []

    jobs = [sides.head for sides in remaining_jobs[6]]
    assert [(job.number, job.workload.name, job.pipeline.name) for job in jobs] == [
        (3, "abs[N=4]", "default"),
        (4, "abs[N=4]", "lowered"),
        (5, "double", "default"),
        (6, "double", "lowered"),
    ]
    assert jobs[0].workload.dims == {"N": 4}
    assert jobs[0].settings.rtol == 0.01
    assert jobs[1].pipeline.args == {"tile": 16}
    assert jobs[0].target is jobs[3].target

    [pair] = remaining_jobs[7]
    assert [(job.number, job.side, job.peer_number) for job in pair] == [(5, "base", 6), (6, "head", 5)]
    assert pair.head.workload.data_sets[1].outputs == ["test_data_set_1/output_0.pb"]
    spooled_head = read_result(database, get_run(database, 7), 4)
    assert tuple(spooled_head.comparison.build_changes) == BUILD_METRICS

    node_ids = [sides.head.node_id for sides in remaining_jobs[8]]
    assert node_ids == ["checks/test_sample.py::test_skips", "checks/test_sample.py::test_last"]
    assert read_result(database, get_run(database, 8), 2).status == "fail"


def test_storing_the_same_results_again_adds_no_shared_row(database):
    """So every id is what it was, and no series or test history splits."""
    shared_tables = ["workloads", "targets", "pipelines", "operators", "pass_lists"]
    shared_tables += ["toolchains", "workers", "series", "tests"]
    counts_before = count_rows_by_table(database, shared_tables)
    workers = {row["name"]: decode(Inventory, row["inventory"]) for row in read_schema_0005_rows("workers")}
    for run_id in (1, 2, 3, 4, 6, 9, 11, 24):
        run = get_run(database, run_id)
        jobs = read_planned_jobs(database, run_id, range(1, run.job_count + 1))
        plan = Plan(
            title="again", jobs=jobs, target_names={}, known_failures_path="", comparison=run.comparison
        )
        specs = read_planned_toolchains(database, run_id)
        with create_run(database, plan, specs, run.toolchains, Stopwatch.start()) as writer:
            results = [replace(result, run_id=writer.run_id) for result in read_all_results(database, run_id)]
            batch = list(zip([job for sides in jobs for job in sides], results, strict=True))
            toolchains = {
                (result.toolchain, result.worker): run.toolchains[result.side] for result in results
            }
            finished_jobs = [(job, result) for job, result in batch if result.status is not Status.CANCELLED]
            writer.save_results(finished_jobs, toolchains, workers)
        assert read_all_results(database, writer.run_id) == results
        assert read_planned_jobs(database, writer.run_id, range(1, run.job_count + 1)) == jobs
    assert count_rows_by_table(database, shared_tables) == counts_before


def test_a_track_continues_with_its_alerts_and_marks(database):
    def get_behavior(night, workload, target, request):
        if workload == "a":
            return JobBehavior("crash" if 3 <= night < 6 else "pass")
        if workload == "b":
            return JobBehavior(latency=1.3 if 2 <= night < 4 else 1)
        kernels = {"tuned": ["matmul"], "untuned": []} if night < 2 else {"tuned": [], "untuned": ["matmul"]}
        return JobBehavior(compile_s=2 if night >= 4 else 1, kernels=kernels)

    counts_before = count_rows_by_table(database, ["tracks", "watches", "series"])
    track = SimulatedTrack(database, get_behavior)
    report = track.run_nightly(5)

    assert [night.revision for night in report.nights] == [track.commits[5]]
    assert report.raised_alerts == []
    assert [(alert.id, alert.state, alert.note) for alert in report.active_alerts] == [
        (1, AlertState.OPEN, None),
        (3, AlertState.ACKNOWLEDGED, "Being looked into"),
        (4, AlertState.OPEN, None),
    ]
    assert count_rows_by_table(database, ["tracks", "watches", "series"]) == counts_before
    active_kinds = [alert.kind for alert in track.run_nightly(6).active_alerts]
    assert active_kinds == [AlertKind.DETUNED, AlertKind.SLOWER_BUILD]
