"""The layers that networks are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Stages(nn.ModuleList):
    """A chain of stages, each of which ends in one feature map. Gives the maps in ``sources``, and ends at the last."""

    def __init__(self, stages: Sequence[nn.Module], sources: Sequence[int] = ()) -> None:
        super().__init__(stages[: max(sources) + 1] if sources else stages)
        self.sources = sources

    def forward(self, features: Tensor) -> list[Tensor]:
        maps = []
        for stage in self:
            features = stage(features)
            maps.append(features)
        return [maps[source] for source in self.sources]

    def layers_until(self, halvings: int) -> Iterator[nn.Module]:
        """The layers that run until the picture has been halved this many times."""
        for stage in self:
            for layer in stage.children():
                if halvings <= 0:
                    return
                yield layer
                halvings -= sum(getattr(part, "stride", 1) in (2, (2, 2)) for part in layer.modules())


class Conv(nn.Conv2d):
    """A convolution that avoids a slow kernel, and can be applied with other weights."""

    def forward(self, features: Tensor) -> Tensor:
        return self.convolve(features, self.weight, self.bias)

    def convolve(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry: tuple[Any, ...] = (self.stride, self.padding, self.dilation, self.groups)
        if features.is_cpu and features.requires_grad and self.groups > 1 and self.stride[0] > 1:
            # oneDNN's bfloat16 input gradient of a strided depthwise convolution is 8 to 30 times slower than float32.
            with torch.autocast("cpu", enabled=False):
                return functional.conv2d(features.to(weight.dtype), weight, bias, *geometry).to(features.dtype)
        return functional.conv2d(features, weight, bias, *geometry)


class ConvNorm(nn.Module):
    """Convolution, batch normalisation and an activation. Fixed statistics are folded into the convolution."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        activation: type[nn.Module] = nn.ReLU6,
    ) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = activation(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        if self.norm.training:
            return self.activation(self.norm(self.conv(features)))
        return self.activation(self.conv.convolve(features, *self._folded_weights()))

    def folded(self) -> nn.Module:
        """An equal layer for inference, with the folding done once."""
        self.conv.weight, self.conv.bias = (nn.Parameter(tensor.detach()) for tensor in self._folded_weights())
        return nn.Sequential(self.conv, self.activation)

    def _folded_weights(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        return self.conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


class L2Norm(nn.Module):
    """Gives every cell unit length, then a learned scale: conv4_3 is far larger than the later maps."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((channels,), 20.0))

    def forward(self, features: Tensor) -> Tensor:
        cells = nn.functional.normalize(features.permute(0, 2, 3, 1).float(), dim=3)
        return (cells * self.scale).permute(0, 3, 1, 2)


class SmallMapConv(nn.Conv2d):
    """A convolution that also takes maps smaller than its kernel, which it pads itself.

    The paper's unpadded layers would refuse such a map, and for padded ones oneDNN leaves part of the bfloat16
    weight gradient unwritten.
    """

    def forward(self, features: Tensor) -> Tensor:
        kernel = self.kernel_size[0]
        if min(features.shape[2:]) >= kernel:
            return super().forward(features)
        rows, columns = (max(kernel - side, 2 * int(self.padding[0])) for side in features.shape[2:])
        padded = functional.pad(features, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2))
        return functional.conv2d(padded, self.weight, self.bias, self.stride)


def extra_stage(inputs: int, outputs: int, *, kernel: int = 3, stride: int = 2, padding: int = 1) -> nn.Sequential:
    """A 1x1 convolution to half of ``outputs`` channels, then one that shrinks the map."""
    return nn.Sequential(
        xavier(nn.Conv2d(inputs, outputs // 2, 1)),
        nn.ReLU(inplace=True),
        xavier(SmallMapConv(outputs // 2, outputs, kernel, stride, padding)),
        nn.ReLU(inplace=True),
    )


def xavier(conv: nn.Conv2d, gain: float = 1.0) -> nn.Conv2d:
    """Initialise a new layer as the paper does."""
    nn.init.xavier_uniform_(conv.weight, gain)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
