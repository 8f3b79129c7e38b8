"""The training loop: one batch per iteration, and one step of each network on it."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import functional as F

from headtally.data import Dataset
from headtally.files import write_file
from headtally.models import Network, create
from headtally.models.hanet import CascadeNetwork
from headtally.models.serialization import build_model_card
from headtally.train.losses import Batch
from headtally.train.patch_loss import compute_max_patch_count
from headtally.train.validation import validate_network

from .atlas import ImageAtlas, load_images
from .graphs import DEVICE, ReplayedFunction, autocast, compile_on_gpu
from .learner import Learner, move_to_device
from .objectives import compute_density_target
from .recipe import PretrainingRecipe
from .sampler import HEAD_MAP_STRIDE, CropSampler

_CHECKPOINT_SECONDS = 60

log = logging.getLogger(__name__)


class PretrainingRun:
    """Writes `<network>.safetensors` and `<network>.json` into `output_directory`."""

    def __init__(
        self,
        recipe: PretrainingRecipe,
        dataset: Dataset,
        negatives: Sequence[Path],
        output_directory: Path,
    ) -> None:
        self.recipe, self._dataset, self._output_directory = recipe, dataset, output_directory
        torch.manual_seed(recipe.seed)
        torch.backends.cudnn.benchmark = True
        samples = dataset.split("train")
        self._cc_max = float(compute_max_patch_count(samples))
        batch_size = max(settings.batch_size for settings in recipe.learners.values())
        images = load_images(samples, negatives)
        atlas = ImageAtlas([image.resize(recipe.image_scale) for image in images], DEVICE)
        log.info("loaded %d images", len(atlas.groups))
        self._sampler = CropSampler(atlas, recipe.crops, batch_size)
        self._teacher: CascadeNetwork | None = None
        if recipe.teacher:
            teacher = create(recipe.teacher)
            assert isinstance(teacher, CascadeNetwork)
            self._teacher = move_to_device(teacher).eval().requires_grad_(False)
            self._extract_teacher_features = compile_on_gpu(teacher.extract_features)
        self._producer = ReplayedFunction(self._produce_batch)
        self._batch = {name: value.clone() for name, value in self._producer.outputs.items()}
        self._learners = []
        for name, settings in recipe.learners.items():
            self._learners.append(Learner(name, settings, self._batch, self._cc_max))
            log.info("%s is ready", name)
        torch.backends.cudnn.benchmark = False  # validation images have many sizes

    def train(self) -> None:
        if self._teacher is not None:
            path = self._output_directory / f"{self.recipe.teacher}.safetensors"
            self._teacher.load_state_dict(safetensors.torch.load_file(path))
        learners, start_time, next_checkpoint = self._learners, time.monotonic(), 1
        self._producer.launch()
        while learners:
            elapsed = time.monotonic() - start_time
            is_checkpoint_due = elapsed > next_checkpoint * _CHECKPOINT_SECONDS
            next_checkpoint += is_checkpoint_due
            for learner in list(learners):
                progress = elapsed / (self.recipe.seconds * learner.settings.time_share)
                if progress >= 1 or is_checkpoint_due:
                    self._save(learner, elapsed, is_final=progress >= 1)
                if progress >= 1:
                    learners.remove(learner)
                learner.set_progress(progress)
            self._run_iteration()

    def _run_iteration(self) -> None:
        self._producer.wait()
        for name, value in self._producer.outputs.items():
            self._batch[name].copy_(value)
        if DEVICE.type == "cuda":  # the schedule follows the clock, so the queue must stay short
            torch.cuda.current_stream().synchronize()
        self._producer.launch()
        for learner in self._learners:
            learner.step.launch()
        for learner in self._learners:
            learner.step.wait()

    @torch.no_grad()
    def _produce_batch(self) -> Batch:
        batch = self._sampler.sample_batch()
        batch["density"] = compute_density_target(batch["heads"], CascadeNetwork.stride)
        if self._teacher is None:
            return batch
        with autocast():
            deep, head = self._extract_teacher_features(batch["image"])
        weight, factor = self.recipe.label_weight, CascadeNetwork.stride // HEAD_MAP_STRIDE
        taught = self._teacher.compute_density(head.float()) * (1 - batch["is_negative"])
        enlarged = F.interpolate(taught, scale_factor=factor) / factor**2
        return batch | {
            "density": taught.lerp(batch["density"], weight),
            "heads": enlarged.lerp(batch["heads"], weight),
            "deep_features": deep.bfloat16(),
            "head_features": head.bfloat16(),
        }

    def _save(self, learner: Learner, seconds: float, is_final: bool) -> None:
        network, name = learner.average, learner.name
        state = {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
        write_file(self._output_directory / f"{name}.safetensors", safetensors.torch.save(state))
        record = {
            "steps": learner.step_count,
            "seconds": seconds,
            "cc_max": self._cc_max,
            "recipe": asdict(self.recipe),
        }
        write_file(self._output_directory / f"{name}.json", json.dumps(record))
        log.info("%s: step %d, loss %.2f", name, learner.step_count, float(learner.mean_loss))
        if is_final and isinstance(network, Network):
            scores = validate_network(
                network, build_model_card(name, network), self._dataset.split("val")
            )
            log.info("%s: validation MAE %s", name, scores)
