"""An approximation of CC-2P (Sajid and Wang, 2020): one network, run to classify and to count.

That it is a DenseNet with two heads is unconfirmed. We take the smallest, DenseNet-121.
"""

from __future__ import annotations

import timm
from torch import Tensor

from headtally.geometry.patches import CLASSES
from headtally.models.baselines.patches import PatchBaseline, PatchSettings
from headtally.models.registry import register_network


@register_network("cc-2p", PatchSettings)
class CC2P(PatchBaseline):
    def __init__(self, settings: PatchSettings, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.both = timm.create_model("densenet121", num_classes=len(CLASSES) + 1)

    def classify(self, patches: Tensor) -> Tensor:
        outputs: Tensor = self.both(patches)
        return outputs[:, :-1]

    def regress(self, views: Tensor) -> Tensor:
        outputs: Tensor = self.both(views)
        return outputs[:, -1:]
