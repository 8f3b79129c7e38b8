import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import headtally
from headtally import HeadtallyError, modelcard
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Model, compute_sha256, open_model, stage_model_directory


@pytest.fixture
def directory(tmp_path):
    return Path(shutil.copytree(open_model("hanet-lite").directory, tmp_path / "model"))


def edit_card(directory, **changes):
    card = directory / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | changes))


def test_self_test_scene_is_stable():
    assert compute_sha256(draw_crowd(256, 256).tobytes())[:16] == "b7efa770113533c5"


def test_card_round_trips(tmp_path):
    card = open_model("prm-lite").card
    Model(tmp_path, card).write_card()
    assert open_model(tmp_path).card == card


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format": 2}, "upgrade"),
        ({"training": None}, "untrained"),
        ({"stride": "eight"}, "stride"),
        ({"method": "boxes"}, "upgrade"),
    ],
)
def test_invalid_card_is_rejected(directory, changes, reason):
    edit_card(directory, **changes)
    with pytest.raises(HeadtallyError, match=reason):
        headtally.load(directory)


@pytest.mark.parametrize("name", ["hanet-lite", "prm-lite"])
@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("stride", [4, 7, 16, 1000])
def test_edited_stride_is_rejected_on_loading(tmp_path, name, precision, stride):
    copy = shutil.copytree(open_model(name).directory, tmp_path / "model")
    edit_card(copy, stride=stride)
    with pytest.raises(HeadtallyError, match=rf"model\.json has stride {stride}, "):
        headtally.load(copy, backend="onnxruntime", precision=precision)


def test_int8_that_fails_the_self_test_is_skipped_by_auto_and_rejected_if_requested(directory):
    pytest.importorskip("headtally.backends.openvino")
    assert headtally.load(directory, backend="openvino").backend.precision == "int8"
    variants = json.loads((directory / "model.json").read_text())["variants"]
    variants["int8"]["answer"] = [1.1 * count for count in variants["int8"]["answer"]]
    edit_card(directory, variants=variants)
    assert headtally.load(directory, backend="openvino").backend.precision == "fp32"
    with pytest.raises(HeadtallyError, match="self-test"):
        headtally.load(directory, backend="openvino", precision="int8")


def test_staging_directory_of_a_killed_export_is_deleted(directory):
    orphan = Path(tempfile.mkdtemp(prefix=".partial-", dir=directory))
    (orphan / "model").mkdir()
    with stage_model_directory(directory):
        assert not orphan.exists()


def test_graph_with_another_hash_is_rejected(directory):
    shutil.copy(directory / "density.int8.onnx", directory / "density.fp32.onnx")
    with pytest.raises(HeadtallyError, match="not the file that"):
        headtally.load(directory, precision="fp32")


@pytest.mark.parametrize("drift", [None, 0.0101])
def test_auto_selects_fp32_unless_drift_is_known_to_be_small(directory, drift):
    measured = {"mean": drift, "worst": 1, "images": 9, "data": "val", "backend": "openvino"}
    edit_card(directory, drift={"int8": measured, "bf16": measured} if drift else {})
    assert headtally.load(directory).backend.precision == "fp32"


@pytest.mark.parametrize("copies_made", [0, 1])
def test_interrupted_replacement_leaves_a_complete_model(directory, monkeypatch, copies_made):
    card, copy, copied = open_model(directory).card, shutil.copyfile, []

    def copy_or_interrupt(source, target):
        if len(copied) == copies_made:
            raise KeyboardInterrupt
        copied.append(copy(source, target))

    def write():
        with stage_model_directory(directory) as staged:
            (staged / modelcard.WEIGHTS_FILENAME).write_bytes(b"new")
            Model(staged, replace(card, weights=compute_sha256(b"new"))).write_card()

    monkeypatch.setattr(shutil, "copyfile", copy_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert open_model(directory).read_weights() == b"new"


def test_failed_export_leaves_the_previous_model(directory):
    before = {file.name: file.read_bytes() for file in directory.iterdir()}

    def write():
        with stage_model_directory(directory) as staged:
            (staged / modelcard.WEIGHTS_FILENAME).write_bytes(b"new")
            raise HeadtallyError("the graph disagrees")

    with pytest.raises(HeadtallyError):
        write()
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == before
