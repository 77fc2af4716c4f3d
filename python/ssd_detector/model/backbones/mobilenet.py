"""MobileNetV2, cut at the expansion layers that feed SSD's heads."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from ssd_detector.model.layers import ConvNorm, Stages, extra_stage
from ssd_detector.model.spec import ModelSpec

# After the first block: channels, blocks, and the stride of the first of them.
_GROUPS = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
_EXPANSION = 6


class _Residual(nn.Sequential):
    def __init__(self, *layers: ConvNorm) -> None:
        super().__init__(*layers)
        nn.init.zeros_(layers[-1].norm.weight)  # starting as the identity makes training from scratch much faster

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def build(spec: ModelSpec) -> Stages:
    """One stage per source map: the expansions at strides 8 (if it is used) and 16, the last map, four extras."""
    taps = (160,) if spec.architecture == "mobilenet-small" else (64, 160)
    stages = [
        nn.Sequential(ConvNorm(3, 32, 3, 2), ConvNorm(32, 32, 3, groups=32), ConvNorm(32, 16, activation=nn.Identity))
    ]
    inputs = 16
    for channels, blocks, stride in _GROUPS:
        expand, *rest = _block(inputs, channels, stride)
        stages[-1].append(expand)
        if channels in taps:
            stages.append(nn.Sequential())
        stages[-1].extend([*rest, *(_Residual(*_block(channels, channels, 1)) for _ in range(blocks - 1))])
        inputs = channels
    stages[-1].append(ConvNorm(inputs, 1280))
    stages += [extra_stage(1280, 256), extra_stage(256, 256), extra_stage(256, 256), extra_stage(256, 128)]
    return Stages(stages, spec.sources)


def _block(inputs: int, outputs: int, stride: int) -> list[ConvNorm]:
    wide = inputs * _EXPANSION
    return [
        ConvNorm(inputs, wide),
        ConvNorm(wide, wide, 3, stride, groups=wide),
        ConvNorm(wide, outputs, activation=nn.Identity),
    ]


def load_classifier(stages: nn.ModuleList, state: Mapping[str, Tensor]) -> None:
    """Copy in an ImageNet MobileNetV2 that timm or torchvision saved."""
    names = _timm_names() if "conv_stem.weight" in state else _torchvision_names()
    layers = (layer for layer in stages.modules() if isinstance(layer, ConvNorm))
    for layer, (conv, norm) in zip(layers, names, strict=False):
        layer.conv.load_state_dict({"weight": state[f"{conv}.weight"]})
        statistics = {key: state[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")}
        layer.norm.load_state_dict(statistics)


def _timm_names() -> Iterator[tuple[str, str]]:
    yield from (
        ("conv_stem", "bn1"),
        ("blocks.0.0.conv_dw", "blocks.0.0.bn1"),
        ("blocks.0.0.conv_pw", "blocks.0.0.bn2"),
    )
    for group, (_, blocks, _) in enumerate(_GROUPS, 1):
        for block in range(blocks):
            for index, conv in enumerate(("pw", "dw", "pwl"), 1):
                yield f"blocks.{group}.{block}.conv_{conv}", f"blocks.{group}.{block}.bn{index}"
    yield "conv_head", "bn2"


def _torchvision_names() -> Iterator[tuple[str, str]]:
    pairs = [("0.0", "0.1"), ("1.conv.0.0", "1.conv.0.1"), ("1.conv.1", "1.conv.2")]
    for block in range(2, 18):
        pairs += [(f"{block}.conv.{a}", f"{block}.conv.{b}") for a, b in (("0.0", "0.1"), ("1.0", "1.1"), ("2", "3"))]
    return ((f"features.{conv}", f"features.{norm}") for conv, norm in [*pairs, ("18.0", "18.1")])
