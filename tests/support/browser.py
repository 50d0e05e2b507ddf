"""Opens the dashboard in Debian's chromium."""

import contextlib
import re
import shutil

from playwright.sync_api import sync_playwright

from tests.support.dependencies import report_missing

_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def open_page(**options):
    """Yield a page with Playwright's `options`.

    The test fails on a script's error, and on anything that the content security policy blocks.
    """
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        report_missing("chromium")
    errors = []

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=[_ONLY_LOOPBACK])
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_policy_violation)
        yield page
        assert not errors


def read_dashboard_url(process):
    """Read the stderr of a tvmci `process` until it announces its dashboard, and return the URL."""
    for line in process.stderr:
        if match := re.search(r"http://\S+", line):
            return match[0]
    raise AssertionError("tvmci ended without announcing a dashboard")
