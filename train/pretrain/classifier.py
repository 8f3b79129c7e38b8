"""Train the verifier's classifier: extract frozen DINOv2 tokens once, then fit the head to them.

python -m train.pretrain.classifier RECIPE ShanghaiTech negatives/train runs/pretrain
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import typer
from torch import Tensor, nn

from headtally.data import Sample, open_dataset
from headtally.files import write_file
from headtally.settings import build_settings, read_toml

from .atlas import ImageAtlas, load_images
from .graphs import DEVICE, autocast
from .objectives import compute_verifier_loss, label_cells
from .recipe import CropRecipe
from .sampler import CropSampler
from .verifier_networks import ClassifierNetwork

_SHARD_COUNT = 8  # an atlas of all the images takes 13 GB
_MIN_LABELLED_TOKENS = 20
_EMPTY_TOKEN_SHARE = 0.5  # neighbouring tokens of a negative are nearly identical
_BATCH_SIZE = 2048

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassifierRecipe:
    crops: CropRecipe
    tiles_per_shard: int
    shards: int
    """How many shards are visited. After the last one, the first is sampled again."""
    steps: int
    learning_rate: float
    weight_decay: float
    seed: int = 0


def train_classifier(recipe: Path, data: Path, negatives: Path, output_directory: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    settings = build_settings(ClassifierRecipe, read_toml(recipe), str(recipe))
    torch.manual_seed(settings.seed)
    network = ClassifierNetwork(pretrained=True).to(DEVICE).eval()
    network.round_backbone_weights()
    samples, paths = open_dataset(data).split("train"), sorted(negatives.glob("*.jpg"))
    tokens, labels = zip(*_extract_tokens(network, settings, samples, paths), strict=True)
    fit_head(network.head, torch.cat(tokens), torch.cat(labels), settings)
    state = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    write_file(output_directory / "classifier.safetensors", safetensors.torch.save(state))


def fit_head(head: nn.Module, tokens: Tensor, has_head: Tensor, recipe: ClassifierRecipe) -> None:
    """Fit `head` to N x C `tokens`. Those without a head come from images without people."""
    optimizer = torch.optim.AdamW(head.train().parameters(), weight_decay=recipe.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, recipe.learning_rate, recipe.steps)
    for _ in range(recipe.steps):
        index = torch.randint(len(tokens), (_BATCH_SIZE,))
        logits = head(tokens[index].float())[:, 0]
        optimizer.zero_grad()
        compute_verifier_loss(logits, has_head[index], ~has_head[index]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
    head.eval()


@torch.no_grad()
def _extract_tokens(
    network: ClassifierNetwork,
    recipe: ClassifierRecipe,
    samples: Sequence[Sample],
    negatives: Sequence[Path],
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the labelled tokens of each tile, and whether each holds a head."""
    for shard_index in range(recipe.shards):
        shard = slice(shard_index % _SHARD_COUNT, None, _SHARD_COUNT)
        atlas = ImageAtlas(load_images(samples[shard], negatives[shard]), DEVICE)
        sampler, tile_count = CropSampler(atlas, recipe.crops, 1), 0
        while tile_count < recipe.tiles_per_shard:
            batch = sampler.sample_batch()
            has_head, is_empty = (mask.flatten() for mask in label_cells(batch, network.grid_size))
            if (has_head | is_empty).sum() >= _MIN_LABELLED_TOKENS:
                is_sampled = torch.rand(len(is_empty), device=DEVICE) < _EMPTY_TOKEN_SHARE
                is_kept, tile_count = has_head | (is_empty & is_sampled), tile_count + 1
                with autocast():
                    tokens = network.extract_tokens(batch["image"])
                yield tokens[0, is_kept].half(), has_head[is_kept]
        log.info("shard %d of %d is extracted", shard_index + 1, recipe.shards)


if __name__ == "__main__":
    typer.run(train_classifier)
