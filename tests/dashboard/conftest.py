import os
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.project import PATIENCE, eventually


@pytest.fixture(autouse=True)
def no_ambient_token(monkeypatch):
    monkeypatch.delenv("DUTO_DASHBOARD_TOKEN", raising=False)


@pytest.fixture
def reach():
    """Gives a client for the dashboard of a command, once it listens."""
    clients = []

    def connect(command):
        def link():
            assert command.poll() is None, command.log
            return re.search(r"The dashboard is at (\S+)", command.log)

        clients.append(httpx.Client(base_url=eventually(link)[1], timeout=60, trust_env=False))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


# Not for the session: Playwright keeps an event loop running, which would break `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    if (binary := shutil.which("chromium")) is None:
        missing = "Chromium is not installed: apt-get install chromium"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=binary)
        yield launched
        launched.close()


@pytest.fixture
def new_page(browser):
    """Gives pages. A script error or a breach of the Content-Security-Policy fails the test."""
    pages, faults = [], []

    def make(**options):
        pages.append(page := browser.new_page(**options))
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        return page

    yield make
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture
def visit(reach, new_page):
    """Gives a page that is open on a new dashboard of the project."""

    def open_page(project, view="", *arguments, **options):
        page, client = new_page(**options), reach(project.spawn("dashboard", "0", *arguments))
        page.goto(f"{client.base_url}#/{view}")
        return page

    return open_page
