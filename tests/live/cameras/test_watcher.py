"""The watcher in process, on snapshot cameras."""

import json
import logging
import shutil
import threading

import pytest
import simplejpeg

import headtally
from devtools.rig import wait_until
from headtally.engines.compiler import compile_model
from headtally.live.config import read_config
from headtally.live.lifecycle import reload_config
from headtally.live.models import Models
from headtally.live.watcher import Watcher
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import DEFAULT_MODEL, open_model
from tests.live.cameras.scenes import add_noise

LEFT = {"name": "left", "polygon": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}
SINK = 'jsonl = { path = "rows.jsonl" }\n'


def format_camera(name, url, *lines, every=0.1):
    settings = (f"every = {every}", "timeout = 60", "frozen_after = 0", "min_detail = 0", *lines)
    return "\n".join(("[[cameras]]", f'name = "{name}"', f'url = "{url}"', *settings, ""))


def wait_for_row(state):
    """Return a row whose frame was taken after this call."""
    row_count = state.row_count
    wait_until(lambda: state.row_count >= row_count + 2)
    return state.row


def list_firing(watcher):
    return [alert["name"] for alert in watcher.dispatcher.list_alerts("a") if alert["firing"]]


@pytest.fixture
def start_watcher(stack, tmp_path):
    def start(text):
        (tmp_path / "cameras.toml").write_text(SINK + text)
        config, setups = read_config(tmp_path / "cameras.toml")
        watcher, stop = Watcher(config, setups, Models(config)), threading.Event()
        (thread := threading.Thread(target=watcher.run, args=(stop.wait,))).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        return watcher

    return start


def test_each_camera_has_its_own_model_scale_masks_and_confidence(
    tmp_path, start_watcher, start_snapshot_camera, counter, crowd_jpeg
):
    url = start_snapshot_camera(lambda _: crowd_jpeg)
    shutil.copytree(open_model(DEFAULT_MODEL).directory, tmp_path / "tuned")
    (tmp_path / "left.json").write_text(json.dumps({"zones": [LEFT]}))
    watcher = start_watcher(
        format_camera("plain", url, 'zones = "left.json"')
        + format_camera("masked", url, 'zones = "left.json"', 'masks = "left.json"')
        + format_camera("scaled", url, "scale = 0.5", 'model = "tuned"')
        + format_camera("interval", url, "confidence = true", 'zones = "left.json"')
    )
    plain, masked, scaled, interval = map(wait_for_row, watcher.camera_states)
    assert masked["zones"]["left"] == 0 < plain["zones"]["left"]
    assert masked["count"] == pytest.approx(plain["count"] - plain["zones"]["left"], rel=0.05)
    assert scaled["count"] != plain["count"]
    assert scaled["count"] == pytest.approx(counter.with_scale(0.5).count(crowd_jpeg).count, 0.15)
    assert "low" not in plain
    assert interval["low"] < interval["count"] == plain["count"] < interval["high"]
    assert interval["zone_low"]["left"] < interval["zones"]["left"] < interval["zone_high"]["left"]
    models = [(state.model.name, state.model.scale) for state in watcher.camera_states[1:3]]
    assert models == [(DEFAULT_MODEL, 1), (str(tmp_path / "tuned"), 0.5)]


def test_a_count_is_reused_only_until_the_scene_or_the_setup_changes(
    start_watcher, start_snapshot_camera, crowd_image
):
    scenes, seeds = [crowd_image], iter(range(10**6))
    url = start_snapshot_camera(
        lambda _: simplejpeg.encode_jpeg(add_noise(scenes[-1], 2, next(seeds)), 95)
    )
    watcher = start_watcher(format_camera("a", url) + format_camera("b", url, "reuse = false"))
    state, unreused_state = watcher.camera_states
    wait_until(lambda: state.reused_count >= 4)
    assert state.row_count - state.reused_count <= 1
    first_count, entered = state.row["count"], crowd_image.copy()
    entered[170:182, 150:156] = 255 * (entered[170:182, 150:156].mean() < 128)
    scenes.append(entered)
    wait_until(lambda: state.row["count"] != first_count, 10)
    assert unreused_state.reused_count == 0

    alert = {"name": "busy", "zone": "left", "above": 1, "hold": 0}
    watcher.replace_setup("a", {"zones": [LEFT], "alerts": [alert]})
    assert wait_for_row(state)["zones"]["left"] > 1
    wait_until(lambda: list_firing(watcher) == ["busy"])
    watcher.replace_setup("a", {"masks": [LEFT]})
    assert wait_for_row(state)["zones"]["left"] == 0
    wait_until(lambda: list_firing(watcher) == [])
    assert [event["state"] for event in watcher.events] == ["cleared", "firing"]


