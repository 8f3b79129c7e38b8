"""The training state, the optimisation step and the checkpoint."""

from __future__ import annotations

import copy
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from headtally.errors import HeadtallyError
from headtally.files import replace_atomically
from headtally.models import Network
from headtally.train.losses import Batch, Objective
from headtally.train.optimisers import Optimisers
from headtally.train.recipe import Optimiser

CHECKPOINT_FORMAT = 1

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class TrainingProgress:
    """The progress of a run. Stored in the checkpoint."""

    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    """The step of `Trainer.best`, or 0 before the first validation."""
    best_error: float | None = None


class Trainer:
    """Trains `network`, which `objective` contains.

    With `is_distributed`, each step averages the gradients over the process group.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        settings: Optimiser,
        device: torch.device,
        is_distributed: bool = False,
    ) -> None:
        objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network, self.objective, self.progress = network, objective, TrainingProgress()
        self._settings, self._device = settings, device
        try:
            self._frozen = [network.get_submodule(name) for name in settings.frozen]
        except AttributeError as error:
            raise HeadtallyError(f"optimiser.frozen names an unknown module: {error}") from error
        for module in self._frozen:
            module.requires_grad_(False)
        self.averaged = copy.deepcopy(network).eval().requires_grad_(False)
        self.best = copy.deepcopy(self.averaged)
        self._ema_tensors, self._network_tensors = (
            _list_float_tensors(self.averaged),
            _list_float_tensors(network),
        )
        self._norms_frozen: bool | None = None
        self._optimisers = Optimisers(network, settings)
        self.precision = select_training_precision(device)
        # Small gradients underflow in FP16. The losses are sums, so the scale may start low.
        self._scaler = torch.amp.GradScaler(device.type, 256, enabled=self.precision == "fp16")
        self._loss: nn.Module = objective
        if (
            is_distributed
        ):  # a static graph may leave weights unused, as one of PRM's ablations does
            self._loss = nn.parallel.DistributedDataParallel(objective, static_graph=True)

    def step(self, batch: Batch, progress: float) -> float:
        """Take one step on a prepared batch at `progress` (0 to 1), and return the loss."""
        optimisers: Any = self._optimisers  # has the optimiser methods that the scaler calls
        batch = {name: each.to(self._device, non_blocking=True) for name, each in batch.items()}
        self._set_modes(progress)
        self.network.zero_grad()
        with torch.autocast(
            self._device.type, _HALF_DTYPES.get(self.precision), self.precision != "fp32"
        ):
            loss = self._loss(batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(optimisers)
        if self._settings.kind != "sgd":  # one dense crop must not dominate the running moments
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self._scaler.step(optimisers, self.progress.step, progress)
        self._scaler.update()
        self.progress.step += 1
        self._update_average()
        # Read the loss last: it synchronises the GPU, which would idle while the rest is queued.
        if not math.isfinite(value := float(loss.detach())):
            raise HeadtallyError(
                f"the loss is not finite at step {self.progress.step}; lower the recipe's rate"
            )
        return value

    def keep_if_best(self, error: float) -> None:
        """Copy the EMA weights to `best` if their validation `error` is the lowest so far."""
        if self.progress.best_error is None or error < self.progress.best_error:
            self.progress.best_error, self.progress.best_step = error, self.progress.step
            self.best.load_state_dict(self.averaged.state_dict())

    def save(self, path: Path) -> None:
        states = {name: part.state_dict() for name, part in self._get_checkpoint_modules().items()}
        tensors = {
            f"{part}/{name}": value.cpu().contiguous()
            for part, state in (states | {"optimiser": self._optimisers.get_state()}).items()
            for name, value in state.items()
        }
        metadata = {"format": str(CHECKPOINT_FORMAT), "position": json.dumps(asdict(self.progress))}
        with replace_atomically(path) as temporary:
            safetensors.torch.save_file(tensors, temporary, metadata)

    def restore(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
            if metadata["format"] != str(CHECKPOINT_FORMAT):
                raise HeadtallyError(f"{path} is from a newer headtally; upgrade to resume it")
            tensors = safetensors.torch.load_file(path)
            for name, part in self._get_checkpoint_modules().items():
                part.load_state_dict(_select_prefix(tensors, name))
            self._optimisers.load_state(_select_prefix(tensors, "optimiser"))
            self.progress = TrainingProgress(**json.loads(metadata["position"]))
        except (safetensors.SafetensorError, RuntimeError, LookupError, TypeError) as error:
            raise HeadtallyError(
                f"{path} is damaged, or from another network or optimiser; resume with the "
                "recipe that started the run, or choose another --output"
            ) from error

    def _get_checkpoint_modules(self) -> dict[str, nn.Module]:
        return {"network": self.network, "averaged": self.averaged, "best": self.best}

    def _set_modes(self, progress: float) -> None:
        freeze_norms = (
            bool(self._settings.freeze_norms) and progress >= 1 - self._settings.freeze_norms
        )
        if freeze_norms == self._norms_frozen:
            return
        self.network.train()
        eval_modules, self._norms_frozen = list(self._frozen), freeze_norms
        if freeze_norms:
            eval_modules += [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d)]
        for module in eval_modules:
            module.eval()

    def _update_average(self) -> None:
        step = self.progress.step
        decay = min(self._settings.average, step / (step + 9))  # EMA warm-up
        torch._foreach_lerp_(self._ema_tensors, self._network_tensors, 1 - decay)


def _list_float_tensors(network: Network) -> list[Tensor]:
    return [each for each in network.state_dict().values() if each.is_floating_point()]


def _select_prefix(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {k.partition("/")[2]: v for k, v in tensors.items() if k.startswith(f"{part}/")}


def select_training_precision(device: torch.device) -> str:
    """Return BF16 if it is native (emulation is slower than FP32), or FP16 on older GPUs."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
