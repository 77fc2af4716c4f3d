"""The SSD network: a backbone, perhaps a feature pyramid, and two small heads on each feature map."""

import copy
import math
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from ssd_detector.errors import UserError
from ssd_detector.model.layers import ConvNorm, L2Norm, xavier
from ssd_detector.model.priors import tile_priors
from ssd_detector.model.provenance import Provenance
from ssd_detector.model.pyramid import FeaturePyramid, pyramid_grids
from ssd_detector.model.spec import ModelSpec

_INITIAL_OBJECT_ODDS = 0.02  # nearly every prior is background, so the first steps need not learn that


class SSD(nn.Module):
    """The network that a :class:`ModelSpec` describes, with random weights.

    Attributes:
        priors: ``[P, 4]`` corners in pixels of the input.
        grids: rows and columns of each feature map that has heads.
    """

    priors: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.provenance = spec, Provenance()
        self._frozen: list[nn.Module] = []
        self.stages, shapes = _build_backbone(spec)
        normalised = spec.backbone.normalised_channels if 0 in spec.sources else 0
        self.l2_norm = L2Norm(normalised) if normalised else nn.Identity()

        if spec.is_pyramid:
            self.grids = pyramid_grids(*spec.input_size)
            self.pyramid = FeaturePyramid([shape[1] for shape in shapes], spec.width)
            cells = [(spec.width, 1)]  # one pair of heads serves every level
        else:
            self.grids = [(shape[2], shape[3]) for shape in shapes]
            cells = [(shape[1], len(cell)) for shape, cell in zip(shapes, spec.priors.shapes, strict=True)]
        self.score_heads = nn.ModuleList(_score_head(channels, count, spec) for channels, count in cells)
        self.offset_heads = nn.ModuleList(_head(channels, count * 4) for channels, count in cells)

        self.register_buffer("priors", tile_priors(spec, self.grids), persistent=False)
        self.register_buffer("mean", torch.tensor(spec.preprocessing.mean).float().view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.preprocessing.std).float().view(3, 1, 1), persistent=False)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Take ``[B, 3, H, W]`` RGB in 0-255, of any type; give logits ``[B, P, C]`` and offsets ``[B, P, 4]``."""
        finest, *coarser = self.stages((images - self.mean) / self.std)
        maps = [self.l2_norm(finest), *coarser]
        if self.spec.is_pyramid:
            maps = self.pyramid(maps, pyramid_grids(*images.shape[2:]))
        return _predict(self.score_heads, maps, self.spec.columns), _predict(self.offset_heads, maps, 4)

    def priors_at(self, height: int, width: int) -> Tensor:
        """The priors of a pyramid's outputs for pictures of another size than its input."""
        if (height, width) == self.spec.input_size:
            return self.priors
        return tile_priors(self.spec, pyramid_grids(height, width)).to(self.priors.device)

    def freeze(self, halvings: int) -> None:
        """Fix the weights and statistics of the backbone until it has halved the picture this many times."""
        self._frozen = list(self.stages.layers_until(halvings))
        for layer in self._frozen:
            layer.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> "SSD":
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self

    def for_inference(self) -> "SSD":
        """A faster copy that gives the same results but cannot be trained or saved."""
        network = copy.deepcopy(self).eval()
        for parent in list(network.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, ConvNorm):
                    setattr(parent, name, layer.folded())
        return network.requires_grad_(False).to(memory_format=torch.channels_last)


def _build_backbone(spec: ModelSpec) -> tuple[Any, list[torch.Size]]:
    """The backbone, and the shapes of its maps."""
    # An empty batch gives the shapes without any arithmetic, but not every timm model takes one.
    images = torch.zeros(int(spec.timm_model is not None), 3, *spec.input_size)
    try:
        backbone = spec.backbone.module.build(spec)
        with torch.no_grad():
            return backbone, [features.shape for features in backbone.eval()(images)]
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        if spec.timm_model is None:
            raise
        size = "x".join(map(str, spec.input_size))
        raise UserError(f"timm's {spec.timm_model} gives no feature maps at {size} pixels: {error}") from error


def _head(channels: int, outputs: int) -> nn.Conv2d:
    return xavier(nn.Conv2d(channels, outputs, 3, padding=1), gain=0.1)


def _score_head(channels: int, shapes: int, spec: ModelSpec) -> nn.Conv2d:
    head = _head(channels, shapes * spec.columns)
    assert head.bias is not None
    if spec.activation == "softmax":
        head.bias.data[:: spec.columns] = math.log(max(spec.columns - 1, 1) / _INITIAL_OBJECT_ODDS)
    else:
        head.bias.data[:] = math.log(_INITIAL_OBJECT_ODDS / 2)
    return head


def _predict(heads: nn.ModuleList, maps: list[Tensor], width: int) -> Tensor:
    rows = [head(features).permute(0, 2, 3, 1).flatten(1) for head, features in zip(cycle(heads), maps)]
    return torch.cat(rows, dim=1).unflatten(1, (-1, width))
