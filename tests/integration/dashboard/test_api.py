"""Every view, on SQLite and PostgreSQL."""

import csv
import html
import io
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.dashboard import TOKEN, create_dashboard_client
from tests.support.history import JobBehavior, SimulatedTrack
from tests.support.stored_runs import PROJECT, WORKER, create_test_job, finish_job, save_batch, start_run
from tvmci_worker.node.worker_status import RunningTask, WorkerDetails, WorkerStatus
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.status import Status

AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
SPECIAL_NAME = "=1+1 <script>alert(1)</script> %_"
MAX_URLS_PER_PATTERN = 3


def get_behavior(night, workload, target, request):
    return JobBehavior(
        status="crash" if workload == SPECIAL_NAME and night >= 3 else "pass",
        cause=f"<b>{SPECIAL_NAME}",
        latency=2 if workload == "b" and night >= 2 else 1,
        machine_slowdown=night,
    )


@pytest.fixture
def client(database):
    SimulatedTrack(database, get_behavior, [SPECIAL_NAME, "b", "c"], ["llvm", "cuda"]).run_nightly(1, 3, 2, 4)
    return create_dashboard_client(database)


def get_json(client, path, **query):
    return client.get(f"/api{path}", params=query).json()


def get_url_pattern(url):
    return re.sub(r"\d+", "0", url)


def crawl_links(client):
    """Follow a few links of each pattern from the front page, and return the responses by URL."""
    pending_urls = ["/"]
    responses = {}
    pattern_counts = Counter()
    while pending_urls:
        url = pending_urls.pop()
        pattern = get_url_pattern(url)
        if url in responses or pattern_counts[pattern] >= MAX_URLS_PER_PATTERN:
            continue
        pattern_counts[pattern] += 1
        response = client.get(url)
        assert response.status_code == 200, (url, response.text)
        responses[url] = response
        pending_urls += map(html.unescape, re.findall(r'(?:href|src)="(/[^"]*)"', response.text))
    return responses


def test_every_link_works_and_names_are_escaped(client):
    responses = crawl_links(client)
    assert {get_url_pattern(url.partition("?")[0]) for url in responses} >= {
        "/alerts/0",
        "/series/0",
        "/results/0-0",
        "/runs/0/causes",
        "/api/runs/0/operators.csv",
        "/api/workers",
        "/badge.svg",
    }
    for response in responses.values():
        assert "default-src 'self'" in response.headers["content-security-policy"]
    pages = "".join(
        response.text for response in responses.values() if "html" in response.headers["content-type"]
    )
    assert "&lt;script&gt;alert" in pages
    assert "<script>alert" not in pages
    assert "<b>=1" not in pages
    csv_files = [response.text for url, response in responses.items() if ".csv" in url]
    cells = [cell for text in csv_files for row in csv.reader(io.StringIO(text)) for cell in row]
    assert f"'{SPECIAL_NAME}" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_an_empty_database_says_how_to_begin(database):
    responses = crawl_links(create_dashboard_client(database))
    for url in ("/", "/series", "/nights", "/alerts"):
        assert "tvmci nightly" in responses[url].text
    assert "tvmci run" in responses["/matrix"].text
    assert "no nights" in responses["/badge.svg"].text


def test_alerts_and_results_are_filtered(client):
    assert [alert["kind"] for alert in get_json(client, "/alerts", q="%_")["items"]] == ["broke"]
    assert get_json(client, "/alerts", kind="slower", state="active")["total"] == 1
    assert get_json(client, "/alerts", offset=9)["total"] == 2

    run_id = get_json(client, "/nights")["rows"]["items"][0]["run"]
    assert get_json(client, "/runs/last")["run"]["id"] == run_id
    failing_rows = get_json(client, f"/runs/{run_id}", status="failing")["rows"]["items"]
    assert [row["workload"] for row in failing_rows] == [SPECIAL_NAME]
    [cause] = get_json(client, f"/runs/{run_id}/causes")["rows"]["items"]
    assert cause["jobs"] == 2
    assert get_json(client, f"/runs/{run_id}/results", cause=cause["cause"], target="cuda")["total"] == 1
    assert get_json(client, f"/runs/{run_id}/operators")["summary"]["cuda"] == {
        "all": 1,
        "some": 1,
        "none": 1,
    }
    assert client.get("/api/runs/last/causes.csv?q=nothing").text.startswith("cause,status,")


def test_series_are_searched_and_paged(client):
    assert get_json(client, "/series", q="CUDA")["total"] == 3
    first_page = get_json(client, "/series", limit=4)
    second_page = client.get(first_page["next"]).json()
    assert second_page["next"] is None
    all_series = first_page["items"] + second_page["items"]
    assert len(all_series) == 6
    assert len({series["id"] for series in all_series}) == 6

    [series_id] = [
        series["id"] for series in all_series if (series["workload"], series["target"]) == ("b", "llvm")
    ]
    points = get_json(client, f"/series/{series_id}")["rows"]["items"]
    assert [point["position"] for point in points] == [1, 2, 3, 4]
    older_url = get_json(client, f"/series/{series_id}", limit=3)["rows"]["next"]
    assert [point["position"] for point in client.get(older_url).json()["rows"]["items"]] == [1]
    assert "/api/series/{series}" in client.get("/openapi.json").json()["paths"]


