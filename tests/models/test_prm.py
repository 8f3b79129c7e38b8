import numpy as np
import pytest
import torch

import headtally
from headtally import Counter
from headtally.export.model_directory import write_model
from headtally.media.images import read_image
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models import create
from headtally.models.backend import TorchBackend
from headtally.models.prm_reference import count_patch_by_patch
from headtally.models.serialization import build_model_card, load_network
from headtally.runtime.loading import load_backend
from headtally.train import patch_loss
from headtally.train.crops import Crop
from headtally.train.patch_loss import PatchObjective
from headtally.train.recipe import Loss, Optimiser
from headtally.train.trainer import Trainer

ABLATIONS = [
    {},
    *({"branches": number} for number in (1, 2, 4)),
    {"units": 2, "unit_layers": 2},
    *({"branch_out": block, "late_blocks": 2} for block in (1, 3, 4)),
    *({"vacm": kind} for kind in ("late-early", "early-early", "late-late", "none")),
    {"rescale": False},
]


def draw_dotted_patch(heads):
    """A patch with four identical quarters, so that learning one view of it is enough."""
    quarter = np.random.default_rng(heads).uniform(0, 122, (heads // 4, 2)).astype(np.float32)
    points = np.concatenate([quarter + np.float32([x, y]) for x in (0, 128) for y in (0, 128)])
    pixels = np.full((256, 256, 3), 200, np.uint8)
    for x, y in points.astype(int):
        pixels[y : y + 5, x : x + 5] = 20
    return Crop(pixels, points)


def create_trainer(network):
    objective = PatchObjective(network, Loss("squared"), cc_max=100)
    settings = Optimiser(rate=1e-3, warmup_steps=5, decay=0.6, freeze_norms=0.3)
    return Trainer(network, objective, settings, torch.device("cpu"))


@pytest.mark.parametrize(("misrouted", "sides"), [(0, {256}), (1, {128, 256})])
def test_empty_patch_is_upscaled_only_if_misrouted(misrouted, sides):
    objective = PatchObjective(create("prm-lite"), Loss(misrouted=misrouted), cc_max=100)
    empty = [Crop(np.full((256, 256, 3), n, np.uint8), np.zeros((0, 2), "f4")) for n in range(24)]
    assert {patch_loss.VIEWS[view].side for view in objective.prepare(empty)["views"]} == sides


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_every_ablation_trains_one_step_and_exports(ablation, tmp_path):
    torch.manual_seed(0)
    network = create("prm", **{"width": 8, "units": 1, "late_blocks": 1} | ablation)
    trainer = create_trainer(network)
    trainer.step(trainer.objective.prepare([draw_dotted_patch(4), draw_dotted_patch(40)]), 0)
    unused = [name for name, p in network.named_parameters() if p.grad is None]
    assert bool(unused) == (ablation.get("vacm") == "early-early"), unused  # it joins no late block
    model = write_model(network.eval(), build_model_card("prm", network), tmp_path, "fp32")
    counter = Counter(model.card, load_backend(model, "onnxruntime", "fp32"))
    scene = draw_crowd(300, 200)
    assert counter.count(scene).count == pytest.approx(count_patch_by_patch(network, scene), 1e-3)


@pytest.mark.slow
def test_the_full_network_overfits_a_few_images(monkeypatch):
    monkeypatch.setattr("headtally.train.trainer.select_training_precision", lambda device: "fp32")
    for augmentation in ("_BORDER_PROBABILITY", "_ROUTING_NOISE"):
        monkeypatch.setattr(patch_loss, augmentation, 0)
    torch.manual_seed(0)
    network, crops, steps = (
        create("prm"),
        [draw_dotted_patch(heads) for heads in (0, 4, 12, 40)],
        50,
    )
    trainer = create_trainer(network)
    for step in range(steps):
        trainer.step(trainer.objective.prepare(crops), step / steps)
    counter = Counter(build_model_card("prm", network), TorchBackend(network.eval()))
    results = list(counter.count_many(crop.pixels for crop in crops))
    assert [result.maps["classes"].item() for result in results] == [0, 1, 2, 3]
    assert [result.count for result in results] == pytest.approx([0, 4, 12, 40], rel=0.2, abs=1)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_batched_counts_match_the_reference_on_real_images(data_directory, backend):
    names = [("A", 1), ("B", 2), ("A", 3), ("A", 4), ("A", 5)]
    paths = [
        data_directory / f"ShanghaiTech/part_{p}/train_data/images/IMG_{n}.jpg" for p, n in names
    ]
    network = load_network(open_model("prm-lite"))
    counter = headtally.load("prm-lite", backend=backend, precision="fp32")
    batched = [result.count for result in counter.count_many(paths)]
    expected = [count_patch_by_patch(network, read_image(path)) for path in paths]
    assert batched == pytest.approx(expected, rel=1e-3)
    assert batched == pytest.approx([counter.count(path).count for path in paths], rel=1e-5)
