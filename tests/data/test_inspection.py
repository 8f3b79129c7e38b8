import numpy as np
import pytest
from PIL import Image

from headtally.data import Sample, open_dataset
from headtally.data.inspection import build_visualization_paths, find_duplicates, inspect_sample
from tests.data.files import write_image

NO_POINTS = np.zeros((0, 2), np.float32)


def test_only_resized_duplicate_is_detected(tmp_path):
    paths = [write_image(tmp_path / f"{n}.png", (320, 240), seed=n) for n in range(8)]
    with Image.open(paths[2]) as original:
        original.resize((240, 180)).save(copy := tmp_path / "copy.jpg", quality=60)
    samples = [Sample(path, NO_POINTS, "train") for path in paths[:6]]
    samples += [Sample(path, NO_POINTS, "test") for path in (*paths[6:], copy)]
    (message,) = find_duplicates([inspect_sample(sample) for sample in samples])
    assert "copy.jpg (test)" in message
    assert "2.png (train)" in message


@pytest.mark.slow
def test_six_part_a_duplicates_are_detected(data_directory):
    samples = open_dataset(data_directory / "ShanghaiTech/part_A").samples
    as_published = [
        Sample(s.image, s.points, "test" if s.split == "test" else "train") for s in samples
    ]
    duplicates = list(find_duplicates([inspect_sample(sample) for sample in as_published]))
    assert len(duplicates) == 6
    for line, number in zip(duplicates, (40, 82, 98, 142, 173, 181), strict=True):
        assert f"IMG_{number}.jpg (test)" in line


def test_visualization_paths_are_unique_and_inside_output_directory(tmp_path):
    samples = [Sample(tmp_path / name, NO_POINTS, part="../..") for name in ("a/1.jpg", "b/1.png")]
    paths = set(build_visualization_paths(samples, tmp_path / "drawn").values())
    assert len(paths) == 2
    assert all(path.resolve().is_relative_to(tmp_path.resolve() / "drawn") for path in paths)
