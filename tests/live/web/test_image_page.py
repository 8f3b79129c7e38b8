"""Counting of an uploaded image in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from devtools.rig import wait_until
from headtally.geometry.zones import read_zones
from headtally.live.web.app import create_app
from headtally.live.web.server import open_listening_socket, serve_in_thread

pytestmark = pytest.mark.slow

MARKUP = "=\"'<img src=x onerror=alert(1)>"
DROP_SCRIPT = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_image_is_counted_and_its_zones_are_never_lost(
    stack, open_page, warning_batcher, counter, crowd_jpeg, device
):
    server = serve_in_thread(create_app(warning_batcher), open_listening_socket("127.0.0.1", 0))
    page = open_page(stack.enter_context(server), device)
    expect(page.find("@choose")).to_be_visible()
    page.evaluate(DROP_SCRIPT, [MARKUP, list(crowd_jpeg)])
    count, total = counter.count(crowd_jpeg).count, page.find(".reading @count")
    expect(page.find("@warning")).to_have_text("<b>verify</b>")
    expect(page.find("@source")).to_have_text(MARKUP)
    expect(page.find("@image")).to_have_js_property("naturalWidth", 320)
    assert int(total.inner_text()) == pytest.approx(count, abs=0.6)

    # Both zones are drawn while the recounts are blocked.
    blocked_routes = []
    page.route("**/v1/count?*", lambda route: blocked_routes.append(route))
    low, high = 0.01, 0.99  # close enough to snap to the border
    page.tap_picture((low, low), (0.4, low), (0.6, high), (low, high))
    page.apply_shape(MARKUP, area="20")
    expect(page.locator("#progress")).to_have_text("Counting…")
    expect(page.locator("#progress")).to_be_in_viewport(ratio=1)
    expect(page.find(".corner")).to_have_count(0)
    page.tap_picture((0.403, low), (high, low), (high, high), (0.597, high))
    page.apply_shape(MARKUP)
    expect(page.find(".canvas @error")).to_contain_text("Two zones are called")
    page.apply_shape("constructor")
    expect(page.find(".shape-label").last).to_have_text("constructor: \N{EN DASH}")
    # Playwright runs route handlers only during its own calls.
    wait_until(lambda: page.title() and len(blocked_routes) == 2)
    for route in reversed(blocked_routes):
        route.continue_()
    page.unroute("**/v1/count?*")
    expect(page.locator("#progress")).to_be_hidden()
    zone_counts = page.find(".rows @count").all_inner_texts()
    assert sum(map(int, zone_counts)) == pytest.approx(count, abs=1.1)
    page.assert_fits_viewport()

    page.get_by_label("Mark each head").check()
    page.get_by_label("Confidence interval").check()
    expect(page.find("@interval")).to_contain_text("90% interval")
    expect(page.find(".rows @details").first).to_have_text(re.compile(r"likely \d+.\d+ · .*/m²"))
    assert page.find("@heads").get_attribute("d").count("M") == round(count)

    page.reload()
    expect(page.find(".rows @name")).to_have_text([MARKUP, "constructor"])
    saved_path = page.save_file("zones")
    left, right = read_zones(saved_path)
    assert (left.name, left.area_m2, left.polygon[0]) == (MARKUP, 20, (0, 0))
    assert left.polygon[1:3] == right.polygon[::3]
    for remaining_count in (1, 0):
        page.press_button("Remove", page.find(".rows li").first)
        expect(page.find(".rows li")).to_have_count(remaining_count)
    page.open_file("zones", {"zones": [{"name": "a", "polygon": [[0, 0], [640, 0], [0, 480]]}]})
    expect(page.find("[data-section=zones] > @error")).to_contain_text("fractions from 0 to 1")
    page.open_file("zones", b"\xef\xbb\xbf" + saved_path.read_bytes())
    expect(page.find(".rows @name")).to_have_text([MARKUP, "constructor"])

    page.find("@imageFile").set_input_files(
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": crowd_jpeg[:900]}
    )
    expect(page.find("@imageError")).to_contain_text("cut short")
    expect(total).to_have_text("\N{EN DASH}")
