"""Everything about a detector except its weights. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ssd_detector.errors import UserError

Architecture = Literal["mobilenet", "mobilenet-small", "ssd300", "ssd512"]
Shape = tuple[float, float]  # width and height, in pixels of the network's input

MIN_INPUT_SIDE = 64  # batch normalisation needs more than one cell at stride 32
MAX_INPUT_SIDE = 4096


@dataclass(frozen=True)
class PriorSpec:
    """The priors of each source map in use, finest map first."""

    shapes: tuple[tuple[Shape, ...], ...]  # what one cell holds
    steps: tuple[float, ...] | None = None  # pixels between cells; None spreads the cells evenly over the input
    clip: Literal["none", "size", "centre_and_size"] = "none"  # Caffe, torchvision, ssd.pytorch


@dataclass(frozen=True)
class Preprocessing:
    """Pictures are stretched bilinearly to the input size; the network then takes ``(RGB in 0-255 - mean) / std``."""

    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)
    antialias: bool = True


@dataclass(frozen=True)
class ModelSpec:
    """A detector's shape. Label ``n`` is ``class_names[n - 1]``; score column 0 is background."""

    architecture: Architecture
    class_names: tuple[str, ...]
    input_size: tuple[int, int]  # height, width
    sources: tuple[int, ...]  # the architecture's maps that have heads; 0 is the finest
    priors: PriorSpec
    preprocessing: Preprocessing = Preprocessing()
    atrous: bool = True  # VGG only: subsampled, dilated fc6 and fc7 in place of the full ones
    tile: int | None = None  # the side of the crops that it was trained on, in pixels of the pictures

    def __post_init__(self) -> None:
        height, width = self.input_size
        if not (min(height, width) >= MIN_INPUT_SIDE and max(height, width) <= MAX_INPUT_SIDE):
            raise UserError(f"input sides must be {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE} pixels, got {height}x{width}")

    @property
    def activation(self) -> Literal["softmax", "sigmoid"]:
        """Under softmax, column 0 is background and a label is its column. Under sigmoid, label 1 is column 0."""
        return "softmax"

    @property
    def columns(self) -> int:
        return len(self.class_names) + 1

    @property
    def is_vgg(self) -> bool:
        return self.architecture in ("ssd300", "ssd512")

    def resized(self, input_size: tuple[int, int]) -> "ModelSpec":
        """The same model at another input size.

        The largest priors grow with the input. The smallest keep their pixels, as the finest map keeps its stride,
        so a larger input reaches smaller objects. The paper's SSD512 relates to its SSD300 in nearly this way.
        """
        if input_size == self.input_size:
            return self
        spec = replace(self, input_size=input_size)
        growth = math.sqrt(math.prod(input_size) / math.prod(self.input_size))
        smallest, largest = LAYOUTS[self.architecture].sizes[0], math.sqrt(math.prod(self.input_size))

        def grown(width: float, height: float) -> Shape:
            share = math.log(math.sqrt(width * height) / smallest, largest / smallest)
            factor = growth ** min(max(share, 0), 1)
            return width * factor, height * factor

        shapes = tuple(tuple(grown(*shape) for shape in cell) for cell in self.priors.shapes)
        return replace(spec, priors=replace(self.priors, shapes=shapes, steps=None))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelSpec":
        """Undo :meth:`to_dict`, also after a trip through JSON."""
        fields = as_tuples(fields)
        nested = {"priors": PriorSpec(**fields["priors"]), "preprocessing": Preprocessing(**fields["preprocessing"])}
        return cls(**fields | nested)


def as_tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples, at any depth."""
    if isinstance(value, dict):
        return {key: as_tuples(item) for key, item in value.items()}
    return tuple(as_tuples(item) for item in value) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Layout:
    """An architecture's standard priors, at its own input side."""

    side: int
    sizes: tuple[float, ...]  # one per map, and one more for the last map's second square
    ratio_counts: tuple[int, ...]  # 1 where a map has only the first aspect ratio, 2 where it has all
    steps: tuple[float, ...] | None = None
    voc_sizes: tuple[float, ...] | None = None


# For VGG, `sizes` are the paper's COCO sizes, which reach smaller objects than its VOC sizes.
LAYOUTS: dict[Architecture, Layout] = {
    "mobilenet": Layout(300, (21, 45, 99, 153, 207, 245, 280, 315), (1, 2, 2, 2, 2, 1, 1)),
    "mobilenet-small": Layout(300, (30, 75, 130, 185, 230, 275, 315), (1, 2, 2, 2, 1, 1)),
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
}


def standard_spec(
    architecture: Architecture,
    class_names: Sequence[str],
    *,
    input_size: tuple[int, int] | None = None,
    prior_sizes: Literal["standard", "voc"] = "standard",
    aspect_ratios: Sequence[float] = (2, 3),
    sources: Sequence[int] | None = None,
    atrous: bool = True,
) -> ModelSpec:
    """Describe one of the four architectures, with priors laid out as in the paper.

    Args:
        input_size: height and width. See :meth:`ModelSpec.resized`.
        prior_sizes: ``"voc"`` gives the VGG models the paper's larger VOC priors.
        aspect_ratios: each adds a wide and a tall prior to a cell's two squares. Maps with four priors
            a cell in the paper take only the first.
        sources: the maps to predict from. The priors of the others move to the nearest map in use,
            so that every object size stays covered.
    """
    if architecture not in LAYOUTS:
        raise UserError(f"unknown model {architecture!r}; choose from {', '.join(LAYOUTS)}")
    layout = LAYOUTS[architecture]
    levels = range(len(layout.ratio_counts))
    used = tuple(levels if sources is None else sorted(set(sources)))
    sizes = layout.voc_sizes if prior_sizes == "voc" else layout.sizes
    if not used or not set(used) <= set(levels):
        raise UserError(f"{architecture} has source maps 0 to {levels[-1]}, got {list(used)}")
    if not all(1 < ratio < math.inf for ratio in aspect_ratios):
        raise UserError(f"aspect ratios must be above 1 (each is used both ways), got {list(aspect_ratios)}")
    if sizes is None or (not atrous and architecture.startswith("mobilenet")):
        raise UserError(f"VOC prior sizes and full fc6 and fc7 are for ssd300 and ssd512, not {architecture}")

    shapes: dict[int, list[Shape]] = {source: [] for source in used}
    for level in levels:
        size, between = float(sizes[level]), math.sqrt(sizes[level] * sizes[level + 1])
        cell = [(size, size), (between, between)]
        for ratio in aspect_ratios[:1] if layout.ratio_counts[level] == 1 else aspect_ratios:
            long, short = size * math.sqrt(ratio), size / math.sqrt(ratio)
            cell += [(long, short), (short, long)]
        shapes[min(used, key=lambda source: abs(source - level))] += cell

    steps = tuple(layout.steps[source] for source in used) if layout.steps else None
    priors = PriorSpec(tuple(tuple(cell) for cell in shapes.values()), steps)
    spec = ModelSpec(architecture, tuple(class_names), (layout.side, layout.side), used, priors, atrous=atrous)
    return spec.resized(input_size or spec.input_size)
