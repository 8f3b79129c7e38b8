"""Training on a real GPU, for `make test-gpu`."""

import os
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from headtally.data import open_dataset  # noqa: E402
from headtally.train import loop  # noqa: E402
from headtally.train.distributed import DistributedContext  # noqa: E402
from headtally.train.plan import plan_run  # noqa: E402
from tests.data.files import write_camera_dataset  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("HEADTALLY_GPU"), reason="run by `make test-gpu`"),
]


@pytest.mark.parametrize("model", ["hanet-lite", "prm-lite"])
def test_fine_tuning_learns_a_new_kind_of_head(model, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "write_model", lambda *_: None)  # the export runs on the CPU
    recipe = replace(plan_run(None, model), steps=200)
    spots = open_dataset(write_camera_dataset(tmp_path / "spots"))
    outcome = loop.train_model(
        spots, recipe, tmp_path / "model", DistributedContext(torch.device("cuda", 0))
    )
    assert outcome.after.error < outcome.before.error / 2
