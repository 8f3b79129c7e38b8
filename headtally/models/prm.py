"""The PRM network (Sajid and Wang, arXiv 2112.09664): classify, rescale and count patches.

The network is a list of stages. Each runs one residual block on every branch, then fuses them.
Everything that does not depend on the rescaled patch is in `classify`, so four quarters share it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.geometry.patches import CLASSES, FEATURE_NAMES, PATCH_SIZE, VIEWS
from headtally.modelcard import Tiling
from headtally.models.backbones import MobileBackbone
from headtally.models.layers import Normalise, build_output_layer, conv_bn_relu, to_density
from headtally.models.network import Graph, Network
from headtally.models.prm_parts import Alignment, Attention, Fusion, ResidualUnit, build_upsampler
from headtally.models.registry import register_network


@dataclass(frozen=True)
class PRMSettings:
    """The first six are the paper's ablations."""

    branches: int = 3
    units: int = 4
    """Residual units per block."""
    unit_layers: Literal[2, 3] = 3
    branch_out: int = 2
    """Branch 1's block that feeds the classifier: 1 is in phase 1, 2 and 3 in phase 2, 4 in 3."""
    vacm: Literal["early-late", "late-early", "early-early", "late-late", "none"] = "early-late"
    """Which features make the segmentation map and are gated by it, and which they then join."""
    rescale: bool = True
    """Without it there is no classifier and no CMod, and every patch is counted as it is."""
    width: int = 32
    late_blocks: int = 2
    """Blocks per branch in each phase from the third on."""
    stem: Literal["plain", "mobile"] = "plain"
    """Two stride-2 convolutions, or MobileNetV4's first five (stride 8)."""
    align: bool = False
    """Crop and resize the early features like the view, and count by a map, not by FC layers."""

    def __post_init__(self) -> None:
        if not 1 <= self.branches <= 4 or min(self.units, self.late_blocks, self.width // 2) < 1:
            raise ValueError(
                "branches must be 1 to 4, units and late_blocks 1 or more, width 2 or more"
            )
        if not 1 <= self.branch_out < len(self.stages):
            raise ValueError(f"branch_out must be 1 to {len(self.stages) - 1}")

    @property
    def stages(self) -> list[int]:
        """The number of branches in each stage."""
        late = [p for p in range(3, max(3, self.branches) + 1) for _ in range(self.late_blocks)]
        return [min(phase, self.branches) for phase in (1, 2, 2, *late)]


@dataclass(frozen=True)
class PRMLiteSettings(PRMSettings):
    units: int = 1
    late_blocks: int = 1
    stem: Literal["plain", "mobile"] = "mobile"
    align: bool = True


@dataclass
class State:
    """The intermediate features of a batch. Each list runs from branch 1 down."""

    branches: list[Tensor]
    early: list[Tensor] = field(default_factory=list)
    attended: list[Tensor] = field(default_factory=list)
    masks: list[Tensor] = field(default_factory=list)
    """The logits of the segmentation maps made so far."""


@register_network("prm-lite", PRMLiteSettings)
@register_network("prm", PRMSettings)
class PRM(Network):
    method = "patches"
    tiling = Tiling(PATCH_SIZE, PATCH_SIZE, margin=0, multiple=PATCH_SIZE, pads=True)
    settings: PRMSettings

    def __init__(self, settings: PRMSettings, pretrained: bool) -> None:
        super().__init__()
        self.settings, self.stride = settings, 8 if settings.stem == "mobile" else 4
        width, cells = settings.width, PATCH_SIZE // self.stride
        widths = [width << level for level in range(settings.branches)]
        stems = ("stem", "cmod") if settings.rescale else ("stem",)
        self.backbone = nn.ModuleDict({name: _build_stem(settings, pretrained) for name in stems})
        # `births` start each branch, `enlargers` upsample them. The names are weights keys.
        self.births = nn.ModuleList([conv_bn_relu(64, width, 1)])
        self.births.extend(conv_bn_relu(w, 2 * w, 3, stride=2) for w in widths[:-1])
        self.blocks = nn.ModuleList(
            _build_block(settings, w) for n in settings.stages for w in widths[:n]
        )
        self.fusions = nn.ModuleList(Fusion(widths[:n]) for n in settings.stages)
        self.attention: Any = nn.ModuleList(Attention(w) for w in widths if settings.vacm != "none")
        if settings.rescale:
            self.classifier = _build_pooled_head(width, 2 * width, 1, 2 * width, len(CLASSES))
            self.bottleneck = conv_bn_relu(width + 64, width, 1)
        self.enlargers = nn.ModuleList(build_upsampler(level) for level in range(len(widths)))
        if settings.align:
            shared = settings.stages[settings.branch_out]
            self.alignments = nn.ModuleList(Alignment(cells >> level) for level in range(shared))
            self.register_buffer("view_masks", _build_view_masks(self.stride), persistent=False)
            self.head = nn.Sequential(
                conv_bn_relu(sum(widths), width, 1),
                conv_bn_relu(width, width, 3),
                build_output_layer(width),
            )
        else:
            self.head = _build_pooled_head(sum(widths), 4 * width, 4, 16 * width, 1)

    @property
    def output_bias(self) -> Tensor | None:
        return cast(Any, self.head)[-1].bias if self.settings.align else None

    def forward(self, image: Tensor) -> Tensor:
        """Return the count of each patch, uint8 N x 256 x 256 x 3, without rescaling."""
        index = torch.arange(len(image), device=image.device)
        identity_view = torch.ones_like(index)
        counts, _ = self.count(
            self.get_shared_features(self.classify(image)[1]), image, index, identity_view
        )
        return counts.flatten(1).sum(1)

    def classify(self, image: Tensor) -> tuple[Tensor | None, State]:
        """Return the class scores, and the state just before the rescaled patch joins."""
        state, scores = State([]), None
        self._add_branch(state, self.births[0](self.backbone["stem"](image)))
        for stage in range(self.settings.branch_out):
            self._run_blocks(state, stage)
            if self.settings.rescale and stage == self.settings.branch_out - 1:
                scores = self.classifier(state.branches[0]).float()
            state.branches = self.fusions[stage](state.branches)
        self._run_blocks(state, self.settings.branch_out)
        return scores, state

    def get_shared_features(self, state: State) -> list[Tensor]:
        """Return the tensors of `classify`'s state that `count` needs, each N x C x H x W."""
        return [each for field_name in self._shared_fields for each in getattr(state, field_name)]

    def count(
        self, shared: Sequence[Tensor], image: Tensor | None, index: Tensor, view: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each view's count, as M x 1 x h x w to sum, and the new segmentation maps."""
        first, state = self.settings.branch_out, State([])
        for number, features in enumerate(shared):
            field_index, level = divmod(number, self.settings.stages[first])
            rows = features.index_select(0, index)
            rows = self.alignments[level](rows, view) if self.settings.align else rows
            getattr(state, self._shared_fields[field_index]).append(rows)
        if self.settings.rescale:
            joined = torch.cat([state.branches[0], self.backbone["cmod"](image)], dim=1)
            state.branches[0] = self.bottleneck(joined)
        for stage in range(first, len(self.fusions)):
            if stage > first:
                self._run_blocks(state, stage)
            state.branches = self.fusions[stage](state.branches)
        logits = self._regress(
            [self._compute_final_features(state, n) for n in range(len(self.enlargers))]
        )
        if self.settings.align and view is not None:
            view_masks = self.get_buffer("view_masks").index_select(0, view)
            return to_density(logits, steep=True) * view_masks, state.masks
        return to_density(logits)[:, :, None, None], state.masks

    def graphs(self) -> dict[str, Graph]:
        settings = self.settings
        features = FEATURE_NAMES[: len(self._shared_fields) * settings.stages[settings.branch_out]]
        predictions = ("classes",) * settings.rescale + ("segmentation",) * (
            "attended" in self._shared_fields
        )
        per_view = ("image",) * settings.rescale + ("index",) + ("view",) * settings.align
        free = {name: {0: "views"} for name in per_view} | {name: {0: "batch"} for name in features}
        return {
            "classify": Graph(
                _Classify(self), ("image",), predictions + features, {"image": {0: "batch"}}
            ),
            "count": Graph(_Count(self, per_view), per_view + features, ("counts",), free),
        }

    @property
    def _shared_fields(self) -> tuple[str, ...]:
        """The fields of `State` that the `count` graph needs."""
        vacm = self.settings.vacm
        return (
            ("branches",)
            + ("attended",) * vacm.startswith("early")
            + ("early",) * vacm.endswith("early")
        )

    def _add_branch(self, state: State, features: Tensor) -> None:
        if "attended" in self._shared_fields:
            state.attended.append(self.attention[len(state.branches)].attend(features, state.masks))
        state.branches.append(features)
        state.early.append(features)

    def _run_blocks(self, state: State, stage: int) -> None:
        stages = self.settings.stages
        if len(state.branches) < stages[stage]:
            self._add_branch(state, self.births[len(state.branches)](state.branches[-1]))
        first = sum(stages[:stage])
        state.branches = [self.blocks[first + i](each) for i, each in enumerate(state.branches)]

    def _regress(self, finals: Sequence[Tensor]) -> Any:
        """Apply the head to the upsampled and concatenated branches."""
        if not self.settings.align:
            upsampled = [
                upsample(each) for upsample, each in zip(self.enlargers, finals, strict=True)
            ]
            return self.head(torch.cat(upsampled, dim=1))
        # A 1x1 convolution commutes with upsampling, so it runs on each branch before that.
        (projection, norm, relu), mix, output = cast(Any, self.head)
        width, parts = self.settings.width, []
        for level, (upsample, each) in enumerate(zip(self.enlargers, finals, strict=True)):
            first = (width << level) - width
            parts.append(
                upsample(F.conv2d(each, projection.weight[:, first : first + (width << level)]))
            )
        return output(mix(relu(norm(sum(parts[1:], parts[0])))))

    def _compute_final_features(self, state: State, level: int) -> Tensor:
        late = state.branches[level]
        if self.settings.vacm == "none":
            return late
        attention: Attention = self.attention[level]
        early_gate = "attended" in self._shared_fields
        attended = state.attended[level] if early_gate else attention.attend(late, state.masks)
        return attention.join(
            attended, state.early[level] if "early" in self._shared_fields else late
        )


class _Classify(nn.Module):
    def __init__(self, network: PRM) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        scores, state = self.network.classify(image)
        predictions = [] if scores is None else [scores]
        return (
            *predictions,
            *map(torch.sigmoid, state.masks[:1]),
            *self.network.get_shared_features(state),
        )


class _Count(nn.Module):
    def __init__(self, network: PRM, per_view: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self._per_view = network, per_view

    def forward(self, *inputs: Tensor) -> Tensor:
        view_inputs, shared = (
            dict(zip(self._per_view, inputs, strict=False)),
            inputs[len(self._per_view) :],
        )
        return self.network.count(
            shared, view_inputs.get("image"), view_inputs["index"], view_inputs.get("view")
        )[0]


def _build_stem(settings: PRMSettings, pretrained: bool) -> nn.Module:
    """Build the layers that map a patch to 64 channels at branch 1's size."""
    if settings.stem == "mobile":
        return MobileBackbone(pretrained).first_layers()
    convolutions = [conv_bn_relu(inputs, 64, 3, stride=2) for inputs in (3, 64)]
    return nn.Sequential(Normalise(), *convolutions)


def _build_block(settings: PRMSettings, width: int) -> nn.Module:
    return nn.Sequential(
        *(ResidualUnit(width, settings.unit_layers) for _ in range(settings.units))
    )


def _build_pooled_head(
    inputs: int, width: int, grid: int, hidden: int, outputs: int
) -> nn.Sequential:
    return nn.Sequential(
        conv_bn_relu(inputs, width, 3, stride=2),
        conv_bn_relu(width, width, 3, stride=2),
        nn.AdaptiveAvgPool2d(grid),
        nn.Flatten(),
        nn.Linear(width * grid**2, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


def _build_view_masks(stride: int) -> Tensor:
    """Return one mask per view: 1 on the patch and 0 on the padding."""
    view_masks = torch.zeros(len(VIEWS), 1, PATCH_SIZE // stride, PATCH_SIZE // stride)
    for mask, view in zip(view_masks, VIEWS, strict=True):
        mask[:, : view.output_side // stride, : view.output_side // stride] = 1
    return view_masks
