"""Every page and API call, and a night's analysis, as the history grows.

Usage: python benchmarks/dashboard.py [sqlite|postgresql]... [MILLIONS_OF_RESULTS]...

A night compares 500 workloads on 4 targets, so it has 4,000 results. The history is copies of one such night.
"""

import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import sqlalchemy as sa
from timing import REPOSITORY_ROOT, TVMCI_EXECUTABLE, enter_temporary_directory

sys.path.append(str(REPOSITORY_ROOT))
from tests.support.history import JobBehavior, SimulatedTrack
from tests.support.postgres import find_binaries, run_private_server
from tvmci.dashboard.app import ROUTES
from tvmci.store import schema
from tvmci.store.database import Database

WORKLOADS = [f"model_{index}" for index in range(500)]
TARGETS = ["llvm", "llvm -mcpu=znver4", "cuda -arch=sm_90", "c"]
RESULTS_PER_NIGHT = 2 * len(WORKLOADS) * len(TARGETS)
TEMPLATE_NIGHT = 3  # the night that is copied
UNPRUNED_NIGHT_COUNT = 90  # the newest nights keep their samples and logs
REQUEST_COUNT = 40  # for each URL
EXTRA_URLS = [
    "/alerts?q=model_7",
    "/alerts?state=active",
    "/runs?kind=nights",
    "/series?q=model_7",
    "/badge.svg",
]
DEFAULT_SIZES = {"sqlite": [1], "postgresql": [1, 10]}  # in millions of results


@dataclass
class LastIds:
    run_id: int
    alert_id: int


class TimedTrack(SimulatedTrack):
    """Adds up the time that it spends standing in for real runs."""

    simulation_s = 0.0

    async def run_comparison(self, request, base, head):
        started_s = time.perf_counter()
        run = await super().run_comparison(request, base, head)
        self.simulation_s += time.perf_counter() - started_s
        return run


def get_behavior(night: int, workload: str, target: str, request: object) -> JobBehavior:
    """A fifth of the workloads are unsupported, and a hundredth fail every other night."""
    index = int(workload.removeprefix("model_"))
    status = "pass"
    if index % 5 == 0:
        status = "unsupported"
    elif index % 100 == 1 and night % 2:
        status = "mismatch"
    return JobBehavior(status=status, cause=f"cause {index % 60}")


def copy_rows(
    connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement, **new_values: object
) -> None:
    """Insert a copy of the rows that satisfy `condition`, with `new_values` in some columns."""
    columns = [
        sa.literal(new_values[column.name], column.type) if column.name in new_values else column
        for column in table.c
    ]
    connection.execute(table.insert().from_select(table.c.keys(), sa.select(*columns).where(condition)))


def copy_template_night(connection: sa.Connection, commits: list[str], positions: range) -> LastIds:
    """Add a copy of the template night, with its run, points and alerts, at each of `positions`."""
    is_template_night = schema.nights.c.position == TEMPLATE_NIGHT
    template_run_id = connection.scalar(sa.select(schema.nights.c.run_id).where(is_template_night))
    template_alert_ids = connection.scalars(
        sa.select(schema.alerts.c.id).where(schema.alerts.c.until == TEMPLATE_NIGHT)
    ).all()
    ids = LastIds(
        run_id=connection.scalar(sa.select(sa.func.max(schema.runs.c.id))),
        alert_id=connection.scalar(sa.select(sa.func.max(schema.alerts.c.id))),
    )
    # `points` has no index on its position alone.
    connection.exec_driver_sql(
        f"CREATE TEMPORARY TABLE template_points AS SELECT * FROM points WHERE position = {TEMPLATE_NIGHT}"
    )
    for position in positions:
        ids.run_id += 1
        copy_rows(connection, schema.runs, schema.runs.c.id == template_run_id, id=ids.run_id)
        tables = [schema.jobs, schema.results, schema.comparisons]
        if position > positions[-1] - UNPRUNED_NIGHT_COUNT:
            tables += [schema.samples, schema.logs]
        for table in tables:
            copy_rows(connection, table, table.c.run_id == template_run_id, run_id=ids.run_id)
        copy_rows(
            connection,
            schema.nights,
            is_template_night,
            position=position,
            base=position - 1,
            run_id=ids.run_id,
            revision=commits[position],
        )
        columns = ", ".join(
            str(position) if column.name == "position" else column.name for column in schema.points.c
        )
        connection.exec_driver_sql(f"INSERT INTO points SELECT {columns} FROM template_points")

        span = {"since": position - 1, "until": position, "closed": position + 1}
        for alert_id in template_alert_ids:
            ids.alert_id += 1
            copy_rows(
                connection,
                schema.alerts,
                schema.alerts.c.id == alert_id,
                id=ids.alert_id,
                is_open=False,
                **span,
            )
            copy_rows(
                connection,
                schema.findings,
                schema.findings.c.alert_id == alert_id,
                alert_id=ids.alert_id,
                **span,
            )
    connection.exec_driver_sql("DROP TABLE template_points")
    return ids