def test_paired_verdicts_are_separate_from_unpaired_differences(client):
    fourth, third, second, _ = (night["run"] for night in get_json(client, "/nights")["rows"]["items"])
    adjacent_row, _ = get_json(client, "/compare", base=third, head=fourth, q="b")["rows"]["items"]
    assert adjacent_row["paired"]["verdict"] == "same"
    assert adjacent_row["unpaired_ratio"] == pytest.approx(4 / 3)
    distant_row, _ = get_json(client, "/compare", base=second, head=fourth, q="b")["rows"]["items"]
    assert distant_row["paired"] is None
    assert distant_row["unpaired_ratio"] == pytest.approx(2)


def test_tests_that_need_attention_come_before_the_slowest(database):
    statuses_by_run = [
        {"slow": "pass", "gone": "pass", "skipped": "pass", "flaky": "flaky", "failing": "pass"},
        {"slow": "pass", "skipped": "skipped", "flaky": "pass", "failing": "fail"},
    ]
    for statuses in statuses_by_run:
        jobs = {
            name: create_test_job(number, f"t.py::{name}") for number, name in enumerate(statuses, start=1)
        }
        with start_run(database, jobs.values(), project=PROJECT) as writer:
            for name, job in jobs.items():
                cause = "cause" if statuses[name] == "fail" else None
                phases_s = {"run": 5.0 if name == "slow" else 0.25}
                save_batch(
                    writer,
                    finish_job(writer, job, status=Status(statuses[name]), cause=cause, phases_s=phases_s),
                )
    client = create_dashboard_client(database)

    response = get_json(client, "/runs/2/tests")
    assert [(row["test"], row["stopped"]) for row in response["rows"]["items"]] == [
        ("t.py::failing", None),
        ("t.py::skipped", "newly skipped"),
        ("t.py::gone", "gone"),
        ("t.py::flaky", None),
        ("t.py::slow", None),
    ]
    assert response["counts"] == {"failing": 1, "stopped": 2, "flaky": 1, "slow": 1, "skipped": 1}
    assert [client.get(url).url.path for url in ("/tests", "/runs/2")] == ["/runs/2/tests"] * 2


def test_workers_come_from_the_head_or_else_from_the_database(client, database):
    task = RunningTask(run_id=1, description="build b", elapsed_s=2.0)
    details = WorkerDetails(
        inventory=WORKER, slot_count=2, quarantine_reason=None, waiting_count=0, tasks=[task]
    )
    statuses = [WorkerStatus(name="live", ip="192.0.2.1", details=details)]
    head = SimpleNamespace(address="the head", list_workers=lambda timeout_s: statuses)
    client_with_head = create_dashboard_client(database, head)
    assert [worker["state"] for worker in get_json(client_with_head, "/workers")["workers"]] == ["busy"]
    assert "build b, 2.0 s" in client_with_head.get("/workers").text

    def fail_to_list(timeout_s):
        raise InfrastructureError("no answer")

    head.list_workers = fail_to_list
    response = get_json(client_with_head, "/workers")
    assert response["problem"] == "no answer"
    assert [worker["name"] for worker in response["workers"]] == ["w"]


def test_a_mark_needs_the_token_and_a_web_link(client):
    url = "/api/alerts/1/mark"
    body = {"mark": "expected", "note": "a\0b", "link": "https://example.org/1"}
    assert "2 open" in client.get("/badge.svg").text
    for headers in ({}, {"Authorization": "Bearer other"}, {"Cookie": f"token={TOKEN}"}):
        assert client.put(url, json=body, headers=headers).status_code == 401
    assert (
        client.put(url, json={**body, "link": "javascript:alert(1)"}, headers=AUTHORIZATION).status_code
        == 400
    )
    assert client.put(url, json={**body, "note": "x" * 99_999}, headers=AUTHORIZATION).status_code == 413
    assert client.put("/api/alerts/99/mark", json=body, headers=AUTHORIZATION).status_code == 404

    assert client.put(url, json=body, headers=AUTHORIZATION).json()["state"] == "expected"
    assert "1 open" in client.get("/badge.svg").text
    unmarked_alert = client.put(url, json={"mark": None}, headers=AUTHORIZATION).json()
    assert unmarked_alert["state"] == "open"
    assert unmarked_alert["link"] == body["link"]


def test_other_sites_can_neither_write_nor_read(database):
    client = create_dashboard_client(database)
    preflight = client.options("/api/alerts/1/mark", headers={"Origin": "https://example.org"})
    assert "access-control-allow-origin" not in preflight.headers
    assert client.get("/", headers={"Host": "example.org"}).status_code == 421


def test_an_outage_does_not_reveal_where_the_database_is(database, monkeypatch):
    def refuse_transaction(**options):
        raise InfrastructureError(f"the database {database.name} is away")

    monkeypatch.setattr(database, "transaction", refuse_transaction)
    for url in ("/runs", "/api/runs"):
        response = create_dashboard_client(database).get(url)
        assert response.status_code == 503
        assert database.name not in response.text


def test_a_wrong_url_gets_the_same_status_as_a_page_and_as_json(client):
    expected_status_codes = {
        "/runs/999": 404,
        "/runs/x": 404,
        "/runs/last?status=failed": 400,
        "/results/1-999": 404,
        "/results/x": 422,
        "/series/1": 404,
        "/series?q=%00": 200,
        f"/alerts/{10**30}": 422,
        "/alerts?limit=0": 422,
        "/alerts?state=x": 422,
        "/alerts?kind=x": 422,
        "/alerts?track=x": 404,
        "/alerts?path=1": 200,
        "/compare?base=1&head=1": 400,
        "/nights?track=x": 404,
    }
    for prefix in ("", "/api"):
        assert {
            url: client.get(prefix + url).status_code for url in expected_status_codes
        } == expected_status_codes
