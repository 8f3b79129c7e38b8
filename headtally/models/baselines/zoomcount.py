"""An approximation of ZoomCount (Sajid et al., 2020): a patch classifier, then a regressor.

DenseNet-201 and the patch size are unconfirmed. The paper decides on the zoom for a whole image;
this zooms each patch by its own class.
"""

from __future__ import annotations

import timm
from torch import Tensor

from headtally.geometry.patches import CLASSES
from headtally.models.baselines.patches import PatchBaseline, PatchSettings
from headtally.models.registry import register_network


@register_network("zoomcount", PatchSettings)
class ZoomCount(PatchBaseline):
    def __init__(self, settings: PatchSettings, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.classifier = timm.create_model("densenet201", num_classes=len(CLASSES))
        self.regressor = timm.create_model("densenet201", num_classes=1)

    def classify(self, patches: Tensor) -> Tensor:
        scores: Tensor = self.classifier(patches)
        return scores

    def regress(self, views: Tensor) -> Tensor:
        logits: Tensor = self.regressor(views)
        return logits
