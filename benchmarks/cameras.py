"""Time `headtally watch` on 720p RTSP cameras. See docs/cameras.md."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import av
import cv2
import numpy as np
import psutil
import typer

import headtally
from headtally.media.images import Pixels, read_image, resize_image
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import DEFAULT_MODEL

sys.path.append(str(Path(__file__).parents[1]))  # devtools is not part of the installed package
from devtools.rig import (
    encode_clip,
    find_free_port,
    generate_panning_frames,
    publish_clip,
    start_process,
    start_rtsp_server,
)

SIZE = (1280, 720)
LOOP_SECONDS = 20  # half with the whole crowd, and half with a third of it
STILL_LOOP_SECONDS = 4
WARM_UP_SECONDS = 8
WINDOW_COUNT = 4


class Scene(str, Enum):
    MOVING = "moving"
    STILL = "still"


def main(
    image: Annotated[
        Path | None, typer.Option("--picture", help="By default a drawn crowd.")
    ] = None,
    cameras: int = 8,
    rate: Annotated[int, typer.Option(help="The streams' frames per second.")] = 15,
    minutes: Annotated[float, typer.Option(help="For each scene.")] = 20,
    model: str = DEFAULT_MODEL,
    scenes: Annotated[
        list[Scene] | None, typer.Option("--scene", help="Repeatable. By default both.")
    ] = None,
    noise: Annotated[float, typer.Option(help="Sensor noise, in grey levels.")] = 0,
) -> None:
    """Count each camera once a second, with storage on. Print the delay, memory and CPU as JSON."""
    crowd = resize_image(read_image(image), *SIZE) if image else draw_crowd(*SIZE)
    report: dict[str, Any] = {"model": model, "cameras": cameras, "frames per second": rate}
    report["minutes"] = minutes
    for scene in scenes or Scene:
        with tempfile.TemporaryDirectory() as name:
            clip = Path(name, "clip.mp4")
            frames = (_add_noise(frame, noise) for frame in _generate_frames(scene, crowd, rate))
            encode_clip(clip, frames, rate, "-b:v", "2M")
            costs = _measure_frame_costs(clip, crowd, model)
            report[scene.value] = costs | _run_cameras(clip, cameras, model, minutes * 60)
    if "moving" in report and "still" in report:
        moving, still = (report[scene.value]["cores"]["watch"] for scene in Scene)
        report["CPU of still over moving"] = round(still / moving, 2)
    print(json.dumps(report, indent=1))


def _run_cameras(clip: Path, camera_count: int, model: str, seconds: float) -> dict[str, Any]:
    with ExitStack() as stack:
        port, config = find_free_port(), clip.with_name("cameras.toml")
        urls = [f"rtsp://127.0.0.1:{port}/{number}" for number in range(camera_count)]
        processes = {"MediaMTX": [stack.enter_context(start_rtsp_server(clip.parent, port))]}
        processes["ffmpeg"] = [stack.enter_context(publish_clip(clip, url)) for url in urls]
        # A looped still scene repeats its frames, so it must be checked but not reported as frozen.
        table = '[[cameras]]\nname = "{}"\nurl = "{}"\nfrozen_after = 86400\n'
        tables = (table.format(number, url) for number, url in enumerate(urls))
        config.write_text(f"model = {json.dumps(model)}\n" + "".join(tables))
        command = [sys.executable, "-m", "headtally", "watch", config]
        processes["watch"] = [stack.enter_context(start_process(command, stdout=subprocess.PIPE))]
        return _measure_watch(processes, seconds)


def _generate_frames(scene: Scene, crowd: Pixels, rate: int) -> Iterator[Pixels]:
    if scene is Scene.STILL:
        yield from [crowd] * (rate * STILL_LOOP_SECONDS)
        return
    sparse_crowd = crowd.copy()
    sparse_crowd[: SIZE[1] * 2 // 3] = 128
    for image in (crowd, sparse_crowd):
        yield from generate_panning_frames(image, rate * LOOP_SECONDS // 2)


def _add_noise(frame: Pixels, deviation: float) -> Pixels:
    noise = np.zeros(frame.shape[:2], np.int16)
    cv2.randn(noise, np.zeros(1), np.full(1, deviation))
    return np.asarray(cv2.add(frame, cv2.merge([noise] * 3), dtype=cv2.CV_8U), np.uint8)


def _measure_frame_costs(clip: Path, crowd: Pixels, model: str) -> dict[str, Any]:
    counter = headtally.load(model)
    counter.count_batch([crowd])
    started = time.process_time()
    counter.count_batch([crowd] * 10)
    counted = time.process_time()
    with av.open(clip) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = sum(1 for _ in container.decode(video=0))
        seconds = (container.duration or 0) / av.time_base
    return {
        "Mbit/s each": round(clip.stat().st_size * 8e-6 / seconds, 2),
        "CPU ms to count a frame": round((counted - started) * 100, 1),
        "CPU ms to decode a frame": round((time.process_time() - counted) * 1000 / frames, 2),
    }


def _measure_watch(processes: dict[str, list[Any]], seconds: float) -> dict[str, Any]:
    (watch,) = processes["watch"]
    lines, memory = iter(watch.stdout), psutil.Process(watch.pid).memory_info
    next(lines)
    start = time.time() + WARM_UP_SECONDS
    while time.time() < start:
        next(lines)
    before, rows = _get_cpu_seconds(processes), []
    while (row := json.loads(next(lines))) and (now := time.time()) < start + seconds:
        if row["type"] == "count":
            frame_time = datetime.fromisoformat(row["time"]).timestamp()
            rows.append(
                row | {"at": now - start, "delay": now - frame_time, "MB": memory().rss / 1e6}
            )
    used = _get_cpu_seconds(processes)
    windows = [
        [r for r in rows if r["at"] * WINDOW_COUNT // seconds == w] for w in range(WINDOW_COUNT)
    ]
    by_camera = defaultdict(list)
    for row in rows:
        if row["count"] is not None:
            by_camera[row["source"]].append(row)
    gaps = [b["at"] - a["at"] for each in by_camera.values() for a, b in pairwise(each)]
    return {
        "counts of each camera": sorted(map(len, by_camera.values())),
        "failures": sum(row["count"] is None for row in rows),
        "longest gap, s": round(max(gaps), 2),
        "whole run": _summarise_rows(rows),
        "each quarter": list(map(_summarise_rows, windows)),
        "change of scene seen later than at first, most s": max(
            map(_measure_latency_growth, by_camera.values())
        ),
        "cores": {name: round((used[name] - before[name]) / seconds, 3) for name in processes},
    }


def _get_cpu_seconds(processes: dict[str, list[Any]]) -> dict[str, float]:
    return {
        name: sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in group)
        for name, group in processes.items()
    }


def _summarise_rows(rows: list[dict[str, Any]]) -> dict[str, float]:
    delays = np.percentile([row["delay"] for row in rows], [50, 99, 100]).round(3).tolist()
    megabytes = round(float(np.median([row["MB"] for row in rows])))
    return dict(zip(("median s", "p99 s", "worst s"), delays, strict=True)) | {"MB": megabytes}


def _measure_latency_growth(rows: list[dict[str, Any]]) -> float:
    """Return the largest growth in delay, from the period of the clip's loop.

    A row's timestamp does not include the time that a frame was queued before it arrived.
    """
    threshold = (min(row["count"] for row in rows) + max(row["count"] for row in rows)) / 2
    rise_times = [b["at"] for a, b in pairwise(rows) if a["count"] < threshold <= b["count"]]
    return round(
        max(
            (
                rise_time - rise_times[0] - n * LOOP_SECONDS
                for n, rise_time in enumerate(rise_times)
            ),
            default=0.0,
        ),
        2,
    )


if __name__ == "__main__":
    typer.run(main)
