"""The table of backbones. Imports no torch.

A backbone is a module in this folder with two functions. ``build(spec)`` gives a network from normalised pixels to a
list of feature maps, with the method ``layers_until`` of :class:`~ssd_detector.model.layers.Stages`.
``load_classifier(network, state)`` copies an ImageNet classifier into it.
"""

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Layout:
    """The standard priors of a classic SSD, at its own input side."""

    side: int
    sizes: tuple[float, ...]  # one per map, and one more for the last map's second square
    ratio_counts: tuple[int, ...]  # 1 where a map has only the first aspect ratio, 2 where it has all
    steps: tuple[float, ...] | None = None
    voc_sizes: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Backbone:
    """A backbone's code, its ImageNet weights, the classic SSDs built on it, and its training defaults."""

    module_name: str
    weights: str | None = None  # a repository on huggingface.co
    revision: str | None = None
    layouts: dict[str, Layout] = field(default_factory=dict)  # by the name that --model takes
    normalised_channels: int = 0  # of the finest map, if that is L2-normalised on its way to the heads
    has_atrous_layers: bool = False
    learning_rate: float = 1e-3  # of a classic SSD under AdamW
    images: int = 16_000  # that a classic SSD is shown in a run
    freeze: int = 3
    rate_share: float = 0.5  # of the learning rate, under a pyramid

    @property
    def module(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module_name}")


BACKBONES = {
    "mobilenetv2": Backbone(
        "mobilenet",
        "timm/mobilenetv2_100.ra_in1k",
        "5afa12513b048c79b9147a5d210e9bdc50035481",
        {
            "mobilenet": Layout(300, (21, 45, 99, 153, 207, 245, 280, 315), (1, 2, 2, 2, 2, 1, 1)),
            "mobilenet-small": Layout(300, (30, 75, 130, 185, 230, 275, 315), (1, 2, 2, 2, 1, 1)),
        },
    ),
    "vgg16": Backbone(
        "vgg",
        "timm/vgg16.tv_in1k",
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        {  # `sizes` are the paper's COCO sizes, which reach smaller objects than its VOC sizes
            "ssd300": Layout(
                300,
                (21, 45, 99, 153, 207, 261, 315),
                (1, 2, 2, 2, 1, 1),
                steps=(8, 16, 32, 64, 100, 300),
                voc_sizes=(30, 60, 111, 162, 213, 264, 315),
            ),
            "ssd512": Layout(
                512,
                (20, 51, 133, 215, 296, 378, 460, 542),
                (1, 2, 2, 2, 2, 1, 1),
                steps=(8, 16, 32, 64, 128, 256, 512),
                voc_sizes=(35, 76, 153, 230, 307, 384, 460, 537),
            ),
        },
        normalised_channels=512,
        has_atrous_layers=True,
        learning_rate=2e-4,
        images=5_800,  # VGG needs fewer, and each costs ten times as much
        freeze=2,
    ),
    "convnext_atto.d2_in1k": Backbone(
        "timm_models",
        "timm/convnext_atto.d2_in1k",
        "435c0a8d02d5b872e90c8cde36887465982cb399",
        freeze=4,
        rate_share=0.15,
    ),
    "timm": Backbone("timm_models", freeze=4, rate_share=0.15),  # any other of timm's models, whose weights timm finds
}
PYRAMID_BACKBONE = "convnext_atto.d2_in1k"

LAYOUTS = {name: layout for backbone in BACKBONES.values() for name, layout in backbone.layouts.items()}
