"""The routes that `headtally watch` adds to the service."""

import json

import httpx
import pytest

from devtools.rig import wait_until
from headtally.history.queries import query_series
from headtally.history.settings import HistoryConfig, get_database_path
from headtally.media.images import read_image_size

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"
ZONE = {"name": "left", "polygon": [[0, 0], [1, 0], [0, 1]]}


def test_history_and_setup_routes(stack, start_watch, start_http_server, crowd_jpeg, tmp_path):
    headers = {"Content_Length": str(len(crowd_jpeg))}
    url = start_http_server(lambda request: request.send_reply(200, crowd_jpeg, **headers))
    command = start_watch(
        f"""
        web = {{ port = 0, pictures = true }}
        cameras = [{{ name = "a/b", url = "{url}", every = 0.2, frozen_after = 0 }}]
        """,
        HEADTALLY_TOKEN=TOKEN,
    )
    client = stack.enter_context(
        httpx.Client(base_url=command.address, params={"camera": "a/b"}, timeout=60)
    )
    routes = [
        (method, path.replace("{index}", "0"))
        for path, methods in client.get("/openapi.json").json()["paths"].items()
        for method in methods
        if path != "/health"
    ]
    assert {("patch", "/v1/setup"), ("get", "/v1/history")} < set(routes)
    assert {client.request(*route).status_code for route in routes} == {401}

    client.headers["Authorization"] = f"Bearer {TOKEN}"
    initial_setup = client.get("/v1/setup").json()
    for request, status, reason in [
        ({"json": {"zones": [ZONE]}, "headers": {"Origin": "http://other.test"}}, 403, "other"),
        ({"json": {"zones": [ZONE]}, "headers": {"Origin": "null"}}, 403, "other"),
        ({"json": {"zones": [ZONE]}, "headers": {"Sec-Fetch-Site": "same-site"}}, 403, "other"),
        ({"json": {"zones": [ZONE]}, "params": {"camera": "b"}}, 404, "camera"),
        ({"json": {"zones": [ZONE], "revision": "0"}}, 409, ""),
        ({"json": {"zones": [ZONE, ZONE]}}, 422, "two zones"),
        ({"json": {"zones": [ZONE], "alerts": [{"zone": "right", "above": 1}]}}, 422, "right"),
        ({"json": {"alerts": [{"above": 10**400}]}}, 422, "above"),
        ({"content": json.dumps({"zones": [ZONE | {"name": "\ud800"}]})}, 422, "name"),
        ({"content": '{"alerts": [{"above": NaN}]}'}, 422, "above"),
        ({"json": {"url": url}}, 422, "any of zones"),
        ({"json": [ZONE]}, 422, "object"),
        ({"content": "[" * 1_000_000}, 400, "not valid JSON"),
        ({"content": iter([bytes(1 << 20)] * 5)}, 413, "4 MiB"),
    ]:
        response = client.patch("/v1/setup", **request)
        assert (response.status_code, response.json()["count"]) == (status, None), response.text
        assert reason in response.json()["error"]
    assert client.get("/v1/setup").json() == initial_setup

    # A reverse proxy with TLS may change the Host header. The browser then vouches for the origin.
    proxied = {"Origin": "https://venue.test", "Sec-Fetch-Site": "same-origin"}
    assert client.patch("/v1/setup", json={"zones": [ZONE]}, headers=proxied).status_code == 200
    history = wait_until(
        lambda: (
            (body := client.get("/v1/history").json()).get("series", [{}])[-1].get("zone")
            and any(body["series"][-1]["rows"])
            and body
        )
    )
    row = command.get_last_row("a/b")
    peaks = [max(filter(None, series["peak"])) for series in history["series"]]
    assert peaks == [row["count"], row["zones"]["left"]]
    assert history["series"][0]["mean"][0] is None, "the time before start-up must be a gap"
    past = {"start": "2020-01-01", "end": "2020-01-07", "step": 86400, "time_zone": "Asia/Tokyo"}
    database_path = get_database_path(tmp_path / "cameras.toml", HistoryConfig())
    client.params = {}
    assert client.get("/v1/history", params=past).json() == query_series(
        database_path, "a/b", **past
    )
    for parameters in ({"start": "soon"}, {"camera": "b"}, {"zone": "right"}, {"step": 7}):
        assert client.get("/v1/history", params=parameters).status_code == 400

    (camera,) = client.get("/v1/cameras").json()["cameras"]
    assert (camera["history"][-1], camera["firing"], camera["stale"]) == (row["count"], [], False)
    picture = client.get("/v1/cameras/0/picture", params={"max_side": 160})
    assert read_image_size(picture.content) == (160, 96)
    tinted = client.get("/v1/cameras/0/picture", params={"max_side": 160, "heatmap": True})
    assert (read_image_size(tinted.content), tinted.content != picture.content) == ((160, 96), True)
    assert float(picture.headers["X-Frame-Age"]) >= 0
    assert client.get("/v1/snapshots/history.db").status_code == 404
