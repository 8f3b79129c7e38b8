"""The published datasets' readers, on generated files in each layout."""

import json

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.files import HEADS, get_heads_by_name, write_image, write_text

parametrize_heads = pytest.mark.parametrize("heads", [HEADS, HEADS[:2], HEADS[:1], []], ids=len)


def write_mat(path, **values):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, values)


def create_cell_array(*structs):
    cell = np.empty((1, len(structs)), object)
    cell[0] = structs
    return cell


def to_point_array(heads):
    return np.reshape(heads, (-1, 2)).astype(float)


def write_mat_v73(path, name, array):
    """HDF5 behind MATLAB's header: transposed, and an empty array is stored as its shape."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file[name] = array.T if array.size else np.array(array.shape, np.uint64)
        file[name].attrs["MATLAB_class"] = np.bytes_("double")
        if not array.size:
            file[name].attrs["MATLAB_empty"] = np.uint8(1)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_shanghaitech(directory, heads, labels="ground-truth"):
    write_image(directory / "images/IMG_1.jpg")
    info = create_cell_array({"location": to_point_array(heads), "number": len(heads)})
    write_mat(directory / labels / "GT_IMG_1.mat", image_info=info)


@parametrize_heads
@pytest.mark.parametrize(
    ("part", "labels"), [("part_A", "ground-truth"), ("part_A_final", "ground_truth")]
)
def test_shanghaitech(tmp_path, heads, part, labels):
    write_shanghaitech(tmp_path / part / "train_data", HEADS, labels)
    write_shanghaitech(tmp_path / part / "test_data", heads, labels)
    for root in (tmp_path, tmp_path / part, tmp_path / part / "test_data"):
        dataset = open_dataset(root, allow_empty=not heads)
        (sample,) = dataset.split("test")
        assert (dataset.layout, sample.part) == ("ShanghaiTech", "part_A")
        assert sample.image.parts[-3] == "test_data"
        assert sample.points.tolist() == heads


def test_two_copies_of_shanghaitech_are_rejected(tmp_path):
    write_shanghaitech(tmp_path / "part_A/test_data", HEADS)
    write_shanghaitech(tmp_path / "part_A_final/test_data", HEADS)
    with pytest.raises(HeadtallyError, match="two copies of part_A"):
        open_dataset(tmp_path)


def test_real_shanghaitech_split_sizes(data_directory):
    dataset = open_dataset(data_directory / "ShanghaiTech")
    sizes = {name: len(dataset.split(name)) for name in ("train", "val", "test", "unused")}
    assert sizes == {"train": 624, "val": 69, "test": 498, "unused": 7}
    for part, heads in (("part_A", 78_862), ("part_B", 39_121)):
        assert sum(len(s.points) for s in dataset.split("test") if s.part == part) == heads
    assert len({(s.duplicate_group, s.split) for s in dataset.samples if s.duplicate_group}) == 2
    assert not dataset.problems


@parametrize_heads
def test_ucf_cc_50(tmp_path, heads):
    write_image(tmp_path / "1.jpg")
    write_mat(tmp_path / "1_ann.mat", annPoints=to_point_array([*heads, [900, 20]]))
    dataset = open_dataset(tmp_path, allow_empty=not heads)
    assert (dataset.layout, get_heads_by_name(dataset)) == ("UCF_CC_50", {"1.jpg": heads})
    assert "1 dropped" in dataset.problems[0]


def test_ucf_qnrf(tmp_path):
    for split, heads in (("Train", HEADS), ("Test", [[-0.5, 7]])):
        write_image(tmp_path / split / "img_0001.jpg")
        write_mat(tmp_path / split / "img_0001_ann.mat", annPoints=to_point_array(heads))
    dataset = open_dataset(tmp_path)
    assert dataset.layout == "UCF-QNRF"
    assert {s.split: (s.image.parent.name, s.points.tolist()) for s in dataset.samples} == {
        "train": ("Train", HEADS),
        "test": ("Test", [[0, 7]]),
    }


@parametrize_heads
@pytest.mark.parametrize("version", [5, 7.3])
def test_worldexpo_keeps_heads_inside_scene_region(tmp_path, heads, version):
    for split, scene, frames, right in (
        ("train", "100156", "", 64),
        ("test", "104207", "104207", 50),
    ):
        name, labels = f"{scene}_1-04-S2010.08.21_000550", tmp_path / f"{split}_label" / scene
        write_image(tmp_path / f"{split}_frame" / frames / f"{name}.jpg")
        write_mat(
            labels / "roi.mat",
            maskVerticesXCoordinates=np.c_[[0.0, right, right, 0]],
            maskVerticesYCoordinates=np.c_[[0.0, 0, 48, 48]],
        )
        if version == 5:
            write_mat(labels / f"{name}.mat", point_position=to_point_array(heads))
        else:
            write_mat_v73(labels / f"{name}.mat", "point_position", to_point_array(heads))
    dataset = open_dataset(tmp_path, allow_empty=not heads)
    (train_sample,), (test_sample,) = dataset.split("train"), dataset.split("test")
    assert (dataset.layout, train_sample.part, test_sample.part) == (
        "WorldExpo'10",
        "100156",
        "104207",
    )
    assert (train_sample.points.tolist(), test_sample.points.tolist()) == (heads, heads[:2])
    assert test_sample.region.tolist() == [[0, 0], [50, 0], [50, 48], [0, 48]]


@pytest.mark.parametrize("label_directories", [["jsons"], ["mats"], ["jsons", "mats"]], ids=str)
def test_nwpu_crowd(tmp_path, label_directories):
    for name, heads in (("0001", HEADS), ("3110", [])):
        write_image(tmp_path / f"images/{name}.jpg")
        if "jsons" in label_directories:
            label = {"img_id": f"{name}.jpg", "human_num": len(heads), "points": heads}
            write_text(tmp_path / f"jsons/{name}.json", json.dumps(label))
        if "mats" in label_directories:
            write_mat(tmp_path / f"mats/{name}.mat", annPoints=to_point_array(heads))
    write_image(tmp_path / "images/3610.jpg")
    for split, name in (("train", "0001"), ("val", "3110"), ("test", "3610")):
        write_text(tmp_path / f"{split}.txt", f"{name} 1 2\r\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.splits, dataset.problems) == (
        "NWPU-Crowd",
        ["train", "val"],
        (),
    )
    assert get_heads_by_name(dataset) == {"0001.jpg": HEADS, "3110.jpg": []}


@pytest.mark.parametrize("label_directory", ["jsons", "jsons/jsons"])
@pytest.mark.parametrize("pattern", ["{0}", "{0}/{0}", "images/{0}"])
def test_nwpu_crowd_with_images_in_parts(tmp_path, pattern, label_directory):
    for name, part, split in (("0001", "1", "train"), ("3110", "5a", "val")):
        write_image(tmp_path / pattern.format(f"images_part{part}") / f"{name}.jpg")
        write_text(tmp_path / label_directory / f"{name}.json", json.dumps({"points": HEADS}))
        write_mat(tmp_path / f"mats/{name}.mat", annPoints=to_point_array(HEADS))
        write_text(tmp_path / f"{split}.txt", f"{name} 1 2\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.splits, dataset.problems) == (
        "NWPU-Crowd",
        ["train", "val"],
        (),
    )
    assert get_heads_by_name(dataset) == {"0001.jpg": HEADS, "3110.jpg": HEADS}


def test_jhu_crowd(tmp_path):
    expected = {"train": HEADS, "val": [], "test": HEADS[:1]}
    for number, (split, heads) in enumerate(expected.items()):
        write_image(tmp_path / f"{split}/images/000{number}.jpg")
        lines = "".join(f"{x} {y} 4 5 1 0\n" for x, y in heads)
        write_text(tmp_path / f"{split}/gt/000{number}.txt", lines)
        write_text(tmp_path / f"{split}/image_labels.txt", f"000{number},{len(heads)},street,0,0\n")
    dataset = open_dataset(tmp_path)
    assert dataset.layout == "JHU-Crowd++"
    assert {s.split: s.points.tolist() for s in dataset.samples} == expected
    write_text(tmp_path / "test/gt/0002.txt", "1 2 4 5 1 0\n3 four 4 5 1 0\n")
    with pytest.raises(HeadtallyError, match=r"0002\.txt, line 2"):
        open_dataset(tmp_path)


def test_mall_trains_on_first_800_frames(tmp_path):
    frame_points = [HEADS[: 1 + n % 3] for n in range(801)] + [HEADS * 100]
    encoded_image = write_image(tmp_path / "frames/seq_000001.jpg").read_bytes()
    for number in range(1, 803):
        write_text(tmp_path / f"frames/seq_{number:06}.jpg", encoded_image)
    counts = np.array([len(heads) for heads in frame_points]).astype(np.uint8)
    frames = create_cell_array(*({"loc": to_point_array(heads)} for heads in frame_points))
    write_mat(tmp_path / "mall_gt.mat", frame=frames, count=counts)
    write_mat(tmp_path / "perspective_roi.mat", pMapN=np.ones((4, 4)))
    dataset = open_dataset(tmp_path)
    assert dataset.layout == "Mall"
    assert [s.points.tolist() for s in dataset.samples] == frame_points
    assert [s.image.stem for s in dataset.split("test")] == ["seq_000801", "seq_000802"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_text(path, "MATLAB 5.0 MAT"), "not a readable MATLAB file"),
        (lambda path: write_mat(path, other=to_point_array(HEADS)), "'annPoints' is missing"),
        (lambda path: write_mat(path, annPoints=np.ones((4, 3))), "two numbers"),
        (lambda path: write_mat(path, annPoints=[[1, np.nan]]), "not a finite number"),
    ],
)
def test_malformed_matlab_file_is_named_in_error(tmp_path, write, message):
    write_image(tmp_path / "1.jpg")
    write(tmp_path / "1_ann.mat")
    with pytest.raises(HeadtallyError, match=rf"1_ann\.mat.*{message}"):
        open_dataset(tmp_path)
