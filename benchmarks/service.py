"""Time `headtally serve` under many clients against the library. See docs/service.md."""

from __future__ import annotations

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated

import psutil
import typer

import headtally
from headtally.media.discovery import find_images
from headtally.modelcard import DEFAULT_MODEL

sys.path.append(str(Path(__file__).parents[1]))  # devtools is not part of the installed package
from devtools.rig import find_free_port, is_listening, start_process, wait_until


def main(
    directory: Annotated[Path, typer.Argument(help="A directory of images.")],
    image_count: Annotated[int, typer.Option("--pictures")] = 128,
    clients: int = 32,
    rounds: int = 3,
    model: str = DEFAULT_MODEL,
) -> None:
    """Count the same images both ways, interleaved, and print the rates as JSON."""
    bodies = [Path(path).read_bytes() for path in islice(find_images([directory]), image_count)]
    counter, port = headtally.load(model), find_free_port()
    command = [sys.executable, "-m", "headtally", "serve", "--model", model, "--port", port]
    measured, worst = [], 0.0
    with start_process(command) as server:
        wait_until(lambda: is_listening(port))
        list(counter.count_many(bodies[:4]))
        _post_all(port, bodies[:4], 4)
        for _ in range(rounds):
            start = _read_clocks(server.pid)
            expected = [result.count for result in counter.count_many(bodies)]
            middle = _read_clocks(server.pid)
            actual = _post_all(port, bodies, clients)
            end = _read_clocks(server.pid)
            pairs = zip(actual, expected, strict=True)
            worst = max(worst, *(abs(a - b) for a, b in pairs if b is not None))
            measured.append(
                {
                    "library, images/s": len(bodies) / (middle[0] - start[0]),
                    "service, images/s": len(bodies) / (end[0] - middle[0]),
                    "share": (middle[0] - start[0]) / (end[0] - middle[0]),
                    "share per CPU second": (middle[1] - start[1]) / (end[1] - middle[1]),
                }
            )
    report = {
        "images": len(bodies),
        "clients": clients,
        "largest difference in count": round(worst, 3),
        "median share": round(median(each["share"] for each in measured), 2),
        "rounds": [{name: round(value, 2) for name, value in each.items()} for each in measured],
    }
    print(json.dumps(report, indent=1))


def _read_clocks(server: int) -> tuple[float, float]:
    """Return the wall time, and the combined CPU time of the clients and the server."""
    return time.perf_counter(), time.process_time() + sum(psutil.Process(server).cpu_times()[:2])


def _post_all(port: int, bodies: list[bytes], clients: int) -> list[float]:
    def post(body: bytes) -> float:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        connection.request("POST", "/v1/count", body)
        row = json.load(connection.getresponse())
        connection.close()
        if row["count"] is None:
            raise headtally.HeadtallyError(f"the service refused an image: {row['error']}")
        return float(row["count"])

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(post, bodies))


if __name__ == "__main__":
    typer.run(main)
