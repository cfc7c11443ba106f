import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support import pipeline_config, running
from tests.support.real_servers import skip_unavailable

TIMEOUT_MS = 45_000
# Chromium logs every 4xx, and the console triggers some by design, such as the 401 before signing in.
EXPECTED_ERROR_PATTERN = re.compile(r"the server responded with a status of 4\d\d")


@pytest.fixture
async def edge_only(tmp_path, upstream):
    """An edge with no stages, for tests that write the log themselves."""
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream), stages=()) as gateway:
        yield gateway


@pytest.fixture
async def page():
    """A page in real Chromium. A script error, a CSP violation or a request to another host fails the test."""
    chromium = (
        shutil.which("chromium") or shutil.which("chromium-browser") or skip_unavailable("Chromium is not on PATH")
    )
    errors = []

    def record_message(message):
        if message.type == "error" and not EXPECTED_ERROR_PATTERN.search(message.text):
            errors.append(message.text)

    def record_request(request):
        if not re.match(r"(blob:)?http://127\.0\.0\.1:", request.url):
            errors.append(request.url)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        browser_page = await browser.new_page()
        browser_page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        browser_page.on("pageerror", lambda error: errors.append(error.stack))
        browser_page.on("console", record_message)
        browser_page.on("request", record_request)
        yield browser_page
        await browser.close()
    assert errors == []
