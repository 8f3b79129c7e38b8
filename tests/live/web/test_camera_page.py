"""The page of `headtally watch` in Chromium, on RTSP cameras."""

import json
import re
from datetime import datetime, timedelta, timezone

import httpx
import numpy as np
import pytest
import simplejpeg
from playwright.sync_api import expect

from devtools.rig import find_free_port, wait_until
from headtally.geometry.zones import read_zones
from headtally.history.settings import HistoryConfig, get_database_path
from headtally.history.writer import HistoryWriter

pytestmark = pytest.mark.slow

MARKUP = "=\"'<img src=x onerror=alert(1)>/.."
TOKEN = "0123456789abcdef"
TRIANGLE = [[0, 0], [1, 0], [0, 1]]


def build_camera(name, url, settings="", moved_after=0):
    return f"""
        [[cameras]]
        name = {json.dumps(name)}
        url = "{url}"
        username = "viewer"
        password = "s3cret"
        every = 0.5
        frozen_after = 0
        moved_after = {moved_after}
        {settings}
        """


def get_zone_rows(command):
    rows = command.read_messages("count", MARKUP)
    return [row for row in rows if row["count"] is not None and "zones" in row]


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_camera_is_set_up_on_its_live_picture(
    stack, start_watch, publish_camera, open_page, device
):
    url, _ = publish_camera(stack, device)
    config = f"web = {{ port = {find_free_port()}, pictures = true }}" + build_camera(MARKUP, url)
    command = start_watch(config, HEADTALLY_TOKEN=TOKEN)
    page = open_page(command.address, device)
    page.sign_in("wrong")
    expect(page.locator("#login-error")).to_have_text("That token is wrong.")
    page.sign_in(TOKEN)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.find("@age")).to_have_text("Live")
    expect(page.find("@model")).to_contain_text("hanet-lite on ")
    with page.expect_response("**/picture?*heatmap=true") as response:
        page.get_by_label("Show the heat map").check()
    assert response.value.ok

    # A half-drawn polygon survives a reload, and closes on its first corner.
    page.tap_picture((0.01, 0.2), (0.5, 0.2))
    page.find(".canvas [name=name]").fill("queue")
    page.reload()
    expect(page.find("@age")).to_have_text("Live")
    expect(page.find(".canvas [name=name]")).to_have_value("queue")
    page.tap_picture((0.5, 0.9), (0.01, 0.9), (0.01, 0.2))
    expect(page.find("@hint")).to_contain_text("Drag a corner")
    expect(page.find(".corner")).to_have_count(4)
    page.apply_shape("queue", area="20")
    expect(page.find(".shape-label")).to_have_text(re.compile(r"queue: \d+"))
    unmasked_row = wait_until(lambda: get_zone_rows(command))[-1]
    assert 0 < unmasked_row["zones"]["queue"] < unmasked_row["count"]

    # A refused polygon stays, with the error in its form.
    page.press_button("Draw mask")
    page.tap_picture((0.6, 0.01), (0.99, 0.99), (0.99, 0.01), (0.6, 0.99))
    page.apply_shape(MARKUP, "mask")
    expect(page.find(".canvas @error")).to_contain_text("crosses itself")
    expect(page.find(".canvas @error")).to_be_in_viewport()
    page.assert_fits_viewport()
    for _ in range(3):
        page.press_button("Undo corner")
    page.tap_picture((0.99, 0.01), (0.99, 0.99), (0.6, 0.99))
    page.press_button("Apply mask")
    expect(page.find(".mask .shape-label")).to_have_text(f"{MARKUP}: not counted")
    wait_until(lambda: get_zone_rows(command)[-1]["count"] < 0.8 * unmasked_row["count"])

    page.press_button("Add threshold")
    page.find("[name=threshold]").fill("0.5")
    page.find("[name=hold]").fill("0")
    page.find("[name=snapshot]").check()
    page.find("[name=on]").select_option("density")
    page.press_button("Apply threshold")
    expect(page.find("@thresholds form @error")).to_contain_text("floor area")
    page.reload()
    page.find("[name=zone]").select_option("queue")
    page.find("[name=on]").select_option("count")
    page.press_button("Apply threshold")

    # The alert is announced in another view, and after a reload, until it is dismissed.
    page.get_by_role("link", name="Image", exact=True).click()
    notification = page.locator("#notification")
    expect(notification).to_contain_text("queue: more than 0.5 people")
    page.reload()
    expect(notification).to_be_in_viewport(ratio=1)
    assert page.title().startswith("1 alert")
    page.press_button("Dismiss")
    page.get_by_role("link", name="Alerts").click()
    page.press_button("Picture")
    expect(page.locator("#snapshot img")).to_have_js_property("naturalWidth", 320)
    page.press_button("Close")
    page.assert_fits_viewport()
    page.get_by_role("link", name=MARKUP).click()
    expect(notification).to_be_hidden()

    zone_panel = page.find("[data-section=zones]")
    page.press_button("Remove", zone_panel)
    expect(zone_panel.locator("li .error")).to_contain_text("A threshold uses this zone")
    saved_path = page.save_file("zones")
    (zone,) = read_zones(saved_path)
    assert (zone.name, zone.area_m2, zone.polygon[0][0], len(zone.polygon)) == ("queue", 20, 0, 4)

    # An edit that is made while the service is down is kept, and all earlier edits persist.
    page.press_button("Edit", zone_panel)
    assert command.stop() == 0
    expect(page.locator("#offline")).to_be_in_viewport()
    expect(page.find(".reading @count")).to_have_text("\N{EN DASH}")
    expect(page.find("@age")).to_have_text(re.compile(r"Picture from \d+ s ago"))
    page.apply_shape("line")
    expect(page.find(".canvas @error")).to_have_text("The service does not respond.")
    command = start_watch(config, HEADTALLY_TOKEN=TOKEN)
    expect(page.locator("#offline")).to_be_hidden()
    page.press_button("Apply zone")
    expect(page.find("@thresholds li @name")).to_have_text("line: more than 0.5 people")
    page.open_file("zones", saved_path.read_bytes())
    expect(page.find(".shape-label")).to_contain_text(["line: ", "queue: ", "not counted"])
    wait_until(lambda: set(command.get_last_row(MARKUP).get("zones", ())) == {"line", "queue"})
    assert "s3cret" not in page.content()


