"""The small stages that follow a backbone, each of which gives one coarser source map."""

from torch import Tensor, nn
from torch.nn import functional


class _ShrinkingConv(nn.Conv2d):
    """Pads a map that is smaller than the kernel, so that the paper's unpadded layers take any input size."""

    def forward(self, features: Tensor) -> Tensor:
        reach = self.kernel_size[0] - 2 * int(self.padding[0])
        rows, columns = (max(reach - side, 0) for side in features.shape[2:])
        if rows or columns:
            features = functional.pad(features, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2))
        return super().forward(features)


def extra_stage(inputs: int, outputs: int, *, kernel: int = 3, stride: int = 2, padding: int = 1) -> nn.Sequential:
    """A 1x1 convolution to half of ``outputs`` channels, then one that shrinks the map."""
    return nn.Sequential(
        xavier(nn.Conv2d(inputs, outputs // 2, 1)),
        nn.ReLU(inplace=True),
        xavier(_ShrinkingConv(outputs // 2, outputs, kernel, stride, padding)),
        nn.ReLU(inplace=True),
    )


def xavier(conv: nn.Conv2d, gain: float = 1.0) -> nn.Conv2d:
    """Initialise a new layer as the paper does."""
    nn.init.xavier_uniform_(conv.weight, gain)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
