"""The report's page in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from devtools.rig import find_program
from headtally.history.records import CameraRecord, Threshold
from tests.history.rows import DAY, HOUR, START, build_event, build_row, store_rows

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)>"
OFFLINE_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
TICKS_SCRIPT = """() => selectTicks(JSON.parse(document.querySelector('.chart script').text), 400)
    .map((tick) => tick.label)"""
OVERFLOW_SCRIPT = """() => [document.documentElement, ...document.querySelectorAll('.card')]
    .filter((element) => element.scrollWidth > element.clientWidth).length"""


def test_page_draws_offline_on_a_desktop_a_phone_and_paper(path, tmp_path, run_report):
    seconds = [second for second in range(0, 3 * DAY, 600) if not DAY <= second < 2 * DAY]
    rows = [
        build_row(START + s, 42 if s == HOUR else 7, MARKUP, zones={MARKUP: 3}) for s in seconds
    ]
    camera = CameraRecord(MARKUP, 600, (), [Threshold(MARKUP, above=10)])
    store_rows(path, rows, [camera], [build_event(START + HOUR, "firing", MARKUP, MARKUP)])
    run_report(path, "--title", MARKUP, time_zone="Asia/Tokyo")
    url, requested, errors = (tmp_path / "report" / "index.html").as_uri(), [], []
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=find_program("chromium"), args=OFFLINE_FLAGS
        )
        page = browser.new_page(timezone_id="America/Chicago")
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url)
        expect(page.locator("h1")).to_have_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("canvas")).to_have_count(3)
        expect(page.locator(".tiles")).to_contain_text("Mon 2 Mar 2026, 10:00")
        expect(page.locator(".thresholds")).to_contain_text("10 min")
        expect(page.locator(".alerts")).to_contain_text("not cleared")

        chart, readout = page.locator(".u-over").first, page.locator("output").first
        chart.hover()  # the middle is the day without counts
        expect(readout).to_contain_text("no counts")
        chart.hover(position={"x": 2, "y": 50})
        expect(readout).to_contain_text("09:00:00: average 7.0, peak 7.0")

        ticks = page.evaluate(TICKS_SCRIPT)
        assert ticks[:3] == ["12:00", "3 Mar", "12:00"]

        assert page.pdf(format="A4").startswith(b"%PDF")
        page.set_viewport_size({"width": 390, "height": 800})
        expect(page.locator("canvas").first).to_have_css("width", "340px")
        assert page.evaluate(OVERFLOW_SCRIPT) == 0
    assert (requested, errors) == ([url], [])