def store_history(config_path, camera_name):
    """Store an hour of counts of 40 that ends three days ago, with one count of 9000."""
    start = datetime.now(timezone.utc) - timedelta(days=3, hours=1)
    with HistoryWriter(get_database_path(config_path, HistoryConfig()), HistoryConfig()) as writer:
        for index in range(360):
            row_time = (start + timedelta(seconds=10 * index)).isoformat()
            count = 9000.0 if index == 100 else 40.0
            writer.add_row({"time": row_time, "source": camera_name, "count": count, "error": None})
        assert writer.flush()
    return start + timedelta(seconds=1000)


def test_overview_distinguishes_crowds_from_faults_and_charts_history(
    stack, start_watch, publish_camera, open_page, tmp_path
):
    peak_time = store_history(tmp_path / "cameras.toml", "hall")
    zones = [{"name": "__proto__", "polygon": TRIANGLE, "area_m2": 9}]
    (tmp_path / "zones.json").write_text(json.dumps({"zones": zones}))
    (hall_url, _), (gate_url, gate_stream) = (publish_camera(stack, n) for n in ("hall", "gate"))
    hall_settings = 'zones = "zones.json"\nalerts = [{ name = "Full", above = 1, hold = 0 }]'
    command = start_watch(
        "confidence = true\nweb = { port = 0, pictures = true }"
        + build_camera("hall", hall_url, hall_settings)
        + build_camera("gate", gate_url, "fault_hold = 0")
    )
    pages = [open_page(command.address, device) for device in ("desktop", "phone")]
    expect(pages[0].find(".card @age").last).to_have_text("Live")
    gate_stream.kill()

    for page in pages:
        hall, gate = page.find(".card").first, page.find(".card").last
        expect(page.find(".card @status")).to_have_text(["Crowded", "Camera fault"])
        expect(hall.locator(".firing-list")).to_contain_text("Full")
        expect(hall.locator(".reading")).to_contain_text(re.compile(r"likely \d+.\d+"))
        expect(hall.locator(".zones")).to_have_text(re.compile(r"__proto__likely .*/m²\d+"))
        expect(gate.locator(".fault strong")).to_have_text("No picture from the camera")
        expect(gate.locator(".count")).to_have_text("\N{EN DASH}")
        expect(page.find("@peopleLabel")).to_contain_text("1 of 2 cameras")
        gate.scroll_into_view_if_needed()
        expect(gate.locator(".age")).to_have_text(re.compile(r"Picture from \d+ s ago"))
        expect(page.locator("title")).to_have_js_property("text", "1 alert · 1 fault · headtally")
        page.assert_fits_viewport()

        summary = page.find(".card @summary").first
        page.get_by_label("Week").check()
        expect(summary).to_contain_text("peak 9,000")
        page.get_by_label("Hour", exact=True).check()
        expect(summary).not_to_contain_text("peak 9,000")
        page.get_by_label("A day in the past").fill(peak_time.date().isoformat())
        expect(summary).to_contain_text("peak 9,000")
        expect(page.find(".card @message").last).to_have_text("No counts in this period")

    # The tooltip gives the time and the value under the cursor. Downtime is not a zero.
    page, plot = pages[0], pages[0].find(".u-over").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    peak_fraction = (peak_time.hour + peak_time.minute / 60) / 24
    for fraction, expected in [
        (peak_fraction + (0.007 if peak_fraction < 0.5 else -0.007), "40"),
        ((peak_fraction + 0.5) % 1 * 0.9 + 0.05, "\N{EN DASH}"),
    ]:
        page.mouse.move(box["x"] + fraction * box["width"], box["y"] + 20)
        expect(page.find("@tooltipLines @value").first).to_have_text(expected)
    expect(page.find("@tooltipTime").first).to_contain_text(f"{peak_time:%b} {peak_time.day}, ")


