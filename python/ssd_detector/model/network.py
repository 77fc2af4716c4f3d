"""The SSD network: a chain of stages, with two small heads on each source map."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ssd_detector.model import mobilenet, vgg
from ssd_detector.model.extras import xavier
from ssd_detector.model.priors import tile_priors
from ssd_detector.model.spec import ModelSpec

_INITIAL_OBJECT_ODDS = 0.02  # nearly every prior is background, so the first steps need not learn that


class SSD(nn.Module):
    """The network that a :class:`ModelSpec` describes, with random weights.

    Attributes:
        priors: ``[P, 4]`` corners in pixels of the input.
        grids: rows and columns of each source map in use.
    """

    priors: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        family = vgg if spec.is_vgg else mobilenet
        self.stages = nn.ModuleList(family.build_stages(spec)[: spec.sources[-1] + 1])
        self.l2_norm = vgg.L2Norm(512) if spec.is_vgg and 0 in spec.sources else nn.Identity()
        self._frozen: list[nn.Module] = []

        with torch.no_grad():  # an empty batch gives every map's real shape without any arithmetic
            maps = self.eval()._source_maps(torch.empty(0, 3, *spec.input_size))
        self.grids = [(features.shape[2], features.shape[3]) for features in maps]
        cells = [(features.shape[1], len(shapes)) for features, shapes in zip(maps, spec.priors.shapes, strict=True)]
        self.score_heads = nn.ModuleList(_score_head(channels, count, spec.columns) for channels, count in cells)
        self.offset_heads = nn.ModuleList(_head(channels, count * 4) for channels, count in cells)

        self.register_buffer("priors", tile_priors(spec, self.grids), persistent=False)
        self.register_buffer("mean", torch.tensor(spec.preprocessing.mean).float().view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.preprocessing.std).float().view(3, 1, 1), persistent=False)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Take ``[B, 3, H, W]`` RGB in 0-255, of any type; give logits ``[B, P, C]`` and offsets ``[B, P, 4]``."""
        maps = self._source_maps((images - self.mean) / self.std)
        return _predict(self.score_heads, maps, self.spec.columns), _predict(self.offset_heads, maps, 4)

    def freeze(self, halvings: int) -> None:
        """Fix the weights and statistics of the backbone until it has halved the picture this many times."""
        self._frozen = list(self._layers_until(halvings))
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
                if isinstance(layer, mobilenet.ConvNorm):
                    setattr(parent, name, layer.folded())
        return network.requires_grad_(False).to(memory_format=torch.channels_last)

    def _source_maps(self, features: Tensor) -> list[Tensor]:
        maps = []
        for index, stage in enumerate(self.stages):
            features = stage(features)
            if index in self.spec.sources:
                maps.append(self.l2_norm(features) if index == 0 else features)
        return maps

    def _layers_until(self, halvings: int) -> Iterator[nn.Module]:
        for stage in self.stages:
            for layer in stage.children():
                if halvings <= 0:
                    return
                yield layer
                halvings -= sum(getattr(part, "stride", 1) in (2, (2, 2)) for part in layer.modules())


def _head(channels: int, outputs: int) -> nn.Conv2d:
    return xavier(nn.Conv2d(channels, outputs, 3, padding=1), gain=0.1)


def _score_head(channels: int, shapes: int, columns: int) -> nn.Conv2d:
    head = _head(channels, shapes * columns)
    assert head.bias is not None
    head.bias.data[::columns] = math.log(max(columns - 1, 1) / _INITIAL_OBJECT_ODDS)
    return head


def _predict(heads: nn.ModuleList, maps: list[Tensor], width: int) -> Tensor:
    rows = [head(features).permute(0, 2, 3, 1).flatten(1) for head, features in zip(heads, maps, strict=True)]
    return torch.cat(rows, dim=1).unflatten(1, (-1, width))
