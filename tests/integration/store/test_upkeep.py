"""`tvmci db prune` and `tvmci db copy`."""

from tests.support.history import JobBehavior, SimulatedTrack
from tests.support.stored_runs import create_job, read_all_results, start_run
from tvmci.store import schema
from tvmci.store.alerts import list_findings
from tvmci.store.database import Database
from tvmci.store.results import read_result
from tvmci.store.runs import get_run
from tvmci.store.tracks import try_lock_track


def get_behavior(night, workload, target, request):
    if workload == "a" and night >= 3:
        return JobBehavior("crash")
    return JobBehavior("error" if workload == "c" else "pass")


def read_all_rows(database):
    with database.transaction() as connection:
        return {
            table.name: [
                tuple(row) for row in connection.execute(table.select().order_by(*table.primary_key))
            ]
            for table in schema.metadata.sorted_tables
        }


def test_pruning_keeps_summaries_alerts_and_their_evidence(tvmci, database, database_url):
    [alert] = SimulatedTrack(database, get_behavior).run_nightly(1, 2, 3, 4).raised_alerts
    rows_before = read_all_rows(database)
    assert tvmci("db", "prune", "--db", database_url, "--json=-").json["runs"] == 0
    dry_run = tvmci("db", "prune", "--db", database_url, "--older-than=0", "--dry-run", "--json=-").json
    assert dry_run["samples"] > 0
    assert dry_run["logs"] > 0
    assert read_all_rows(database) == rows_before

    assert tvmci("db", "prune", "--db", database_url, "--older-than=0").exit_code == 0

    rows_after = read_all_rows(database)
    assert {name for name in rows_after if rows_after[name] != rows_before[name]} == {
        "samples",
        "logs",
        "comparisons",
    }
    assert len(rows_before["samples"]) - len(rows_after["samples"]) == dry_run["samples"]
    pruned_results = read_all_results(database, 2)
    assert pruned_results[1].latency.median_s > 0
    assert pruned_results[1].comparison.change.verdict == "same"
    assert pruned_results[-1].log == ""
    cited_id = list_findings(database, alert.id, limit=1)[0].result_id
    assert read_result(database, get_run(database, cited_id.run_id), cited_id.job_number).log


def test_a_copy_is_complete_and_continues_where_its_source_ended(tvmci, postgres_url):
    with Database(None) as source, Database(postgres_url) as copy:
        track = SimulatedTrack(source, lambda night, *_: JobBehavior(latency=night))
        track.run_nightly(1, 2)
        with try_lock_track(source, "main"):
            assert "is running the track" in tvmci("db", "copy", postgres_url).stderr
        with start_run(source, [create_job(1)]):
            assert "is still writing" in tvmci("db", "copy", postgres_url).stderr

        assert tvmci("db", "copy", postgres_url).exit_code == 0

        assert read_all_rows(copy) == read_all_rows(source)
        second_copy = tvmci("db", "copy", postgres_url)
        assert second_copy.exit_code == 2
        assert "already holds" in second_copy.stderr
        assert "there is no database" in tvmci("db", "copy", postgres_url, "--db", "typo.db").stderr
        track.database = copy
        assert [alert.id for alert in track.run_nightly(3).raised_alerts] == [2]
