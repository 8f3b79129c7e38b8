"""Model directories and checkpoints of commit 0d261c2; see generate_training_fixtures.py."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors

import headtally
from headtally.data import open_dataset
from headtally.modelcard import open_model
from headtally.train import loop, trainer
from headtally.train.distributed import DistributedContext
from headtally.train.plan import plan_run
from tests.train.small import CPU

ARCHIVE = Path(__file__).with_name("training_0d261c2.tar.xz")


@pytest.fixture(params=["hanet-lite", "prm-lite"])
def directory(request, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)  # the stored recipe names its initial model by a relative path
    return Path(request.param)


@pytest.fixture
def expected(directory):
    return json.loads((directory / "expected.json").read_text())


def resume_run(directory, on_step, **changes):
    recipe = replace(plan_run(None, resumed=directory / "run"), **changes)
    dataset, context = open_dataset(Path("data")), DistributedContext(CPU)
    return loop.train_model(dataset, recipe, directory / "run", context, True, on_step)


def read_progress(directory):
    with safetensors.safe_open(directory / "run/checkpoint.safetensors", "pt") as checkpoint:
        return json.loads(checkpoint.metadata()["position"])


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_model_directory_gives_the_same_count(directory, expected, backend):
    result = headtally.load(directory / "model", backend=backend).count("data/9.png")
    assert result.count == pytest.approx(expected["count"], rel=1e-3)


def test_resumed_run_has_the_same_losses(directory, expected, monkeypatch):
    monkeypatch.setattr(trainer, "select_training_precision", lambda device: "fp32")
    monkeypatch.setattr(loop, "write_model", lambda *_: None)
    losses = {}
    result = resume_run(directory, lambda progress, _, loss: losses.update({progress.step: loss}))
    assert losses == pytest.approx(dict(zip((4, 5, 6), expected["losses"], strict=True)), rel=1e-3)
    assert (result.step, result.last_step) == (6, 6)


def test_stored_best_error_is_converted_from_mae_to_block_error(directory, monkeypatch):
    monkeypatch.setattr(loop, "write_model", lambda *_: None)
    validations, validate_network = [], loop.validate_network

    def record_validation(*arguments):
        validation = validate_network(*arguments)
        # These images are single blocks, so the two errors would otherwise be equal.
        images = [replace(image, blocks=(image.total + 1,)) for image in validation.images]
        validations.append(replace(validation, images=tuple(images)))
        return validations[-1]

    monkeypatch.setattr(loop, "validate_network", record_validation)
    stored = read_progress(directory)
    resume_run(directory, lambda *_: None, steps=stored["step"])
    rescored = read_progress(directory)
    assert rescored["best_step"] == stored["best_step"] == 2
    assert stored["best_error"] == pytest.approx(validations[-1].error, rel=1e-4)
    assert rescored["best_error"] == validations[-1].relative_block_error > stored["best_error"]


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["hanet-lite"], indirect=True)
def test_command_line_resumes_and_exports(directory, run_cli):
    output = directory / "run"
    process = run_cli("train", "data", "--output", output, "--resume", "--precision=fp32")
    assert process.returncode == 0, process.stderr
    assert "resuming at step 3" in process.stderr
    assert open_model(output).card.training.steps == 6
    assert headtally.load(output).count("data/9.png").count > 0
