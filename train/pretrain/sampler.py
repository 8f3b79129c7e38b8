"""Random crops and their targets. Nothing here synchronises, so a CUDA graph can replay it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from headtally.train.losses import Batch

from .atlas import LEVEL_COUNT, ImageAtlas
from .graphs import compile_on_gpu
from .photometric import PhotometricAugmentation
from .recipe import CropRecipe

HEAD_MAP_STRIDE = 2
"""The cell size, in pixels, of the map that holds one unit of mass per head."""

_LAYER_COUNT = 4  # source images per crop
_MAX_TILT = 0.2  # radians
_PADDING_PROBABILITY = 0.1  # per axis


class CropSampler:
    def __init__(self, atlas: ImageAtlas, recipe: CropRecipe, batch_size: int) -> None:
        self._atlas, self._recipe, self._batch_size = atlas, recipe, batch_size
        self._device = device = atlas.pixels.device
        sources = recipe.sources
        shares = torch.tensor([source.share for source in sources], device=device)
        self._cumulative_shares = shares.cumsum(0) / shares.sum()
        self._log_scales = torch.tensor([source.scale for source in sources], device=device).log()
        self._index_ranges = torch.tensor(
            [(atlas.groups.index(s.group), atlas.groups.count(s.group)) for s in sources],
            device=device,
        )
        self._is_far_side = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]], device=device) > 0
        self._augment = PhotometricAugmentation(device)
        self._compute_grid = compile_on_gpu(_compute_grid)

    def sample_batch(self) -> Batch:
        """Return `image`, `heads` (at `HEAD_MAP_STRIDE`) and `is_negative` (at stride 8)."""
        atlas, size = self._atlas, self._recipe.size
        layers, start, end = self._sample_layout()
        source = torch.searchsorted(self._cumulative_shares[:-1], self._sample(_LAYER_COUNT))
        first_index, image_count = self._index_ranges[source].unbind(-1)
        index = first_index + (self._sample(_LAYER_COUNT) * 0.999999 * image_count).long()
        step, rotation = self._sample_transform(self._log_scales[source], atlas.is_negative[index])

        # The crop stays inside the image, and covers its borders nearly as often as its middle.
        extent, crop_center = atlas.sizes[index], (start + end) / 2
        reach = torch.minimum((end - start) / 2 * step.abs(), extent / 2)
        center = torch.lerp(0.6 * reach, extent - 0.6 * reach, self._sample(_LAYER_COUNT, 2))
        center = center.clamp(reach, extent - reach).round()
        matrix = rotation * step[:, :, None]  # from crop pixels to image pixels
        offset = center - (matrix * crop_center[:, :, None]).sum(-1)
        level = (step.abs().prod(-1).log2() / 2 - 0.7).ceil().clamp(0, LEVEL_COUNT - 1)
        origin = atlas.origins[index, level.long()]
        parameters = torch.cat([matrix.flatten(2), offset, extent, origin, level[..., None]], -1)
        atlas_height, atlas_width = atlas.pixels.shape[2:]
        grid, is_inside = self._compute_grid(parameters, layers, atlas_width, atlas_height)
        image = F.grid_sample(atlas.pixels, grid.view(1, -1, size, 2), "bicubic", "border", False)
        image = self._augment(image.view(3, -1, size, size).transpose(0, 1))
        if not self._recipe.reflect:
            is_visible = is_inside & self._sample_unpadded_area()
            image, layers = image * is_visible[:, None], torch.where(is_visible, layers, -1)

        relative = atlas.points[index] - center[:, :, None]
        points = (relative[..., None] * rotation[:, :, None]).sum(-2) / step[:, :, None]
        cell_layers = layers[:, 4::8, 4::8]
        is_negative = atlas.is_negative[index].gather(1, cell_layers.clamp(min=0).flatten(1))
        return {
            "image": image.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous(),
            "heads": _build_head_map(points + crop_center[:, :, None], layers),
            "is_negative": is_negative.view_as(cell_layers)[:, None].float(),
        }

    def _sample(self, *shape: int) -> Tensor:
        """Uniform values from 0 to 1, of `shape` for each crop."""
        return torch.rand(self._batch_size, *shape, device=self._device)

    def _sample_layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each pixel's layer, and the start and end corners of each layer."""
        size, choice = self._recipe.size, self._sample(1)
        split = ((0.25 + 0.5 * self._sample(2)) * size / 16).round() * 16
        split = torch.where(choice < self._recipe.mosaic, split, size)[:, None]
        start = torch.where(self._is_far_side, split, 0)
        end = torch.where(self._is_far_side, size, split)
        axis = torch.arange(size, device=self._device)
        layers = (axis >= split[..., :1]) + 2 * (axis[:, None] >= split[..., 1:])
        if self._recipe.overlay:
            has_overlay = (choice > 1 - self._recipe.overlay)[..., None]
            noise = F.interpolate(self._sample(1, 10, 10), (size, size), mode="bicubic")[:, 0]
            layers = layers + (has_overlay & (noise > 0.5 + 0.45 * self._sample(1, 1)))
            start, end = torch.where(has_overlay, 0, start), torch.where(has_overlay, size, end)
        return layers, start, end

    def _sample_transform(self, log_scales: Tensor, is_negative: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image pixels per crop pixel along x and y, and the rotation matrices."""
        scale, stretch, tilt, tilts, turn, flips = self._sample(6, _LAYER_COUNT).unbind(1)
        low, high = log_scales.unbind(-1)
        log_scale, is_resampled = torch.lerp(low, high, scale), low < high
        stretch = (stretch - 0.5) * math.log(self._recipe.stretch) * is_resampled
        angle = (2 * tilt - 1) * _MAX_TILT * (tilts < 0.5)
        angle = (angle + is_negative * (tilts > 0.8) * turn * math.tau) * is_resampled
        x_step = torch.where(flips < 0.5, -1, 1) * (stretch - log_scale).exp()
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1)
        return torch.stack([x_step, (-stretch - log_scale).exp()], -1), torch.unflatten(
            rotation, 2, (2, 2)
        )

    def _sample_unpadded_area(self) -> Tensor:
        """The runtime pads an image with black on the right and at the bottom."""
        size = self._recipe.size
        is_padded = self._sample(2, 1, 1) < _PADDING_PROBABILITY
        width, height = (size - is_padded * self._sample(2, 1, 1) * size / 2).unbind(1)
        axis = torch.arange(size, device=self._device)
        return (axis < width) & (axis[:, None] < height)


def _compute_grid(
    parameters: Tensor, layers: Tensor, atlas_width: int, atlas_height: int
) -> tuple[Tensor, Tensor]:
    """Return each pixel's normalised atlas position, and whether it lies inside its image."""
    crop_index = torch.arange(len(layers), device=layers.device)[:, None, None]
    xx, xy, yx, yy, x0, y0, width, height, left, top, level = (
        values[crop_index, layers] for values in parameters.unbind(-1)
    )
    axis = torch.arange(layers.shape[1], device=layers.device) + 0.5
    x, y = xx * axis + xy * axis[:, None] + x0, yx * axis + yy * axis[:, None] + y0
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    x = left + (width - (x % (2 * width) - width).abs()) * 0.5**level
    y = top + (height - (y % (2 * height) - height).abs()) * 0.5**level
    return torch.stack([x * (2 / atlas_width) - 1, y * (2 / atlas_height) - 1], -1), is_inside


def _build_head_map(points: Tensor, layers: Tensor) -> Tensor:
    """Add each visible point (crops x layers x points x 2) to its four nearest cells."""
    crop_count, size = layers.shape[:2]
    side = size // HEAD_MAP_STRIDE
    x, y = points.clamp(0, size - 1).long().flatten(1, 2).unbind(-1)
    shown_layer = layers.flatten(1).gather(1, y * size + x).view(points.shape[:3])
    is_visible = shown_layer == torch.arange(_LAYER_COUNT, device=layers.device)[:, None]
    is_visible = (is_visible & ((points >= 0) & (points < size)).all(-1)).flatten(1)
    position = (points.flatten(1, 2) / HEAD_MAP_STRIDE - 0.5).clamp(0, side - 1.001)
    column, row = position.long().unbind(-1)
    right, below = position.frac().unbind(-1)
    # Hidden points add zero to distinct cells, because atomic additions to one cell are slow.
    spare = torch.arange(row.shape[1], device=row.device) % (side * (side - 1) - 1)
    cell = torch.where(is_visible, row * side + column, spare)
    heads = torch.zeros(crop_count, side * side, device=layers.device)
    for row_offset, row_weight in ((0, 1 - below), (side, below)):
        for offset, weight in ((0, 1 - right), (1, right)):
            heads.scatter_add_(1, cell + row_offset + offset, row_weight * weight * is_visible)
    return heads.view(-1, 1, side, side)
