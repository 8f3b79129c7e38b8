"""The settings of a run, in which several networks learn from the same batches."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CropSource:
    group: str
    """A part of the data set, or one of the groups that `load_images` adds."""
    share: float
    scale: tuple[float, float] = (1.0, 1.0)
    """The range of the log-uniform resize factor. With (1, 1), pixels are copied exactly."""


@dataclass(frozen=True)
class CropRecipe:
    size: int
    sources: tuple[CropSource, ...]
    mosaic: float = 0.0
    """The probability that a crop consists of four images."""
    overlay: float = 0.0
    """The probability that random blobs of one image are pasted over another."""
    reflect: bool = False
    """Fill the area outside an image with its unlabelled reflection, not with black."""
    stretch: float = 1.25
    """The largest factor between the horizontal and the vertical scale."""


@dataclass(frozen=True)
class LearnerSettings:
    batch_size: int
    """The number of crops that this network takes from each batch."""
    learning_rate: float
    weight_decay: float
    ema_decay: float
    pretrained: bool = False
    rate_factors: dict[str, float] = field(default_factory=dict)
    """Learning rate factors by parameter name prefix. These parameters use AdamW, not Muon."""
    feature_weight: float = 0.0
    """The initial weight of the squared error against the teacher's features."""
    time_share: float = 1.0
    """The share of the run's `seconds` after which this network's schedule ends."""
    compile: bool = True


@dataclass(frozen=True)
class PretrainingRecipe:
    seconds: float
    crops: CropRecipe
    learners: dict[str, LearnerSettings]
    """By network name."""
    seed: int = 0
    image_scale: float = 1.0
    """All images are first resized by this factor, which saves memory if crops are small."""
    teacher: str = ""
    """The network, already trained into the output directory, that the learners imitate."""
    label_weight: float = 1.0
    """The labels' share of the density target. The teacher's density is the remainder."""
