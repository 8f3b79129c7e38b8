"""Times `headtally count` on 1080p video, beside `ffmpeg` decoding it alone.

python benchmarks/video.py --image PATH [--codec h264] [--key-interval 250] [--minutes 10]
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FRAME_RATE, EVERY, SHORT_SECONDS = 30, 10, 2
_ENCODER_OPTIONS = {
    "h264": "-c:v libx264 -preset veryfast -x264-params scenecut=0:keyint={}",
    "hevc": "-c:v libx265 -preset superfast -x265-params log-level=none:scenecut=0:keyint={}",
}
# The window moves by up to 3 pixels a frame, and the noise stands for a sensor's.
_FILTERS = (
    "scale=2400:1800,format=yuv420p,loop=-1:1,"
    "crop=1920:1080:240+200*sin(t/2):360+100*cos(t),noise=c0s=6:c0f=t"
)
_FFMPEG = ("ffmpeg", "-nostdin", "-v", "error")


def write_clips(
    image: Path, codec: str, key_interval: int, seconds: float, directory: Path
) -> tuple[Path, Path]:
    """Encode one group of pictures, and repeat it for `seconds` and for `SHORT_SECONDS`."""
    group = directory / "group.mp4"
    source = ["-framerate", str(FRAME_RATE), "-i", str(image), "-vf", _FILTERS]
    encoding = [*_ENCODER_OPTIONS[codec].format(key_interval).split(), "-b:v", "4M"]
    subprocess.run(
        [*_FFMPEG, *source, "-frames:v", str(key_interval), *encoding, group], check=True
    )
    clips = directory / "long.mp4", directory / "short.mp4"
    for clip, duration in zip(clips, (seconds, SHORT_SECONDS), strict=True):
        repeated = ["-stream_loop", "-1", "-i", str(group), "-t", str(duration), "-c", "copy"]
        subprocess.run([*_FFMPEG, *repeated, clip], check=True)
    return clips


def time_command(*command: str | Path) -> tuple[float, float, str]:
    """Return the wall time, the CPU time and the output."""
    before, started = os.times(), time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, after = time.perf_counter() - started, os.times()
    return seconds, math.fsum(after[2:4]) - math.fsum(before[2:4]), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, required=True, help="The scene to pan over.")
    parser.add_argument("--codec", choices=list(_ENCODER_OPTIONS), default="h264")
    parser.add_argument("--key-interval", type=int, default=250, help="In frames.")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", default="hanet-lite")
    parser.add_argument("--quick", action="store_true", help="No heat maps, and only --every 10.")
    arguments = parser.parse_args()
    count = [sys.executable, "-m", "headtally", "count", "--format", "jsonl"]
    count += ["--model", arguments.model]
    with tempfile.TemporaryDirectory() as directory:
        seconds = 60 * arguments.minutes
        long_clip, short_clip = write_clips(
            arguments.image, arguments.codec, arguments.key_interval, seconds, Path(directory)
        )
        time_command(*count, short_clip, "--every", "1")  # fills the model cache
        print("| Video, s | Command | Frames counted | Seconds | CPU seconds | Over ffmpeg's |")
        print("|---|---|---|---|---|---|")
        cases = [(long_clip, seconds, EVERY), (short_clip, SHORT_SECONDS, 0)]
        heatmap_options = [[], ["--heatmaps", f"{directory}/maps"]]
        if arguments.quick:
            del cases[1:], heatmap_options[1:]
        for clip, duration, every in cases:
            baseline, cpu_seconds, _ = time_command(*_FFMPEG, "-i", clip, "-f", "null", "-")
            print(
                f"| {duration:g} | ffmpeg | | {baseline:.1f} | {cpu_seconds:.1f} | 1 |", flush=True
            )
            for heatmaps in heatmap_options:
                options = ["--every", str(every), *heatmaps]
                elapsed, cpu_seconds, output = time_command(*count, clip, *options)
                row_count = len(output.splitlines())
                print(
                    f"| {duration:g} | count {' '.join(options[:3])} | {row_count} "
                    f"| {elapsed:.1f} | {cpu_seconds:.1f} | {elapsed / baseline:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
