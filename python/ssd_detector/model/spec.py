"""Everything about a detector except its weights. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

from ssd_detector.errors import UserError
from ssd_detector.model.backbones import BACKBONES, LAYOUTS, Backbone

ARCHITECTURES = ("pyramid", *LAYOUTS)
Clip = Literal["none", "size", "centre_and_size", "corners"]  # Caffe, torchvision, ssd.pytorch, bubbliiiing
Shape = tuple[float, float]  # width and height, in pixels of the network's input

MIN_INPUT_SIDE = 64  # batch normalisation needs more than one cell at stride 32
MAX_INPUT_SIDE = 4096
MAX_CLASSES = 65_535  # with background, the kernels' limit on score columns
MAX_SHAPES = 256  # priors in one cell
MAX_WIDTH = 1024
PYRAMID_STRIDES = (8, 16, 32, 64)


@dataclass(frozen=True)
class PriorSpec:
    """The priors of each source map in use, finest map first."""

    shapes: tuple[tuple[Shape, ...], ...]  # what one cell holds
    steps: tuple[float, ...] | None = None  # pixels between cells; None spreads the cells evenly over the input
    clip: Clip = "none"

    def __post_init__(self) -> None:
        sides = [side for cell in self.shapes for width, height in cell for side in (width, height)]
        if not all(0 < len(cell) <= MAX_SHAPES for cell in self.shapes):
            raise UserError(f"a cell holds 1 to {MAX_SHAPES} priors, got {[len(cell) for cell in self.shapes]}")
        if not all(0 < length < 1e6 for length in (*sides, *(self.steps or ()))) or self.clip not in get_args(Clip):
            raise UserError("priors need positive, finite sizes and steps, and a known rule for clipping")


@dataclass(frozen=True)
class Preprocessing:
    """Pictures are stretched bilinearly to the input size; the network then takes ``(RGB in 0-255 - mean) / std``."""

    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)
    antialias: bool = True

    def __post_init__(self) -> None:
        pairs = list(zip(self.mean, self.std, strict=True))
        if len(pairs) != 3 or not all(abs(mean) < 1e6 and 1e-6 < std < 1e6 for mean, std in pairs):
            raise UserError(f"pixels cannot be normalised by the mean {self.mean} and the deviation {self.std}")


@dataclass(frozen=True)
class ModelSpec:
    """A detector's shape. Label ``n`` is ``class_names[n - 1]``."""

    architecture: str
    class_names: tuple[str, ...]
    input_size: tuple[int, int]  # height, width
    sources: tuple[int, ...]  # the backbone's maps that are used; 0 is the finest
    priors: PriorSpec
    preprocessing: Preprocessing = Preprocessing()
    atrous: bool = True  # VGG only: subsampled, dilated fc6 and fc7 in place of the full ones
    tile: int | None = None  # the side of the crops that it was trained on, in pixels of the pictures
    timm_model: str | None = None  # a pyramid's backbone, if that is not MobileNetV2
    width: int = 0  # a pyramid's channels

    def __post_init__(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise UserError(f"unknown model {self.architecture!r}; choose from {', '.join(ARCHITECTURES)}")
        height, width = self.input_size
        if not (min(height, width) >= MIN_INPUT_SIDE and max(height, width) <= MAX_INPUT_SIDE):
            raise UserError(f"input sides must be {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE} pixels, got {height}x{width}")
        if len(self.class_names) > MAX_CLASSES or not all(isinstance(name, str) for name in self.class_names):
            raise UserError(f"a model has at most {MAX_CLASSES:,} classes, each with a name")
        if self.is_pyramid and not 8 <= self.width <= MAX_WIDTH:
            raise UserError(f"a pyramid has 8 to {MAX_WIDTH} channels, got {self.width}")
        if self.tile is not None and self.tile < MIN_INPUT_SIDE:
            raise UserError(f"a tile's side must be at least {MIN_INPUT_SIDE} pixels, got {self.tile}")

    @property
    def is_pyramid(self) -> bool:
        """Whether this is the pyramid, and not one of the classic SSDs."""
        return self.architecture == "pyramid"

    @property
    def backbone(self) -> Backbone:
        if self.is_pyramid:
            return BACKBONES.get(self.timm_model or "mobilenetv2", BACKBONES["timm"])
        return next(backbone for backbone in BACKBONES.values() if self.architecture in backbone.layouts)

    @property
    def activation(self) -> Literal["softmax", "sigmoid"]:
        """Under softmax, column 0 is background and a label is its column. Under sigmoid, label 1 is column 0."""
        return "sigmoid" if self.is_pyramid else "softmax"

    @property
    def columns(self) -> int:
        return len(self.class_names) + (self.activation == "softmax")

    def resized(self, input_size: tuple[int, int]) -> "ModelSpec":
        """The same model at another input size.

        A pyramid keeps its priors. In a classic SSD the largest grow with the input. The smallest keep their pixels,
        as the finest map keeps its stride, so a larger input reaches smaller objects. The paper's SSD512 relates to
        its SSD300 in nearly this way.
        """
        spec = replace(self, input_size=input_size)
        if self.is_pyramid or input_size == self.input_size:
            return spec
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


def pyramid_spec(class_names: Sequence[str], input_size: tuple[int, int]) -> ModelSpec:
    """Describe the default feature pyramid. A cell has one square prior, which only sets the scale of its offsets."""
    priors = PriorSpec(tuple(((4.0 * stride, 4.0 * stride),) for stride in PYRAMID_STRIDES), PYRAMID_STRIDES)
    return ModelSpec("pyramid", tuple(class_names), input_size, (0, 1, 2), priors, width=64)


def standard_spec(
    architecture: str,
    class_names: Sequence[str],
    *,
    input_size: tuple[int, int] | None = None,
    prior_sizes: Literal["standard", "voc"] = "standard",
    aspect_ratios: Sequence[float] = (2, 3),
    sources: Sequence[int] | None = None,
    atrous: bool = True,
) -> ModelSpec:
    """Describe one of the classic SSDs, with priors laid out as in the paper.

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
    if sizes is None:
        raise UserError(f"the paper's VOC prior sizes are for its own models, not {architecture}")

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
    if not (atrous or spec.backbone.has_atrous_layers):
        raise UserError(f"full fc6 and fc7 are for VGG, not {architecture}")
    return spec.resized(input_size or spec.input_size)
