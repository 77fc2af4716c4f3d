"""The small stages that follow a backbone, each of which gives one coarser source map."""

from torch import Tensor, nn
from torch.nn import functional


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
