import os

import numpy as np
import pytest

from devtools.rig import generate_panning_frames
from devtools.video_damage import FRAME_COUNT, write_clip
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("HEADTALLY_GPU"), reason="run by `make test-gpu`"),
]


@pytest.mark.parametrize("every", [0, 0.5])
@pytest.mark.parametrize("encoding", ["H.264 with B-frames", "H.265 with B-frames"])
def test_cuda_decodes_the_same_frames_as_the_cpu(tmp_path, monkeypatch, caplog, encoding, every):
    images = list(generate_panning_frames(draw_crowd(320, 240), FRAME_COUNT))
    clip = str(write_clip(tmp_path / "clip.mp4", images, encoding))
    expected_frames = list(read_frames(clip, every))
    monkeypatch.setenv("HEADTALLY_HWACCEL", "cuda")
    for actual, expected in zip(read_frames(clip, every), expected_frames, strict=True):
        assert (actual.index, actual.time, actual.error) == (expected.index, expected.time, None)
        np.testing.assert_array_equal(actual.pixels, expected.pixels)
    assert "decoding on the CPU" not in caplog.text