def test_a_dead_camera_is_reported_long_before_its_next_count(
    start_watcher, start_snapshot_camera, crowd_jpeg
):
    bodies = [crowd_jpeg]
    camera = format_camera("a", start_snapshot_camera(lambda _: bodies[-1]), every=3600)
    watcher = start_watcher(camera.replace("timeout = 60", "timeout = 1\nfault_hold = 0.2"))
    (state,) = watcher.camera_states
    wait_until(lambda: state.row and state.row["count"])
    bodies.append(None)
    wait_until(lambda: (state.fault, list_firing(watcher)) == ("dead", ["camera"]), 30)
    bodies.append(crowd_jpeg)
    wait_until(lambda: (state.fault, list_firing(watcher)) == (None, []), 30)


def test_reload_applies_a_valid_file_and_keeps_running_after_an_invalid_one(
    tmp_path, caplog, start_watcher, start_snapshot_camera, crowd_jpeg
):
    url, path = start_snapshot_camera(lambda _: crowd_jpeg), tmp_path / "cameras.toml"
    watcher = start_watcher(format_camera("kept", url) + format_camera("removed", url))
    kept, removed = watcher.camera_states
    watcher.replace_setup("kept", {"zones": [LEFT]})
    first_count = wait_for_row(kept)["count"]
    valid = SINK + format_camera("added", url) + format_camera("kept", url, "scale = 0.5")
    for text, reason in (
        (valid + "evry = 1", "try every"),
        (valid + 'model = "missing"', "neither a shipped model"),
        (valid + "[web]", "needs a restart"),
        (valid.replace("rows.jsonl", "cameras.toml/rows"), "cannot write"),
    ):
        path.write_text(text)
        with caplog.at_level(logging.WARNING, "headtally"):
            reload_config(watcher, path)
        assert reason in caplog.messages[-1]
        assert watcher.camera_states == [kept, removed]
    assert wait_for_row(kept)["count"] == first_count

    path.write_text(valid)
    reload_config(watcher, path)
    assert watcher.camera_states[1] is kept
    assert wait_for_row(watcher.camera_states[0])["count"] == first_count
    row, removed_row_count = wait_for_row(kept), removed.row_count
    assert row["count"] != first_count
    assert "left" in row["zones"]
    wait_for_row(kept)
    assert removed.row_count == removed_row_count


def test_eight_cameras_of_one_size_make_one_call_on_a_gpu(
    trt, density_model, monkeypatch, start_watcher, start_snapshot_camera
):
    compile_model(density_model, precision="fp32", size=(96, 64))
    frames = [draw_crowd(96, 64, seed) // (1 + seed) for seed in range(8)]
    url = start_snapshot_camera(lambda path: simplejpeg.encode_jpeg(frames[int(path[1:])], 100))
    cameras = (format_camera(n, f"{url}/{n}", "reuse = false", every=0.5) for n in range(8))
    settings = f'model = "{density_model.directory}"\nbackend = "tensorrt"\nverify = false\n'
    watcher = start_watcher(settings + "web = { pictures = true }\n" + "".join(cameras))
    backend, batch_sizes = watcher.batcher.counter.backend, []
    run = backend.run

    def record_batch_size(graph, inputs, **options):
        batch_sizes.append(len(inputs["image"]))
        return run(graph, inputs, **options)

    monkeypatch.setattr(backend, "run", record_batch_size)
    wait_until(lambda: 8 in batch_sizes)
    wait_for_row(watcher.camera_states[-1])
    reference = headtally.load(density_model.directory, backend="onnxruntime", verify=False)
    expected = [round(reference.count(state.image).count, 2) for state in watcher.camera_states]
    assert len(set(expected)) == 8
    for state, count in zip(watcher.camera_states, expected, strict=True):
        counts = list(state.history)
        assert counts == pytest.approx([count] * len(counts), abs=0.011)
