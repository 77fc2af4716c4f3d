"""A feature pyramid (Lin et al., 2017), which gives the fine maps the meaning of the coarse ones."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ssd_detector.model.layers import ConvNorm
from ssd_detector.model.spec import PYRAMID_STRIDES


class FeaturePyramid(nn.Module):
    """Turns a backbone's three maps into four of ``width`` channels, on the given grids, finest first."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(ConvNorm(inputs, width, activation=nn.Identity) for inputs in channels)
        # Not ReLU6: objects fill so few cells that their normalised features often pass 6.
        self.coarsest = ConvNorm(width, width, 3, 2, activation=nn.ReLU)
        self.blend = nn.ModuleList(ConvNorm(width, width, 3, activation=nn.ReLU) for _ in PYRAMID_STRIDES)

    def forward(self, maps: Sequence[Tensor], grids: Sequence[tuple[int, int]]) -> list[Tensor]:
        levels = [_on_grid(layer(maps[level]), grids[level]) for level, layer in enumerate(self.lateral)]
        levels.append(self.blend[-1](self.coarsest(levels[-1])))
        for level in reversed(range(len(self.lateral))):
            levels[level] = self.blend[level](levels[level] + _on_grid(levels[level + 1], grids[level]))
        return levels


def pyramid_grids(height: int, width: int) -> list[tuple[int, int]]:
    return [(math.ceil(height / stride), math.ceil(width / stride)) for stride in PYRAMID_STRIDES]


def _on_grid(features: Tensor, grid: tuple[int, int]) -> Tensor:
    return features if features.shape[2:] == grid else functional.interpolate(features, grid)
