"""A run up to its export, which tests/cli/test_train.py covers."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.intervals import IntervalCalibration
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models.backend import TorchBackend
from headtally.runtime.counter import Counter
from headtally.train import loop, run_directory
from headtally.train.distributed import DistributedContext
from headtally.train.plan import plan_run
from headtally.train.recipe import Mix, Optimiser
from headtally.train.selection import weights
from tests.data.files import write_text
from tests.train.small import CPU, FINE_TUNING, flatten_weights, replace_learning_rate

SINGLE_PROCESS = DistributedContext(CPU)


@pytest.fixture(autouse=True)
def exports(monkeypatch):
    """The network, card and images of each `write_model` call."""
    calls = []
    monkeypatch.setattr(
        loop, "write_model", lambda n, c, _, __, images: calls.append((n, c, images))
    )
    return calls


@pytest.fixture
def get_log_text(caplog, monkeypatch):
    logger = logging.getLogger("headtally.train")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    return lambda: caplog.text


def interrupt_at(step):
    def on_step(progress, fraction, loss):
        if progress.step == step:
            raise KeyboardInterrupt

    return on_step


def test_resumed_run_matches_uninterrupted_run(spot_dataset, tmp_path, exports):
    uninterrupted = loop.train_model(spot_dataset, FINE_TUNING, tmp_path / "whole", SINGLE_PROCESS)
    with pytest.raises(KeyboardInterrupt):
        loop.train_model(
            spot_dataset, FINE_TUNING, tmp_path, SINGLE_PROCESS, on_step=interrupt_at(3)
        )
    partial_file = write_text(tmp_path / ".0123456789ab.partial.safetensors", "half a checkpoint")
    with pytest.raises(HeadtallyError, match="add --resume"):
        loop.train_model(spot_dataset, FINE_TUNING, tmp_path, SINGLE_PROCESS)
    steps, recipe = [], plan_run(None, resumed=tmp_path)
    resumed = loop.train_model(
        spot_dataset,
        recipe,
        tmp_path,
        SINGLE_PROCESS,
        True,
        lambda progress, *_: steps.append(progress.step),
    )
    assert (recipe, resumed, steps[0] > 1, steps[-1]) == (FINE_TUNING, uninterrupted, True, 4)
    assert torch.equal(flatten_weights(exports[0][0]), flatten_weights(exports[1][0]))
    assert not partial_file.exists()


def test_card_records_training_and_drift_uses_validation_images(
    spot_dataset, tmp_path, exports, get_log_text
):
    result = loop.train_model(
        spot_dataset, replace(FINE_TUNING, steps=1), tmp_path, SINGLE_PROCESS, resume=True
    )
    ((_, card, images),) = exports
    assert "no checkpoint yet" in get_log_text()
    assert card.training.data == "ShanghaiTech, then spots"
    assert [(a.split, a.mae) for a in card.accuracy] == [
        ("val", round(result.after.parts[""].mae, 2))
    ]
    assert images.held_out == [sample.image for sample in spot_dataset.split("val")]
    assert not set(images.calibration) & set(images.held_out)


def test_score_that_selected_the_weights_is_not_stored(
    spot_dataset, tmp_path, exports, monkeypatch
):
    monkeypatch.setattr(weights, "is_clearly_better", lambda *_: True)
    result = loop.train_model(spot_dataset, replace(FINE_TUNING, steps=3), tmp_path, SINGLE_PROCESS)
    ((_, card, _),) = exports
    assert (result.step, result.last_step, result.is_selected_by_validation) == (2, 3, True)
    assert (card.training.steps, card.accuracy) == (2, ())


def test_time_budget_ends_run(spot_dataset, tmp_path):
    history = []
    recipe = replace(FINE_TUNING, steps=10**9, minutes=0.005)
    loop.train_model(
        spot_dataset,
        recipe,
        tmp_path,
        SINGLE_PROCESS,
        on_step=lambda progress, fraction, _: history.append((progress.seconds, fraction)),
    )
    assert [seconds >= 0.3 for seconds, _ in history] == [False] * (len(history) - 1) + [True]
    assert history[-1][1] == 1


def test_initial_model_is_not_overwritten_by_worse_model(spot_dataset, tmp_path, exports, counter):
    directory = shutil.copytree(open_model("hanet-lite").directory, tmp_path / "mine")
    # Dense training labels, and validation labels that equal the model's current counts.
    crowd = spot_dataset.samples[-1].points.repeat(40, axis=0)
    samples = [
        replace(
            s, points=crowd[: round(counter.count(s.image).count)] if s.split == "val" else crowd
        )
        for s in spot_dataset.samples
    ]
    recipe = replace(
        replace_learning_rate(FINE_TUNING, 0.02), model=str(directory), validate_every=4
    )
    result = loop.train_model(
        replace(spot_dataset, samples=tuple(samples)), recipe, directory, SINGLE_PROCESS
    )
    assert (result.improved, result.replaced, exports) == (False, False, [])


def test_exported_model_is_calibrated(spot_dataset, tmp_path, exports, counter):
    Image.fromarray(draw_crowd(256, 256)).save(scene := tmp_path / "scene.png")
    before = counter.count(scene).count
    points = np.ones((round(1.2 * before), 2), np.float32)
    samples = tuple(Sample(scene, points, split) for split in ("train", "train", "val"))
    frozen_optimiser = Optimiser(rate=1e-9, freeze_norms=1)
    recipe = replace(FINE_TUNING, steps=1, level=True, optimiser=frozen_optimiser)
    result = loop.train_model(
        replace(spot_dataset, samples=samples), recipe, tmp_path / "out", SINGLE_PROCESS
    )
    ((network, card, _),) = exports
    after = Counter(card, TorchBackend(network)).count(scene).count
    assert after / before == pytest.approx(1.2, abs=0.06)
    assert result.after.parts[""].bias == pytest.approx(after - len(points), abs=0.01)


def test_resume_warns_of_changed_validation_and_rejects_changed_folds(
    spot_dataset, tmp_path, get_log_text
):
    loop.train_model(spot_dataset, replace(FINE_TUNING, steps=1), tmp_path, SINGLE_PROCESS)
    reduced_dataset = replace(
        spot_dataset, samples=(*spot_dataset.split("train"), spot_dataset.split("val")[0])
    )
    loop.train_model(
        reduced_dataset, replace(FINE_TUNING, steps=2), tmp_path, SINGLE_PROCESS, resume=True
    )
    assert "have changed since the run began" in get_log_text()
    with pytest.raises(HeadtallyError, match="started with no folds"):
        loop.train_model(
            reduced_dataset, replace(FINE_TUNING, folds=2), tmp_path, SINGLE_PROCESS, resume=True
        )


def test_only_parts_in_mix_are_validated(spot_dataset, tmp_path):
    parts = tuple(replace(s, part=part) for part in "ab" for s in spot_dataset.samples)
    recipe = replace(FINE_TUNING, steps=1, crops=replace(FINE_TUNING.crops, mix=(Mix("b"),)))
    result = loop.train_model(
        replace(spot_dataset, samples=parts), recipe, tmp_path, SINGLE_PROCESS
    )
    assert list(result.after.parts) == ["b"]


def test_locked_output_directory_is_rejected(spot_dataset, tmp_path):
    with (
        run_directory.lock_output_directory(tmp_path),
        pytest.raises(HeadtallyError, match="another run is writing"),
    ):
        loop.train_model(spot_dataset, FINE_TUNING, tmp_path, SINGLE_PROCESS)


def test_invalid_run_is_rejected(spot_dataset, tmp_path):
    with pytest.raises(HeadtallyError, match="too few training images"):
        loop.train_model(
            replace(spot_dataset, samples=spot_dataset.samples[:1]),
            FINE_TUNING,
            tmp_path,
            SINGLE_PROCESS,
        )
    with pytest.raises(HeadtallyError, match="3 processes cannot share a batch of 2"):
        loop.train_model(spot_dataset, FINE_TUNING, tmp_path, DistributedContext(CPU, 0, 3))
    with pytest.raises(HeadtallyError, match=r"sets scales to \[1\]"):
        loop.train_model(
            spot_dataset, replace(FINE_TUNING, settings={"scales": [1]}), tmp_path, SINGLE_PROCESS
        )


@pytest.mark.parametrize(("validation_count", "teacher"), [(10, ""), (9, ""), (10, "hanet-lite")])
def test_intervals_come_only_from_enough_true_labels(
    spot_dataset, tmp_path, exports, monkeypatch, validation_count, teacher
):
    inherited = IntervalCalibration(max_spread=123)
    model = open_model("hanet-lite")
    model = replace(model, card=replace(model.card, intervals=inherited))
    monkeypatch.setattr(loop, "open_model", lambda name: model)
    monkeypatch.setattr(loop, "calibrate_verifier", lambda *_: None)  # it takes seconds
    validation = [replace(s, split="val") for s in spot_dataset.samples[:validation_count]]
    samples = (*spot_dataset.split("train"), *validation)
    dataset = replace(spot_dataset, samples=samples, teacher=teacher)
    loop.train_model(dataset, replace(FINE_TUNING, steps=1), tmp_path, SINGLE_PROCESS)
    ((_, card, _),) = exports
    assert card.intervals != inherited
    assert (card.intervals is not None) == (validation_count == 10 and not teacher)
