"""Unbatched PRM inference: the reference for testing and timing the batched runtime."""

from __future__ import annotations

import numpy as np
import torch

from headtally.geometry.patches import (
    MEDIUM,
    PATCH_SIZE,
    VIEWS,
    copy_patch,
    get_view_indices,
    list_patch_origins,
)
from headtally.media.images import Pixels
from headtally.models.prm import PRM


def count_patch_by_patch(network: PRM, image: Pixels) -> float:
    device = next(network.parameters()).device
    index, total = torch.tensor([0], device=device), 0.0
    with torch.inference_mode():
        for top, left in list_patch_origins(image):
            patch = np.zeros((PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
            filled_size = copy_patch(image, top, left, patch)
            scores, state = network.classify(torch.from_numpy(patch)[None].to(device))
            patch_class = MEDIUM if scores is None else int(scores.argmax())
            for view in get_view_indices(patch_class, *filled_size):
                rendered = np.zeros_like(patch)
                VIEWS[view].render_pixels(patch, rendered)
                batch = torch.from_numpy(rendered)[None].to(device)
                counts, _ = network.count(
                    network.get_shared_features(state), batch, index, index + view
                )
                total += float(counts.sum())
    return total
