"""The state that all sections share: the plan, the images and the models."""

from __future__ import annotations

import copy
import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import onnx
from PIL import Image, ImageOps

from headtally import Counter, HeadtallyError
from headtally.backends.base import read_model_graphs
from headtally.data import Dataset, Sample
from headtally.export.model_directory import ExportImages, write_model
from headtally.media.images import read_image, read_pixel_count
from headtally.modelcard import CARD_FILENAME, Model, list_shipped_models, open_model
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.models.serialization import build_model_card, is_imported, load_network

from .machine import DEVICE
from .networks import (
    BenchmarkModel,
    create_untrained_network,
    prepare_command,
    prepare_counter,
)
from .plan import BenchmarkPlan, Size
from .timing import BenchmarkCase, CountFunction

LITE_MODELS = ("hanet-lite", "prm-lite")
NANO_MODEL = "hanet-nano"

_get_pixel_count = cache(read_pixel_count)
# Differs from every Part A size, and contains one patch.
_WARM_UP_SIZE = (328, 264)
# Images to calibrate an untrained network; as many again measure its drift.
_CALIBRATION_IMAGE_COUNT = 4


class BenchmarkContext:
    def __init__(
        self,
        plan: BenchmarkPlan,
        dataset: Dataset,
        scratch: Path,
        directories: Sequence[Path] = (),
        exports: Path | None = None,
    ) -> None:
        self.plan, self.dataset, self.scratch = plan, dataset, scratch
        self._export_directory = exports or scratch
        self.test = dataset.split("test")
        self.part_a = [sample for sample in self.test if sample.part == "part_A"]
        if not self.part_a:
            raise HeadtallyError(f"{dataset.root} does not hold ShanghaiTech's Part A test split")
        self._training_samples = dataset.split("train")
        cached_exports = [
            card.parent for card in sorted(self._export_directory.glob(f"*/{CARD_FILENAME}"))
        ]
        model_sources: list[str | Path] = [*cached_exports, *list_shipped_models(), *directories]
        self._models = {_get_model_name(model): model for model in map(open_model, model_sources)}
        self._networks: dict[str, Network] = {}
        self._export_errors: dict[str, Exception] = {}
        self._file_indices = itertools.count()

    def sample_images(
        self, case_group: str, candidates: Sequence[Sample] | None = None
    ) -> list[Path]:
        """Return the plan's number of images for `case_group`, sampled evenly by area."""
        paths = [sample.image for sample in candidates or self.part_a]
        selected = set(sample_by_size(paths, self.plan.samples.get(case_group, len(paths))))
        return [path for path in paths if path in selected]

    def sample_slow_images(self, case_group: str) -> list[Path]:
        small = [
            each for each in self.part_a if _get_pixel_count(each.image) <= self.plan.slow_pixels
        ]
        return self.sample_images(case_group, small)

    def describe_images(self, images: Sequence[Path]) -> str:
        """Describe `images` as a subset of Part A's test split."""
        description = f"the {len(self.part_a)} Part A test images"
        return (
            description
            if len(images) == len(self.part_a)
            else f"{len(images)} sampled of {description}"
        )

    def get_training_images(self, image_count: int, size: Size) -> list[Path]:
        """Return resized training images, for warm-up and calibration."""
        return self.write_resized_copies(
            sample_by_size([each.image for each in self._training_samples], image_count), size
        )

    @cached_property
    def warm_up(self) -> list[Path]:
        return self.get_training_images(2, _WARM_UP_SIZE)

    def write_resized_copies(self, paths: Sequence[Path], size: Size) -> list[Path]:
        """Write JPEG copies of `paths`, cropped and resized to `size`."""
        return [self._save_image(ImageOps.fit(_open_image(path), size)) for path in paths]

    def write_mosaic(self, size: Size) -> Path:
        """Write a JPEG tiled with the median crowd, so that density is equal at every `size`."""
        canvas, side = Image.new("RGB", size), 512
        median_sample = sorted(self.part_a, key=lambda each: len(each.points))[
            len(self.part_a) // 2
        ]
        tile = ImageOps.fit(_open_image(median_sample.image), (side, side))
        for corner in itertools.product(range(0, size[0], side), range(0, size[1], side)):
            canvas.paste(tile, corner)
        return self._save_image(canvas)

    def is_trained(self, name: str) -> bool:
        return name in self._models and self._models[name].card.training is not None

    def get_network(self, name: str) -> Network:
        if name not in self._networks:
            self._networks[name] = (
                load_network(self._models[name])
                if name in self._models
                else create_untrained_network(name, self.get_training_images(2, _WARM_UP_SIZE))
            )
        return self._networks[name]

    def list_trained_models(self) -> list[str]:
        """Return the architectures for which a trained model is shipped or given by --model."""
        return [name for name in self._models if self.is_trained(name)]

    def list_small_models(self) -> list[str]:
        """Return the trained models that are fast enough for every section."""
        return [name for name in (*LITE_MODELS, NANO_MODEL) if self.is_trained(name)]

    def get_model(self, name: str) -> BenchmarkModel:
        """Return the model of an architecture, exporting it first if it has no graphs."""
        has_graphs = name in self._models and bool(self._models[name].card.variants)
        if not has_graphs and name not in self._export_errors:
            try:
                self._models[name] = self._export_model(name)
            except Exception as error:  # cached: an export is too slow to retry in every section
                self._export_errors[name] = error
        if name in self._export_errors:
            raise self._export_errors[name]
        return BenchmarkModel(self._models[name], partial(self.get_network, name))

    def count_parameters(self, name: str) -> int:
        """For an imported model, count the constants of its FP32 graph."""
        if name in self._models and is_imported(self._models[name].card):
            graphs = map(
                onnx.load_from_string, read_model_graphs(self._models[name], "fp32").values()
            )
            return sum(math.prod(each.dims) for g in graphs for each in g.graph.initializer)
        return sum(each.numel() for each in self.get_network(name).parameters())

    def create_pytorch_counter(self, name: str) -> Counter:
        """Create a `Counter` on eager PyTorch in FP32."""
        network = self.get_network(name)
        return Counter(build_model_card(name, network), TorchBackend(move_to_device(network)))

    def create_library_case(
        self,
        name: str,
        label: str,
        images: Sequence[Path],
        *,
        backend: str = "auto",
        precision: str = "auto",
        verify: bool = True,
        one_by_one: bool = False,
    ) -> BenchmarkCase:
        def prepare() -> tuple[CountFunction, str]:
            return prepare_counter(
                self.get_model(name).create_counter(backend, precision, verify), one_by_one
            )

        return BenchmarkCase(label, "ours", prepare, images)

    def create_command_case(self, name: str, label: str, images: Sequence[Path]) -> BenchmarkCase:
        environment = self.create_cold_environment()
        return BenchmarkCase(
            label, "ours", lambda: prepare_command(self.get_model(name), environment), images
        )

    def create_cold_environment(self) -> dict[str, str]:
        """Return environment variables that select an empty model cache."""
        return os.environ | {"HEADTALLY_CACHE": tempfile.mkdtemp(dir=self.scratch)}

    def _export_model(self, name: str) -> Model:
        network, images, precision = self.get_network(name), None, "fp32"
        is_trained = self.is_trained(name)
        if self.plan.includes_int8(name):
            paths = self.get_training_images(2 * _CALIBRATION_IMAGE_COUNT, _WARM_UP_SIZE)
            images = ExportImages(paths[::2], paths[1::2], "training images")
            precision = "int8" if DEVICE.type == "cpu" else "fp16"
        is_reusable = self.plan.include_slow_builds and not is_trained
        directory = (self._export_directory if is_reusable else self.scratch) / name
        card = self._models[name].card if is_trained else build_model_card(name, network)
        return write_model(network, card, directory, precision, images)

    def _save_image(self, image: Image.Image) -> Path:
        path = self.scratch / f"{next(self._file_indices)}.jpg"
        image.save(path)
        return path


def sample_by_size(paths: Sequence[Path], max_count: int) -> list[Path]:
    """Return the median image of each of at most `max_count` equal groups, sorted by area."""
    ordered = sorted(paths, key=_get_pixel_count)
    image_count = min(max_count, len(ordered))
    return [
        ordered[(2 * index + 1) * len(ordered) // (2 * image_count)] for index in range(image_count)
    ]


def move_to_device(network: Network) -> Network:
    return network if DEVICE.type == "cpu" else copy.deepcopy(network).to(DEVICE)


def _get_model_name(model: Model) -> str:
    """A model replaces any other of its architecture, unless it is imported."""
    card = model.card
    return f"{card.architecture} ({model.directory})" if is_imported(card) else card.architecture


def _open_image(path: Path) -> Image.Image:
    return Image.fromarray(read_image(path))
