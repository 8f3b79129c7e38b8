"""A recipe: all settings of a training run, read from a TOML file."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from headtally.errors import HeadtallyError
from headtally.settings import build_settings, read_toml

MIN_FRAME_COUNT = 10


@dataclass(frozen=True)
class Mix:
    """One source of crops."""

    part: str = ""
    """A part of the data set, such as `part_A`. Empty for all of it."""
    share: float = 1.0
    scale: tuple[float, float] = (1.0, 1.0)
    """Images are resized by a factor drawn log-uniformly from this range."""
    stretch: float = 1.0
    """The maximum factor by which the aspect ratio is then changed, in either direction."""
    tilt: float = 0.0
    """The maximum rotation in degrees, in either direction, of the `sharp` crops."""

    def __post_init__(self) -> None:
        if self.share <= 0 or not 0 < self.scale[0] <= self.scale[1]:
            raise ValueError("share must be above 0, and scale a range above 0, low then high")
        if not 1 <= self.stretch <= 2:
            raise ValueError("stretch must be from 1 to 2")
        if not 0 <= self.tilt <= 180:
            raise ValueError("tilt must be from 0 to 180")


@dataclass(frozen=True)
class Crops:
    size: int = 256
    """The side of a training input, in pixels."""
    batch: int = 8
    """Inputs per step, over all processes."""
    per_image: int = 1
    """The number of consecutive crops from one image."""
    mosaic: float = 0.0
    """The probability that an input is four crops, which decorrelates pooled and local features."""
    mix: tuple[Mix, ...] = (Mix(),)
    empty: float = 0.0
    """The probability that a crop is a generated scene without people."""
    backgrounds: str = ""
    """A directory of photographs without people, the source of half of the `empty` crops."""
    blank: float = 0.0
    """The probability of a featureless input, as from a covered lens or a dark room."""
    sharp: float = 0.0
    """The probability that a crop is resized bicubically, which keeps its fine detail.

    A network that has seen only softened crops overcounts real images by a tenth.
    """
    flip: float = 0.5
    grey: float = 0.0
    colour: float = 0.0
    """The probability of a change in brightness, contrast, gamma and white balance."""
    camera: float = 0.0
    """The probability of each of: blur, sensor noise, low light, JPEG compression."""

    def __post_init__(self) -> None:
        if self.size < 32 or self.size % 16:
            raise ValueError("size must be a multiple of 16, from 32 up")
        if min(self.batch, self.per_image, len(self.mix)) < 1:
            raise ValueError("batch and per_image must be 1 or more, and mix needs an entry")
        for name in ("mosaic", "empty", "blank", "sharp", "flip", "grey", "colour", "camera"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is a probability, from 0 to 1")


@dataclass(frozen=True)
class Loss:
    kind: Literal["poisson", "squared"] = "poisson"
    sigma: float = 3.0
    """The standard deviation of each head's Gaussian, in pixels."""
    adaptive: bool = False
    """Take each head's sigma from its distance to its neighbours."""
    blocks: float = 0.0
    """The weight of the absolute error of sums over blocks of 4, 8 and 16 cells."""
    slack: float = 0.0
    """The smooth-L1 beta of the block loss, in people.

    The L1 loss is minimised by the median, which is 0 where a head may or may not fall in the
    block. With a beta of 0, large and scattered heads are therefore undercounted.
    """
    teacher: str = ""
    """The source of initial stem weights: a trained hanet-lite, for prm-lite's two stems."""
    imitate: str = ""
    """The distillation teacher: its densities replace the labels in crops with people.

    The network loses false positives, and keeps the teacher's counts of real crowds.
    """
    labels: float = 0.0
    """With `imitate`: the labels' share of the target. The teacher's density is the remainder."""
    features: float = 0.0
    """With `imitate`: the weight of the error against the teacher's features."""
    misrouted: float = 0.0
    """PRM only: the probability that a patch is counted as if its class were a random one.

    Without it the counter never sees an enlarged patch that is not dense.
    """

    def __post_init__(self) -> None:
        if self.sigma <= 0 or min(self.blocks, self.slack, self.features) < 0:
            raise ValueError("sigma must be above 0, and blocks, slack and features 0 or more")
        if not 0 <= self.labels <= 1:
            raise ValueError("labels is a share, from 0 to 1")
        if not 0 <= self.misrouted <= 1:
            raise ValueError("misrouted is a probability, from 0 to 1")


@dataclass(frozen=True)
class Optimiser:
    kind: Literal["adamw", "muon", "sgd"] = "adamw"
    rate: float = 1e-3
    backbone_rate: float | None = None
    weight_decay: float = 0.02
    momentum: float = 0.95
    warmup_steps: int = 0
    decay: float = 0.0
    """The final fraction of the run, over which the learning rate decays linearly to zero."""
    average: float = 0.0
    """The EMA decay of the weights, per step. The EMA weights are validated and exported."""
    frozen: tuple[str, ...] = ()
    """Modules that do not learn, such as `backbone.stem`."""
    freeze_norms: float = 0.0
    """The final fraction of the run, over which batch norms use their running statistics."""
    freeze_norms_below: float = 0.0
    """The mean count of the training images under which a trained model keeps those statistics.

    Those of a nearly empty scene magnify its noise, and the model then counts people in any frame.
    """

    def __post_init__(self) -> None:
        if self.rate <= 0 or not 0 <= self.average < 1:
            raise ValueError("rate must be above 0, and average from 0 to under 1")
        if not (0 <= self.decay <= 1 and 0 <= self.freeze_norms <= 1):
            raise ValueError("decay and freeze_norms are fractions of the run, from 0 to 1")


@dataclass(frozen=True)
class Labelling:
    teacher: str = ""
    """The model that labels the frames, in place of label files. Unrelated to `Loss.teacher`."""
    frames: int = 100
    """The maximum number of frames that are taken from the data."""

    def __post_init__(self) -> None:
        if self.frames < MIN_FRAME_COUNT:
            raise ValueError(f"frames must be {MIN_FRAME_COUNT} or more")


@dataclass(frozen=True)
class Recipe:
    """The run ends at the first of `steps`, `epochs` and `minutes` that is set and reached."""

    model: str = "hanet-lite"
    start: Literal["trained", "imagenet", "random"] = "imagenet"
    """`trained` fine-tunes the shipped model or model directory that `model` names."""
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    validate_every: int = 500
    """In steps."""
    folds: int | None = None
    """Train this many models, each tested on its own fold of all the images."""
    level: bool = False
    """Bias calibration: at the end, scale the counts to the training images' total."""
    crops: Crops = Crops()
    loss: Loss = Loss()
    optimiser: Optimiser = Optimiser()
    labelling: Labelling = Labelling()

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.steps, self.epochs, self.minutes) if limit is not None]
        if not limits or min(*limits, self.validate_every) <= 0 or self.seed < 0:
            raise ValueError(
                "set steps, epochs or minutes above 0; validate_every must be above 0, seed >= 0"
            )
        if self.folds is not None and self.folds < 2:
            raise ValueError("folds must be 2 or more")


def read_recipe(path: Path) -> Recipe:
    """Read a recipe. One that sets `extends = "other.toml"` states only what differs from it."""
    return build_settings(Recipe, _read_merged_values(path, ()), str(path))


def _read_merged_values(path: Path, visited: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in visited:
        raise HeadtallyError(f"{path} extends itself")
    values = read_toml(path)
    if "extends" not in values:
        return values
    base = _read_merged_values(path.parent / str(values.pop("extends")), (*visited, path.resolve()))
    for key, value in values.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        base[key] = base[key] | value if are_tables else value
    return base
