"""`headtally count` on directories and videos, with zones and heat maps."""

import csv
import io
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from headtally.batch.artifacts.tagged_directory import TaggedDirectory
from headtally.media.images import read_image
from headtally.media.video import read_frames
from tests.batch.files import IMAGE_NAMES, SCENES, ZONE_NAME, write_video


def test_video_rows_have_times_and_zone_counts(workspace, count, count_rows, counter, capsys):
    status, rows = count_rows("in/12:00.mp4", zones="zones.json")
    assert status == 0
    assert [(row["frame"], row["time"]) for row in rows] == [(n, n / 4) for n in range(12)]
    with av.open(str(workspace / "in" / "12:00.mp4")) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for row, result in zip(rows, counter.count_many(frames), strict=True):
        assert row["count"] == pytest.approx(result.count, abs=0.006)
        assert sum(row["zones"].values()) == pytest.approx(row["count"], abs=0.016)
        assert row["density"] == {ZONE_NAME: pytest.approx(row["zones"][ZONE_NAME] / 4, abs=0.007)}
    _, sampled = count_rows("in/12:00.mp4", zones="zones.json", every=0.9)
    assert sampled == [rows[n] for n in (0, 4, 8, 11)]
    count("in/12:00.mp4")
    assert "12:00.mp4 at 2.75 s" in capsys.readouterr().out


def test_heatmap_videos_keep_their_times_and_get_distinct_names(workspace, count):
    shutil.copy("in/12:00.mp4", workspace)
    count("in", "12:00.mp4", every=1, heatmaps="maps")
    assert len(os.listdir("maps")) == 2 + len(IMAGE_NAMES)
    frames = list(read_frames("maps/12:00-2.heatmap.mp4"))
    assert [(frame.time, frame.pixels.shape) for frame in frames] == [
        (second, (64, 128, 3)) for second in range(3)
    ]
    assert np.abs(frames[0].pixels - SCENES[0].astype(int)).mean() > 10


@pytest.mark.parametrize("name", [IMAGE_NAMES[0], "12:00.mp4"])
def test_later_run_replaces_only_the_heatmap_of_the_same_source(workspace, count, name):
    shutil.copytree("in", "other")
    count(f"in/{name}", every=1, heatmaps="maps")
    (first,) = Path("maps").iterdir()
    content = first.read_bytes()
    count(f"other/{name}", every=1, heatmaps="maps")
    assert first.read_bytes() == content
    count(f"other/{name}", workspace / "in" / name, every=1, heatmaps="maps")
    assert len(os.listdir("maps")) == 2


def test_concurrent_runs_do_not_replace_each_others_heatmaps(tmp_path):
    runs = {
        source: TaggedDirectory(tmp_path, [".heatmap.jpg"]) for source in ("a/x.jpg", "b/x.jpg")
    }
    assert [run.reserve_name(source) for source, run in runs.items()] == ["x", "x"]
    for source, run in runs.items():
        run.write_files("x", source, {".heatmap.jpg": simplejpeg.encode_jpeg(SCENES[0])})
    assert sorted(os.listdir(tmp_path)) == ["x-2.heatmap.jpg", "x.heatmap.jpg"]
    assert read_image(tmp_path / "x.heatmap.jpg").shape == SCENES[0].shape


@pytest.mark.parametrize("heatmaps", ["in", "in/maps"])
def test_heatmaps_are_never_counted(workspace, count_rows, heatmaps):
    os.makedirs(heatmaps, exist_ok=True)
    Image.fromarray(SCENES[0]).save(f"{heatmaps}/own.classes.jpg")
    expected = count_rows("in", every=1, heatmaps=heatmaps)
    assert f"{heatmaps}/own.classes.jpg" in [row["source"] for row in expected[1]]
    Image.fromarray(SCENES[0]).save(f"{heatmaps}/own.classes.segmentation.jpg")
    assert count_rows("in", every=1) == expected
    _, (row,) = count_rows(f"{heatmaps}/12:00.heatmap.mp4")
    assert (row["count"], "heat map" in row["error"]) == (None, True)


def test_every_media_file_gets_a_row(tmp_path, count_rows):
    counted = ["a.avif", "a.jp2", "a.mpo", "a.ppm"]
    for name in counted:
        Image.fromarray(SCENES[0]).save(tmp_path / name)
    failed = ["b.dng", "b.mxf", "b.ogv", "b.vob", "b.NEF", "b.heic"]
    for name in (*failed, "notes.txt", "README"):
        (tmp_path / name).write_text("not media")
    for name in (fifos := ["fifo", "fifo.jpg", "fifo.mp4"]):
        os.mkfifo(tmp_path / name)
    links = {"loop": "loop", "loop.jpg": "loop.jpg", "loop.mp4": "loop.mp4", "unmounted": "gone"}
    for name, target in (links | {"parent": "."}).items():
        (tmp_path / name).symlink_to(target)
    status, rows = count_rows(tmp_path)
    assert status == 1
    assert sorted((Path(row["source"]).name, row["error"] is None) for row in rows) == sorted(
        (name, name in counted) for name in (*counted, *failed, *fifos, *links)
    )