def test_turned_camera_is_accepted_and_failing_sink_is_shown(
    start_watch, open_page, start_http_server, crowd_image
):
    frames = [simplejpeg.encode_jpeg(np.roll(crowd_image, shift, (0, 1))) for shift in (70, 0)]
    url = start_http_server(lambda r: r.send_reply(200, frames[-1], Content_Length=len(frames[-1])))
    webhook_url = start_http_server(lambda request: request.send_reply(503))
    command = start_watch(
        f'web = {{ port = 0 }}\nwebhook = {{ url = "{webhook_url}" }}\njsonl = {{}}'
        + build_camera("a", url, "fault_hold = 0", moved_after=0.5)
    )
    page = open_page(f"{command.address}/#/camera?name=a", "phone")
    wait_until(lambda: len(command.read_messages("count", "a")) > 8)
    frames.pop()
    expect(page.find("@faultTitle")).to_have_text("The camera was turned")
    expect(page.locator("#notification")).to_contain_text("Camera fault: a")
    expect(page.locator("#problems")).to_contain_text("not reaching the webhook")
    page.press_button("Accept the new view")
    expect(page.find(".summary @status")).to_have_text("Counting")
    expect(page.locator("#notification")).to_contain_text("since cleared")


def test_concurrent_edits_are_merged_and_other_sites_are_refused(
    stack, start_watch, publish_camera, open_page, browser, start_http_server
):
    url, _ = publish_camera(stack, "shared")
    command = start_watch("web = { port = 0 }" + build_camera("a", url))
    setup_url = f"{command.address}/v1/setup?camera=a"
    page = open_page(f"{command.address}/#/camera?name=a")
    expect(page.find("@picturesOff")).to_be_visible()

    def edit_first(route):
        """Let another client's edit land between this page's read and its write."""
        if route.request.method == "PATCH" and not httpx.get(setup_url).json()["zones"]:
            httpx.patch(setup_url, json={"zones": [{"name": "theirs", "polygon": TRIANGLE}]})
        route.continue_()

    page.route("**/v1/setup?*", edit_first)
    page.tap_picture((0.6, 0.6), (0.9, 0.6), (0.9, 0.9), (0.6, 0.6))
    page.tap_picture((0.75, 0.5))  # on a closed polygon, this splits the nearest edge
    page.mouse.move(*page.get_position(0.9, 0.9))
    page.mouse.down()
    page.mouse.move(*page.get_position(0.8, 0.95), steps=3)
    page.mouse.up()
    page.apply_shape("mine")
    expect(page.find("[data-section=zones] li @name")).to_have_text(["theirs", "mine"])
    setup = httpx.get(setup_url).json()
    expected_polygon = [[0.6, 0.6], [0.75, 0.5], [0.9, 0.6], [0.8, 0.95]]
    assert setup["zones"][1]["polygon"] == [pytest.approx(c, abs=0.01) for c in expected_polygon]

    other_page = stack.enter_context(browser.new_context()).new_page()
    other_page.goto(
        start_http_server(lambda r: r.send_reply(200, b"<p>", Content_Type="text/html"))
    )
    send_request = "([url, options]) => fetch(url, options).then((r) => r.status, () => 'blocked')"
    removal = {"method": "PATCH", "body": '{"zones": []}'}
    assert other_page.evaluate(send_request, [setup_url, removal]) == "blocked"
    with other_page.expect_response("**/accept-view*") as response:
        accept_url = setup_url.replace("setup", "setup/accept-view")
        other_page.evaluate(send_request, [accept_url, {"method": "POST", "mode": "no-cors"}])
    assert response.value.status == 403
    # After DNS rebinding, another site's name resolves to the service.
    other_page.goto(command.address.replace("127.0.0.1", "other.test") + "/health")
    assert other_page.evaluate(send_request, ["/v1/setup?camera=a", removal]) == 403
    assert httpx.get(setup_url).json() == setup
