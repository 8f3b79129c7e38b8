import json
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from devtools.rig import (
    encode_clip,
    find_free_port,
    find_program,
    generate_panning_frames,
    publish_clip,
    start_rtsp_server,
)

DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True},
}
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    # No name resolves, except one that stands for another site and points to loopback.
    "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_program("chromium"), args=BROWSER_FLAGS)


@pytest.fixture
def open_page(browser, stack):
    """Open an address on one of `DEVICES`, and check the page's invariants after the test."""
    pages, violations = [], []

    def open_page(address, device="desktop"):
        page = ApplicationPage(
            stack.enter_context(
                browser.new_context(timezone_id="UTC", **DEVICES[device])
            ).new_page()
        )
        allowed_prefixes = (address.partition("/#")[0], "data:", "blob:")
        page.set_default_timeout(60_000)
        page.on("request", lambda r: r.url.startswith(allowed_prefixes) or violations.append(r.url))
        page.on("pageerror", lambda error: violations.append(error))
        page.on("console", lambda m: "Security Policy" in m.text and violations.append(m.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    assert violations == []
    for page in pages:
        assert page.locator("img[src=x]").count() == 0, "a name was interpreted as HTML"


class ApplicationPage:
    """A Playwright page, with the user's actions on headtally's page."""

    def __init__(self, page):
        self._page = page

    def __getattr__(self, name):
        return getattr(self._page, name)

    def find(self, selector):
        """Locate in the current view. `@name` stands for `[data-part=name]`."""
        view = self.locator("main > section:visible")
        return view.locator(re.sub(r"@(\w+)", r"[data-part=\1]", selector))

    def press_button(self, name, within=None):
        (within or self).get_by_role("button", name=name, exact=True).click()

    def sign_in(self, token):
        self.fill("#token", token)
        self.press_button("Sign in")

    def get_position(self, x, y):
        self.find("@surface").scroll_into_view_if_needed()
        box = self.find("@surface").bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def tap_picture(self, *corners):
        self.find("@surface").evaluate("node => node.scrollIntoView({ block: 'center' })")
        has_touch = self.evaluate("navigator.maxTouchPoints > 0")
        for corner in corners:
            (self.touchscreen.tap if has_touch else self.mouse.click)(*self.get_position(*corner))

    def apply_shape(self, name, noun="zone", area=None):
        self.find(".canvas [name=name]").fill(name)
        if area is not None:
            self.find(".canvas [name=area]").fill(area)
        self.press_button(f"Apply {noun}")

    def open_file(self, section, content):
        buffer = content if isinstance(content, bytes) else json.dumps(content).encode()
        file = {"name": "zones.json", "mimeType": "application/json", "buffer": buffer}
        self.find(f"[data-section={section}] @file").set_input_files(file)

    def save_file(self, section):
        with self.expect_download() as download:
            self.press_button("Save file", self.find(f"[data-section={section}]"))
        return download.value.path()

    def assert_fits_viewport(self):
        assert self.evaluate("document.documentElement.scrollWidth") <= self.viewport_size["width"]


@pytest.fixture(scope="module")
def publish_camera(tmp_path_factory, crowd_image):
    """`publish_camera(stack, path)` streams a crowd over RTSP, and returns its URL and process."""
    directory, port = tmp_path_factory.mktemp("rtsp"), find_free_port()
    clip = encode_clip(
        directory / "crowd.mp4", generate_panning_frames(crowd_image, 10), 5, "-g", 2
    )

    def publish_camera(stack: ExitStack, path):
        url = f"rtsp://127.0.0.1:{port}/{path}"
        return url, stack.enter_context(publish_clip(clip, url))

    with start_rtsp_server(directory, port, ("viewer", "s3cret")):
        yield publish_camera
