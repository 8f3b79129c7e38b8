import base64
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from devtools.rig import wait_until
from headtally import Counter, CountOptions, HeadtallyError
from headtally.live.batching import Batcher
from headtally.live.web.app import create_app
from headtally.live.web.server import check_exposure, open_listening_socket, serve_in_thread
from headtally.live.web.uploads import Limits
from headtally.media.images import read_image_size
from headtally.media.synthetic import draw_crowd

TOKEN = "0123456789abcdef"


@pytest.fixture
def start_service(stack, counter):
    def start(token=None, batcher=None, **limits):
        app = create_app(batcher or Batcher(counter), token, limits=Limits(**limits))
        address = stack.enter_context(serve_in_thread(app, open_listening_socket("127.0.0.1", 0)))
        return stack.enter_context(httpx.Client(base_url=address, timeout=120))

    return start


class BlockingBackend:
    """The real backend, blocked until `release` is set, with a GPU's batch size."""

    workers, batch_pixels = 1, 4 << 20

    def __init__(self, backend):
        self.backend, self.name, self.precision = backend, backend.name, backend.precision
        self.release, self.batch_sizes = threading.Event(), []

    def run(self, graph, inputs, **options):
        self.batch_sizes.append(len(inputs["image"]))
        self.release.wait(120)
        return self.backend.run(graph, inputs, **options)