def extend_history(track: SimulatedTrack, positions: range) -> LastIds:
    database = track.database
    with database.transaction(write=True) as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL session_replication_role = replica")  # skips checking keys
        ids = copy_template_night(connection, track.commits, positions)
        connection.execute(sa.update(schema.watches).values(seen=positions[-1], baseline=positions[-1] - 100))
        if not database.is_sqlite:
            connection.execute(sa.select(sa.func.setval("runs_id_seq", ids.run_id)))
            connection.execute(sa.select(sa.func.setval("alerts_id_seq", ids.alert_id)))
        engine = connection.engine
    if not database.is_sqlite:  # as autovacuum would have by then
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    return ids


def time_analysis(track: TimedTrack, night: int) -> float:
    """Return the seconds of one call of the nightly, without its runs."""
    track.simulation_s = 0.0
    started_s = time.perf_counter()
    report = track.run_nightly(night)
    assert report.nights
    return time.perf_counter() - started_s - track.simulation_s


def list_url_templates() -> list[str]:
    templates = []
    for route in ROUTES:
        path = "/compare?base={run}&head={next_run}" if route.path == "/compare" else route.path
        templates.append(f"/api{path}")
        if route.template_name:
            templates.append("/" if path == "/health" else path)
    return templates + EXTRA_URLS


@contextlib.contextmanager
def run_dashboard(database_url: str) -> Iterator[httpx.Client]:
    command = [TVMCI_EXECUTABLE, "serve", "--port=0", "--db", database_url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            dashboard_url = server.stderr.readline().split()[-1]
            with httpx.Client(base_url=dashboard_url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.terminate()


def time_requests(database_url: str, last_ids: LastIds) -> dict[str, float]:
    """Return the 95th percentile of the seconds for each URL template, with ids from all over the history."""
    rng = random.Random(0)
    percentiles_s = {}
    with run_dashboard(database_url) as client:
        series_ids = [series["id"] for series in client.get("/api/series?limit=1000").json()["items"]]
        for template in list_url_templates():
            durations_s = []
            for _ in range(REQUEST_COUNT):
                run_id = rng.randint(last_ids.run_id // 10, last_ids.run_id - 1)
                url = template.format(
                    run=run_id,
                    next_run=run_id + 1,
                    result=f"{run_id}-2",
                    alert=rng.randint(1, last_ids.alert_id),
                    series=rng.choice(series_ids),
                )
                started_s = time.perf_counter()
                client.get(url).raise_for_status()
                durations_s.append(time.perf_counter() - started_s)
            percentiles_s[template] = sorted(durations_s)[int(REQUEST_COUNT * 0.95) - 1]
    return percentiles_s


def measure_database(database_url: str, sizes: list[float]) -> None:
    """Print a column of timings for each of `sizes`, which are millions of results, in rising order."""
    night_counts = [int(size * 1e6 / RESULTS_PER_NIGHT) for size in sizes]
    columns = []
    with Database(database_url) as database:
        track = TimedTrack(
            database, get_behavior, workloads=WORKLOADS, targets=TARGETS, night_count=night_counts[-1] + 2
        )
        track.run_nightly(*range(1, TEMPLATE_NIGHT + 1))
        next_position = TEMPLATE_NIGHT + 1
        for night_count in night_counts:
            last_ids = extend_history(track, range(next_position, night_count + 1))
            column = time_requests(database_url, last_ids)
            column["a night's analysis"] = time_analysis(track, night_count + 1)
            columns.append(column)
            next_position = night_count + 2

    print(f"{'ms at the 95th percentile':<48}" + "".join(f"{size:>8g}M" for size in sizes))
    for title in columns[0]:
        cells = "".join(f"{1e3 * column[title]:9.0f}" for column in columns)
        print(f"{title:<48}{cells}  x{columns[-1][title] / columns[0][title]:.2f}", flush=True)


def main(arguments: list[str]) -> None:
    kinds = [argument for argument in arguments if argument in DEFAULT_SIZES] or list(DEFAULT_SIZES)
    sizes = [float(argument) for argument in arguments if argument not in DEFAULT_SIZES]
    for kind in kinds:
        print(f"== {kind}", flush=True)
        with enter_temporary_directory() as directory, contextlib.ExitStack() as stack:
            if kind == "sqlite":
                database_url = f"{directory}/tvmci.db"
            else:
                database_url = stack.enter_context(run_private_server(find_binaries())).create_database()
            measure_database(database_url, sizes or DEFAULT_SIZES[kind])


if __name__ == "__main__":
    main(sys.argv[1:])