def test_mjpeg_file_gets_a_row_for_each_frame(tmp_path, count_rows):
    with (tmp_path / "gate.mjpeg").open("wb") as file:
        for scene in SCENES[:3]:
            Image.fromarray(scene).save(file, "JPEG")
    status, rows = count_rows(tmp_path)
    assert (status, [row["frame"] for row in rows]) == (0, [0, 1, 2])


def test_aspect_stretches_images_and_videos(tmp_path, count_rows, counter):
    squeezed = np.asarray(Image.fromarray(SCENES[0]).resize((64, 64)))
    Image.fromarray(squeezed).save(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", [squeezed])
    _, rows = count_rows(tmp_path, aspect="2:1", heatmaps=tmp_path)
    stretched = np.asarray(Image.fromarray(squeezed).resize((128, 64), Image.Resampling.BILINEAR))
    assert rows[0]["count"] == pytest.approx(counter.count(stretched).count, rel=0.05, abs=0.1)
    assert read_image(tmp_path / "a.heatmap.jpg").shape == (64, 128, 3)
    assert next(read_frames(str(tmp_path / "b.heatmap.mp4"))).pixels.shape == (64, 128, 3)
    assert counter.count(tmp_path / "a.png").size == (64, 64)


def test_rotated_video_is_read_upright(tmp_path):
    rotated = np.ascontiguousarray(np.rot90(SCENES[0]))
    (frame,) = read_frames(str(write_video(tmp_path / "a.mov", [rotated], rotation=-90)))
    assert np.abs(frame.pixels - SCENES[0].astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.mkv", {})]
)
def test_truncated_video_ends_with_an_error_row(tmp_path, count_rows, name, options):
    path = write_video(tmp_path / name, SCENES, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    status, rows = count_rows(path)
    assert (status, rows[-1]["count"]) == (1, None)
    assert "cut short" in rows[-1]["error"]


@pytest.mark.parametrize("name", ["a.avi", "a.ts", "a.flv", "a.h264"])
def test_complete_video_has_no_failure(tmp_path, name):
    frames = list(read_frames(str(write_video(tmp_path / name, SCENES))))
    assert [(frame.time, frame.error) for frame in frames] == [(n / 4, None) for n in range(12)]


def test_damage_fails_frames_until_the_next_key_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.roll(SCENES[0], n, 1) for n in range(12)])
    with av.open(str(path)) as container:
        key = [(frame.pos, frame.size) for frame in container.demux() if frame.is_keyframe][1]
    with path.open("rb+") as file:
        file.seek(key[0] + key[1] // 2)
        file.write(bytes(key[1] // 2))
    failed = [frame.error is not None for frame in read_frames(str(path))]
    assert failed == [False] * 4 + [True] * 4 + [False] * 4


def test_playlist_with_a_video_suffix_is_not_followed(workspace):
    shutil.copy("in/12:00.mp4", "other.mp4")
    (workspace / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    (frame,) = read_frames("list.mp4")
    assert "not a video" in frame.error


def test_csv_cells_are_never_formulas(workspace, count):
    os.chdir("in")
    count(*IMAGE_NAMES, zones="../zones.json", output="../rows.csv")
    text = (workspace / "rows.csv").read_bytes().decode(errors="surrogateescape")
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    zone_columns = [f"zone:{ZONE_NAME}", "zone:rest", f"density:{ZONE_NAME}"]
    assert header == ["source", "count", "error", *zone_columns, "warning"]
    assert [row[0] for row in rows] == ["'" + IMAGE_NAMES[0], *IMAGE_NAMES[1:]]


@pytest.mark.parametrize("aspect", [None, "3:1"])
def test_inferred_bit_depth_is_reported_in_the_row(tmp_path, count_rows, aspect):
    Image.fromarray(SCENES[0][..., 1]).save(tmp_path / "a.png")
    Image.fromarray(SCENES[0][..., 1].astype(np.uint16) * 16).save(tmp_path / "b.png")
    _, (control, row) = count_rows(tmp_path, aspect=aspect)
    assert row["count"] == control["count"]
    assert "bit depth" not in (control["warning"] or "")  # the verifier may add its own warning
    assert "bit depth was taken to be 12" in row["warning"]