def send_headers_only(client, stack, length):
    """Start a request without sending its body."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    stack.callback(connection.close)
    connection.request("POST", "/v1/count", headers={"Content-Length": str(length)})
    return connection


def test_each_of_32_clients_gets_its_own_count(start_service, counter):
    bodies = [simplejpeg.encode_jpeg(draw_crowd(128, 128, seed)) for seed in range(32)]
    expected, client = (
        [round(item.count, 2) for item in counter.count_many(bodies)],
        start_service(),
    )
    assert len(set(expected)) > 24
    with ThreadPoolExecutor(32) as pool:
        rows = list(pool.map(lambda body: client.post("/v1/count", content=body).json(), bodies))
    assert rows == [
        {"source": None, "count": count, "error": None, "warning": None} for count in expected
    ]
    assert 'headtally_requests_total{status="200"} 32' in client.get("/metrics").text


def test_warning_reaches_responses(start_service, warning_batcher, crowd_jpeg):
    client = start_service(batcher=warning_batcher)
    for path in ("/v1/count", "/v1/count?heatmap=true"):
        assert client.post(path, content=crowd_jpeg).json()["warning"] == "<b>verify</b>"
    assert client.post("/v1/count", content=b"").json()["warning"] is None


def test_form_accepts_zones_and_returns_a_heatmap(start_service, crowd_jpeg):
    zones = {"zones": [{"name": "a", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]], "area_m2": 1}]}
    client, file = start_service(), {"file": ("=<é>.jpg", crowd_jpeg)}
    row = client.post("/v1/count?heatmap=true", files=file | {"zones": json.dumps(zones)}).json()
    assert row["source"] == "=<é>.jpg"
    assert row["zones"] == row["density"] == {"a": pytest.approx(row["count"], abs=0.011)}
    assert read_image_size(base64.b64decode(row["heatmap"].partition(",")[2])) == read_image_size(
        crowd_jpeg
    )
    assert client.get("/health").json() == {"status": "ok"}
    assert "post" in client.get("/openapi.json").json()["paths"]["/v1/count"]


def test_confidence_and_points_are_per_request(start_service, counter, crowd_jpeg):
    client, options = start_service(), {"confidence": True, "points": True}
    expected = counter.count(crowd_jpeg, CountOptions(**options))
    row = client.post("/v1/count", content=crowd_jpeg, params=options).json()
    assert (row["low"], row["high"]) == pytest.approx((expected.low, expected.high), abs=0.05)
    assert np.array(row["points"]) == pytest.approx(expected.points, abs=0.2)
    assert (row["width"], row["height"]) == (320, 192)
    plain_row = client.post("/v1/count", content=crowd_jpeg).json()
    assert list(plain_row) == ["source", "count", "error", "warning"]


def test_serve_options_are_defaults_for_requests(start_command, crowd_jpeg):
    command = start_command("serve", "--port", 0, "--confidence", "--points")
    url = f"{command.address}/v1/count"
    assert {"low", "points"} < set(httpx.post(url, content=crowd_jpeg, timeout=60).json())
    row = httpx.post(url, content=crowd_jpeg, params={"points": False}, timeout=60).json()
    assert {"low", "points"} & set(row) == {"low"}
    assert command.stop() == 0


@pytest.mark.filterwarnings("error")
def test_only_the_page_and_its_assets_are_served(start_service):
    client = start_service()
    for path in ("/page/main.js", "/page/editor/editor.css", "/vendor/uPlot.iife.min.js"):
        assert "default-src 'self'" in client.get(path).headers["Content-Security-Policy"]
    for path in ("/docs", "/redoc", "/page/%2e%2e/app.py", "/page/editor"):
        assert client.get(path).status_code == 404


def test_bad_requests_get_a_row_with_the_reason(start_service, start_http_server, crowd_jpeg):
    fetched, huge = [], io.BytesIO()
    url = start_http_server(lambda request: fetched.append(request.path))
    Image.new("1", (9000, 9000)).save(huge, "PNG")
    client, form = (
        start_service(body_bytes=1 << 20),
        {"Content-Type": "multipart/form-data; boundary=a"},
    )
    for request, status, reason in [
        ({"content": b""}, 422, "empty"),
        ({"content": crowd_jpeg[:2000]}, 422, "cut short"),
        ({"json": {"url": url}}, 422, "not a JPEG"),
        ({"files": {"file": (None, url)}}, 400, "one file"),
        ({"files": [("file", crowd_jpeg), ("file", crowd_jpeg)]}, 400, "one file"),
        ({"content": crowd_jpeg, "headers": form}, 400, "form cannot be read"),
        ({"files": {"file": crowd_jpeg}, "data": {"zones": "{"}}, 422, "not valid JSON"),
        ({"content": crowd_jpeg, "params": {"heatmap": "maybe"}}, 422, "heatmap"),
        ({"content": huge.getvalue()}, 413, "64 megapixels"),
        ({"content": iter([bytes(1 << 16)] * 17)}, 413, "1 MiB"),
    ]:
        response = client.post("/v1/count", **request)
        assert (response.status_code, response.json()["count"]) == (status, None), reason
        assert reason in response.json()["error"]
    assert fetched == []


def test_oversized_body_is_rejected_unread_and_stalled_upload_times_out(
    start_service, stack, crowd_jpeg
):
    client = start_service(requests=1, upload_seconds=1)
    assert send_headers_only(client, stack, 33 << 20).getresponse().status == 413
    assert send_headers_only(client, stack, 100).getresponse().status == 408
    assert client.post("/v1/count", content=crowd_jpeg).status_code == 200


def test_overload_returns_503_and_recovers(start_service, counter, crowd_jpeg):
    backend = BlockingBackend(counter.backend)
    client = start_service(batcher=Batcher(Counter(counter.card, backend)), requests=1)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, "/v1/count", content=crowd_jpeg)
        wait_until(lambda: backend.batch_sizes)
        rejected, health = client.post("/v1/count", content=crowd_jpeg), client.get("/health")
        backend.release.set()
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
    assert (health.status_code, first.result().status_code) == (200, 200)
    assert client.post("/v1/count", content=crowd_jpeg).status_code == 200


def test_queued_images_are_batched_with_cameras_first(counter):
    backend, images = (
        BlockingBackend(counter.backend),
        [draw_crowd(64, 64, seed) for seed in range(7)],
    )
    batcher, order = Batcher(Counter(counter.card, backend)), []
    futures = [batcher.submit(images[0])]
    wait_until(lambda: backend.batch_sizes)
    futures += [batcher.submit(item, urgent=item is images[-1]) for item in images[1:]]
    for index, future in enumerate(futures):
        future.add_done_callback(lambda _, index=index: order.append(index))
    backend.release.set()
    wait_until(lambda: len(order) == 7)
    assert (backend.batch_sizes, order) == ([1, 4, 2], [0, 6, 1, 2, 3, 4, 5])
    unverified_counter = Counter(counter.card, counter.backend)
    unbatched_counts = [item.count for item in unverified_counter.count_many(images)]
    assert [future.result().count for future in futures] == pytest.approx(
        unbatched_counts, abs=0.02
    )


def test_token_is_required_except_for_the_page_and_health(start_service, crowd_jpeg):
    client, valid_headers = start_service(TOKEN), {"Authorization": f"Bearer {TOKEN}"}
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert client.post("/v1/count", content=crowd_jpeg, headers=headers).status_code == 401
        for path in ("/metrics", "/v1/cameras", "/v1/cameras/0/picture"):
            assert client.get(path, headers=headers).status_code == 401
    assert client.post("/v1/count", content=crowd_jpeg, headers=valid_headers).status_code == 200
    assert client.get("/").status_code == client.get("/health").status_code == 200


def test_only_loopback_is_served_without_a_token(start_service):
    client = start_service()
    for headers in (
        {"Host": "camera.example"},
        {"Host": "camera.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "http://camera.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.get("/v1/cameras", headers=headers).status_code == 403
    assert client.get("/v1/cameras", headers={"Host": "[::1]:8000"}).status_code == 200
    for host in ("0.0.0.0", "", "::", "192.0.2.1", "camera.example"):
        check_exposure(host, TOKEN)
        with pytest.raises(HeadtallyError, match="needs a token"):
            check_exposure(host, None)
    with pytest.raises(HeadtallyError, match="16 or more"):
        check_exposure("localhost", "short")
    with pytest.raises(HeadtallyError, match="cannot listen"):
        open_listening_socket("127.0.0.1", client.base_url.port)
