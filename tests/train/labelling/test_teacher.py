"""Training on model-labelled frames."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import headtally
from headtally.errors import HeadtallyError
from headtally.media.images import read_image
from headtally.media.video import open_video_writer
from headtally.modelcard import open_model
from headtally.train import run_directory
from headtally.train.labelling import teacher
from headtally.train.plan import plan_run
from headtally.train.recipe import Labelling
from tests.data.files import write_image, write_text
from tests.train.small import FINE_TUNING

SETTINGS = Labelling("hanet-lite")


@pytest.fixture(scope="module")
def counter():
    return headtally.load(verify=False)  # the verifier does not take drawings for people


@pytest.fixture
def counted_sources(counter, monkeypatch):
    """The frames that the teacher is asked to count."""
    sources, count_many = [], counter.count_many
    monkeypatch.setattr(counter, "count_many", lambda new: sources.extend(new) or count_many(new))
    monkeypatch.setattr(teacher, "load", lambda name: counter)
    return sources


@pytest.fixture
def frame_directory(tmp_path):
    for index in range(12):
        write_image(tmp_path / "camera" / f"{index}.png", (192, 128), index)
    return tmp_path / "camera"


def label_frames(source):
    with teacher.open_teacher_dataset(source, SETTINGS, source.parent / "model") as dataset:
        return {sample.image: sample.points.tolist() for sample in dataset.samples}


def test_labels_are_the_teachers_and_are_cached_by_content(
    frame_directory, counter, counted_sources, monkeypatch
):
    labels = label_frames(frame_directory)
    first, second, *_ = counted_sources
    assert counted_sources == list(labels)
    assert len(labels[first]) == round(counter.count(first).count) > 0

    counted_sources.clear()
    assert (label_frames(frame_directory), counted_sources) == (labels, [])

    write_image(second, (192, 128), seed=99)
    label_frames(frame_directory)
    assert counted_sources == [second]

    for cache_file in frame_directory.parent.glob("model/*/*.npy"):
        cache_file.write_bytes(cache_file.read_bytes()[:-1])
    assert label_frames(frame_directory)[first] == labels[first]

    counted_sources.clear()
    monkeypatch.setattr(counter, "card", replace(counter.card, weights="another hash"))
    label_frames(frame_directory)
    assert counted_sources == list(labels)


def test_damaged_frame_is_left_out(frame_directory, counted_sources):
    damaged = write_text(frame_directory / "0.png", "not an image")
    labels = label_frames(frame_directory)
    assert set(counted_sources) - set(labels) == {damaged}


def test_identical_frames_count_once(frame_directory, counted_sources):
    for index in range(1, 4):
        shutil.copy(frame_directory / "0.png", frame_directory / f"{index}.png")
    with pytest.raises(HeadtallyError, match="has 9 distinct frames"):
        label_frames(frame_directory)


def test_frames_without_people_are_rejected(frame_directory, counted_sources):
    for index, path in enumerate(frame_directory.iterdir()):
        Image.fromarray(np.full((64, 64, 3), index, np.uint8)).save(path)
    with pytest.raises(HeadtallyError, match="hanet-lite counts nobody"):
        label_frames(frame_directory)


def test_output_must_not_be_the_teacher(frame_directory, tmp_path):
    model = shutil.copytree(open_model("hanet-lite").directory, tmp_path / "teacher")
    with pytest.raises(HeadtallyError, match="overwrite the teacher"):
        teacher.open_teacher_dataset(frame_directory, Labelling(str(model)), model).__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 50}, "--frames requires --teacher"),
        ({"teacher": "hanet-lite", "frames": 9}, "--frames must be 10 or more"),
        ({"teacher": "hanet-lite", "folds": 2}, "--folds measures accuracy"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(HeadtallyError, match=message):
        plan_run(None, **options)


def test_resumed_run_keeps_its_teacher_under_a_new_recipe(tmp_path):
    recipe = replace(FINE_TUNING, labelling=Labelling("prm-lite", 30))
    run_directory.write_record(tmp_path, run_directory.RunRecord(recipe, ""))
    for path in (None, write_text(tmp_path / "longer.toml", "steps = 9")):
        assert plan_run(path, resumed=tmp_path).labelling == recipe.labelling


@pytest.mark.slow
def test_video_trains_a_model_that_reports_agreement(run_cli, data_directory, tmp_path):
    images = data_directory / "ShanghaiTech/part_B/train_data/images"
    with open_video_writer(video := tmp_path / "gate.mp4") as writer:
        for index in range(1, 13):
            writer.write(read_image(images / f"IMG_{index}.jpg")[:512:2, ::4].copy(), 2 * index)
    recipe = write_text(tmp_path / "r.toml", 'start = "trained"\nsteps = 2\n[crops]\nsize = 64\n')
    arguments = ("train", video, "--output", output := tmp_path / "model", "--precision=fp32")
    first = run_cli(*arguments, "--recipe", recipe, "--teacher=prm-lite", in_process=True)
    resumed = run_cli(*arguments, "--resume", in_process=True)

    for process, message in ((first, "labels 9 frames; 0 are"), (resumed, "labels 0 frames; 9")):
        assert process.returncode == 0, process.stderr
        assert message in process.stderr
        assert "agreement with the teacher, prm-lite, on 2 model-labelled" in process.stdout
        assert not any(word in process.stdout + process.stderr for word in ("MAE", "accura"))
    card = json.loads((output / "model.json").read_text())
    assert (card["accuracy"], card["intervals"]) == ([], None)
    assert card["teacher_agreement"]["teacher"] == "prm-lite"
    difference = card["teacher_agreement"]["mean_absolute_difference"]
    assert f"after   {difference:.2f}" in resumed.stdout
    assert card["training"]["data"].endswith("then gate.mp4 (model-labelled by prm-lite)")
    assert not list(output.rglob("*.png"))


@pytest.mark.slow
def test_a_nearly_empty_scene_teaches_no_false_counts(run_cli, data_directory, tmp_path):
    video = data_directory / "video/one-by-one-person-detection.mp4"
    recipe = write_text(
        tmp_path / "r.toml", f"extends = '{headtally.__path__[0]}/train/finetune.toml'\nsteps = 20"
    )
    options = ("--teacher=hanet-lite", "--model=hanet-nano", "--frames=20", "--precision=fp32")
    output = tmp_path / "model"
    process = run_cli(
        "train", video, *options, "--recipe", recipe, "--output", output, in_process=True
    )
    assert process.returncode == 0, process.stderr
    assert "in a blank frame" not in process.stderr
    assert open_model(output).card.teacher_agreement.mean_absolute_difference < 1
