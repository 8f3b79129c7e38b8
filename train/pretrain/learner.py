"""One network with its objective, its optimizer and the moving average of its weights."""

from __future__ import annotations

import copy
from typing import TypeVar

import torch
from torch import nn

from headtally.models import create
from headtally.models.hanet import CascadeNetwork
from headtally.models.prm import PRM
from headtally.train.losses import Batch

from .graphs import DEVICE, ReplayedFunction, autocast, compile_on_gpu
from .objectives import BatchObjective, DensityObjective, ScreenObjective
from .optimizer import CapturableOptimizer
from .patch_objective import PatchObjective
from .recipe import LearnerSettings
from .verifier_networks import ScreenNetwork

M = TypeVar("M", bound=nn.Module)

_WARMUP_STEPS = 150
_DECAY_SHARE = 0.8  # the last share of the schedule, over which the rate falls linearly
_MIN_FEATURE_FACTOR = 0.15


def create_network(name: str, pretrained: bool = False) -> nn.Module:
    return ScreenNetwork(pretrained) if name == "screen" else create(name, pretrained)


class Learner:
    def __init__(self, name: str, settings: LearnerSettings, batch: Batch, cc_max: float) -> None:
        """Each step reads the tensors of `batch`, which the caller overwrites between steps."""
        self.name, self.settings, self.step_count = name, settings, 0
        network = create_network(name, settings.pretrained)
        self.average = move_to_device(copy.deepcopy(network)).eval().requires_grad_(False)
        self._objective = _create_objective(network, batch, cc_max)
        move_to_device(self._objective).train()
        self._forward = compile_on_gpu(self._objective) if settings.compile else self._objective
        self._optimizer = CapturableOptimizer(self._objective, settings)
        self._batch = {key: value[: settings.batch_size] for key, value in batch.items()}
        self._feature_weight = torch.zeros((), device=DEVICE)
        self.mean_loss = torch.zeros((), device=DEVICE)
        self.step = ReplayedFunction(self._run_step)

    def set_progress(self, progress: float) -> None:
        """Set the schedule for the next step. `progress` runs from 0 to 1."""
        self.step_count += 1
        factor = min(1, self.step_count / _WARMUP_STEPS) * min(1, (1 - progress) / _DECAY_SHARE)
        self._optimizer.learning_rate.fill_(self.settings.learning_rate * max(factor, 0))
        feature_factor = max(_MIN_FEATURE_FACTOR, 1 - progress)
        self._feature_weight.fill_(self.settings.feature_weight * feature_factor)

    def _run_step(self) -> Batch:
        inputs = self._objective.prepare(self._batch) | {"feature_weight": self._feature_weight}
        self._objective.zero_grad()
        with autocast():
            loss = self._forward(inputs)
        loss.backward()
        self._optimizer.step()
        average, current = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.average, self._objective.network)
        )
        torch._foreach_lerp_(average, current, 1 - self.settings.ema_decay)
        self.mean_loss.lerp_(loss.detach(), 0.01)
        return {}


def move_to_device(module: M) -> M:
    return module.to(DEVICE).to(memory_format=torch.channels_last)


def _create_objective(network: nn.Module, example: Batch, cc_max: float) -> BatchObjective:
    if isinstance(network, PRM):
        return PatchObjective(network, cc_max)
    if isinstance(network, CascadeNetwork):
        return DensityObjective(network, example)
    return ScreenObjective(network)
