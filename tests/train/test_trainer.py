"""Single-process and distributed steps. Under `torchrun`, this file is the worker script."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from headtally.train import trainer as trainer_module
from headtally.train.crops import CropSampler
from headtally.train.distributed import init_distributed
from headtally.train.recipe import Crops, Optimiser
from tests.train.small import MUON, create_trainer, flatten_weights

SGD = Optimiser("sgd", rate=1e-3)


def take_steps(trainer, dataset, steps, rank=0, world_size=1):
    sampler = CropSampler(dataset.samples, Crops(size=64, batch=4), 0)
    crops = (sampler.sample_batch(trainer.progress.step, rank, world_size) for _ in range(steps))
    return [trainer.step(trainer.objective.prepare(each), 0) for each in crops]


def compute_weight_updates(dataset, rank=0, world_size=1):
    """Return each optimiser's weight update, with the batch-norm statistics frozen."""
    updates = {}
    for settings in (SGD, MUON):
        trainer = create_trainer(replace(settings, freeze_norms=1), is_distributed=world_size > 1)
        initial_weights = flatten_weights(trainer.network)
        take_steps(trainer, dataset, 2, rank, world_size)
        updates[settings.kind] = flatten_weights(trainer.network) - initial_weights
    return updates


@pytest.fixture
def set_precision(monkeypatch):
    return lambda name: monkeypatch.setattr(
        trainer_module, "select_training_precision", lambda device: name
    )


@pytest.mark.slow
def test_two_processes_match_one_on_combined_batch(spot_dataset, tmp_path, set_precision):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launch, "-m", "tests.train.test_trainer", spot_dataset.root, tmp_path],
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=400,
    )
    set_precision("fp32")
    first, second = (safetensors.torch.load_file(tmp_path / str(rank)) for rank in range(2))
    for kind, expected in compute_weight_updates(spot_dataset).items():
        assert torch.equal(first[kind], second[kind])
        assert (first[kind] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("settings", [SGD, MUON], ids=["sgd", "muon"])
def test_restored_trainer_matches_saved_trainer(spot_dataset, tmp_path, settings):
    first, second = create_trainer(settings), create_trainer(settings)
    take_steps(first, spot_dataset, 2)
    first.keep_if_best(0.5)
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    assert take_steps(first, spot_dataset, 2) == take_steps(second, spot_dataset, 2)
    assert first.progress == second.progress
    for name in ("network", "averaged", "best"):
        assert torch.equal(
            flatten_weights(getattr(first, name)), flatten_weights(getattr(second, name))
        )


def test_damaged_or_mismatched_checkpoint_is_rejected(spot_dataset, tmp_path):
    trainer, path = create_trainer(SGD), tmp_path / "saved"
    take_steps(trainer, spot_dataset, 1)
    trainer.save(path)
    with pytest.raises(HeadtallyError, match="another network or optimiser"):
        create_trainer(Optimiser("adamw")).restore(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(HeadtallyError, match="damaged"):
        trainer.restore(path)


def test_only_lower_error_replaces_best_weights(spot_dataset):
    trainer = create_trainer(MUON)
    for error in (2, 1, 3):
        take_steps(trainer, spot_dataset, 1)
        trainer.keep_if_best(error)
        assert torch.equal(flatten_weights(trainer.best), flatten_weights(trainer.averaged)) == (
            error < 3
        )


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_mixed_precision_step_is_close_to_fp32(spot_dataset, set_precision, half):
    updates = []
    for name in ("fp32", half):
        set_precision(name)
        trainer = create_trainer(replace(SGD, freeze_norms=1))
        initial_weights = flatten_weights(trainer.network)
        take_steps(trainer, spot_dataset, 1)
        updates.append(flatten_weights(trainer.network) - initial_weights)
    assert 0 < (updates[1] - updates[0]).norm() < 0.1 * updates[0].norm()


def test_divergence_raises_with_remedy(spot_dataset):
    with pytest.raises(HeadtallyError, match="lower the recipe's rate"):
        take_steps(create_trainer(replace(SGD, rate=1e30)), spot_dataset, 5)


if __name__ == "__main__":
    trainer_module.select_training_precision = lambda device: "fp32"
    torch.cuda.is_available = lambda: False
    with init_distributed() as distributed:
        updates = compute_weight_updates(
            open_dataset(Path(sys.argv[1])), distributed.rank, distributed.size
        )
        safetensors.torch.save_file(updates, Path(sys.argv[2], str(distributed.rank)))
