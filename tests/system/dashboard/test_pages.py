"""`tvmci serve`, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page, read_dashboard_url
from tests.support.history import JobBehavior, SimulatedTrack
from tvmci.analysis.night_context import ComparisonRequest
from tvmci.store.database import Database

SPECIAL_NAME = "<img src=x onerror=alert(1)>" + "x" * 80
PHONE_WIDTH = 360
MAX_TAB_COUNT = 80

expect.set_options(timeout=30_000)


def get_behavior(night, workload, target, request):
    status = "mismatch" if workload == SPECIAL_NAME and night > 8 else "pass"
    return JobBehavior(status, cause=SPECIAL_NAME, latency=1.1 if night > 5 else 1)


@pytest.fixture
def track(tvmci):
    with Database(None) as database:
        track = SimulatedTrack(database, get_behavior, ["conv", SPECIAL_NAME], ["llvm", "cuda"])
        track.run_nightly(*range(1, 11))
        yield track


@pytest.fixture
def page(tvmci, track):
    url = read_dashboard_url(tvmci.start_process("serve", "--port=0"))
    with open_page(base_url=url) as page:
        yield page


def focus_by_keyboard(page, locator):
    for _ in range(MAX_TAB_COUNT):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"the Tab key does not reach {locator}")


def get_background_color(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_an_alert_is_marked_by_keyboard_alone(page, private_home):
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("2 alerts need somebody")
    focus_by_keyboard(page, page.get_by_role("link", name="2 jobs broke"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name=SPECIAL_NAME).first).to_be_visible()

    focus_by_keyboard(page, page.get_by_label("Unmarked"))
    page.keyboard.press("ArrowDown")
    for text in (SPECIAL_NAME, "https://example.org/1", "wrong\n"):  # the note, the link and the token
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    expect(page.get_by_role("alert")).to_contain_text("not this dashboard's token")

    page.keyboard.press("Control+A")
    page.keyboard.type((private_home / "dashboard-token").read_text())
    expect(page.locator("blockquote")).to_have_text(SPECIAL_NAME)
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("1 alert needs somebody")


def test_the_chart_zooms_into_its_url_and_leads_to_results(page):
    page.goto("/series")
    page.keyboard.type("/conv\n")
    expect(page).to_have_url(re.compile(r"/series\?q=conv$"))
    page.get_by_role("link", name="conv").first.click()
    page.get_by_role("link", name="Paired trend").click()
    expect(page).to_have_url(re.compile("metric=paired"))
    expect(page.locator(".flag")).to_have_text("slower")
    page.wait_for_load_state()

    page.locator(".night").nth(3).drag_to(page.locator(".night").nth(6))
    expect(page).to_have_url(re.compile("metric=paired&first=4&last=7"))
    expect(page.locator(".night")).to_have_count(4)
    page.wait_for_load_state()

    focus_by_keyboard(page, page.locator(".night").last)
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#readout")).to_contain_text("slower: +10.0%")
    page.keyboard.press("Enter")
    expect(page.locator(".command code").first).to_contain_text("-k '=conv'")


def test_the_page_of_a_running_run_refreshes_itself(page, track):
    run = track.store_run(ComparisonRequest(base_position=None), [(1, "a")])
    with run.writer:
        page.goto("/workers")
        page.get_by_role("link", name=re.compile(rf"Run\s{run.writer.run_id}")).click()
        expect(page.locator("td .badge", has_text="pending")).to_have_count(4)
        run.save_results(slice(3))
        expect(page.locator("#run")).to_contain_text("3 of 4")
        run.save_results()
    expect(page.get_by_role("heading", level=1)).to_contain_text("finished")


def test_pages_fit_a_phone_and_the_theme_is_kept(page):
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
    series_id = page.request.get("/api/series").json()["items"][0]["id"]
    urls = [
        "/",
        "/alerts",
        "/alerts/2",
        "/matrix",
        "/runs",
        "/runs/last/causes",
        "/runs/1/operators",
        "/nights",
        "/compare?base=1&head=2",
        "/results/2-4",
        "/workers",
        f"/series/{series_id}",
    ]
    for url in urls:
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH, url

    light_color = get_background_color(page)
    page.emulate_media(color_scheme="dark")
    assert get_background_color(page) != light_color
    page.get_by_label("light and dark").click()
    page.reload()
    assert get_background_color(page) == light_color
