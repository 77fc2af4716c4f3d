"""From pictures to detections, with a trained model."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssd_detector.data.pixels import Picture, as_pixels
from ssd_detector.errors import UserError
from ssd_detector.hardware import Precision
from ssd_detector.inference import tiles
from ssd_detector.inference.onnx_model import OnnxModel
from ssd_detector.inference.options import CPU_BATCH_SIZE, GPU_BATCH_SIZE, MAX_BATCH_SIZE, DetectionOptions
from ssd_detector.inference.torch_model import TorchModel
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import ModelSpec
from ssd_detector.model.weights import load_weights

_OPTIONS = tuple(field.name for field in fields(DetectionOptions))


class Detector:
    """A model ready for inference: ``Detector("best.safetensors")([picture])``.

    Args:
        weights: a weights file, an exported ``.onnx`` file, a foreign SSD300 checkpoint, ``"coco"``, or a model, which
            is copied.
        device: by default CUDA if present, else the CPU.
        precision: of the network. ``"auto"`` takes a 16-bit type where that is faster.
        cuda_graph: on CUDA, record network and ``detect`` once per batch size and replay them as one graph.
            Such a detector must be called from one thread at a time.
        options: any of the fields of :class:`DetectionOptions`. One that is left out, or ``None``, gets the default of
            whatever uses the detector, so a detector gives the same results as its file does.
    """

    def __init__(
        self,
        weights: str | Path | SSD,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "float32",
        cuda_graph: bool = False,
        **options: Any,
    ) -> None:
        self.model: TorchModel | OnnxModel
        if isinstance(weights, SSD):
            self.model = TorchModel(weights, device, precision, cuda_graph)
        elif Path(weights).suffix.lower() == ".onnx":
            self.model = OnnxModel(Path(weights).expanduser(), device, precision)
        else:
            self.model = TorchModel(load_weights(weights), device, precision, cuda_graph)
        self.class_names, self.device, self.dtype = self.model.class_names, self.model.device, self.model.dtype
        self.batch_size = CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE
        self._defaults: dict[str, Any] = {}
        self._chosen: dict[str, Any] = {}
        self._choose(options)

    @property
    def network(self) -> SSD:
        if isinstance(self.model, OnnxModel):
            raise UserError("this needs the weights themselves, not an exported ONNX file")
        return self.model.network

    @property
    def spec(self) -> ModelSpec:
        return self.network.spec

    def with_options(self, **options: Any) -> "Detector":
        """A detector that shares this one's model, and has these fields of :class:`DetectionOptions` changed."""
        changed = copy.copy(self)
        changed._choose(options)
        return changed

    def with_defaults(self, **defaults: Any) -> "Detector":
        """As :meth:`with_options`, but only for the options that neither the user nor the model has chosen."""
        changed = copy.copy(self)
        changed._defaults = defaults | self._defaults
        changed._choose({})
        return changed

    def __call__(self, pictures: Sequence[Picture]) -> list[dict[str, Tensor]]:
        """Detect in one batch of pictures; see :meth:`preprocess` and :meth:`run`."""
        prepared = [self.preprocess(picture) for picture in pictures]
        return self.run([pixels for pixels, _ in prepared], [size for _, size in prepared])

    def preprocess(self, picture: Picture) -> tuple[Tensor, tuple[int, int]]:
        """Make a picture ready for :meth:`run`. Safe to call from several threads.

        Args:
            picture: a PIL image, or RGB as an ``[H, W, 3]`` array or ``[3, H, W]`` tensor; uint8, or floating in 0-1.

        Returns:
            ``[3, h, w]`` pixels in 0-255, and the picture's own height and width.
        """
        pixels = as_pixels(picture)
        return self.resize(pixels), (pixels.shape[1], pixels.shape[2])

    def resize(self, pixels: Tensor) -> Tensor:
        """Stretch ``[3, H, W]`` pixels in 0-255 to the input size, unless they are to be cut into tiles."""
        return pixels if self.options.tile else self.model.resize(pixels)

    def run(self, pixels: Sequence[Tensor], sizes: Sequence[tuple[int, int]]) -> list[dict[str, Tensor]]:
        """Detect in preprocessed pictures.

        Returns:
            Per picture, on the CPU and best first: ``boxes`` in pixels of a picture of that height and width,
            ``scores``, and ``labels`` from 1.
        """
        if self.options.tile:
            return [self._run_in_tiles(picture) for picture in pixels]
        return self._run_whole(pixels, sizes)

    def _choose(self, options: dict[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise UserError(f"unknown option {unknown[0]!r}; a detector's options are {', '.join(_OPTIONS)}")
        self._chosen = self._chosen | {name: value for name, value in options.items() if value is not None}
        self.options = DetectionOptions(**self._defaults | self.model.defaults | self._chosen)
        self.model.check(self.options)

    def _run_whole(self, pixels: Sequence[Tensor], sizes: Sequence[tuple[int, int]]) -> list[dict[str, Tensor]]:
        results = []
        detections = self.model.detect(pixels, self.options) if pixels else []
        for found, resized, (height, width) in zip(detections, pixels, sizes, strict=True):
            extent = torch.tensor([width, height] * 2)
            scale = extent / torch.tensor([resized.shape[2], resized.shape[1]] * 2)
            boxes = (found["boxes"] * scale).minimum(extent)  # rounding must not push a box over the edge
            # Copies, or each result would keep its whole padded batch alive.
            results.append({"boxes": boxes, "scores": found["scores"].clone(), "labels": found["labels"].clone()})
        return results

    def _run_in_tiles(self, pixels: Tensor) -> dict[str, Tensor]:
        # Tiles are square where training's were. Otherwise they are shaped like the input, and so are not distorted.
        shape = (1, 1) if self.model.defaults["tile"] else self.model.input_size
        windows = tiles.windows(pixels.shape[1], pixels.shape[2], self.options.tile, shape)
        detections = []
        for start in range(0, len(windows), self.batch_size):
            crops = [pixels[:, y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + self.batch_size]]
            sizes = [(crop.shape[1], crop.shape[2]) for crop in crops]
            detections += self._run_whole([self.model.resize(crop) for crop in crops], sizes)
        merged = tiles.merge(detections, windows, self.options)
        # A default cap is for one pass of the network. Only the user's own is for the whole picture.
        return {name: part[: self._chosen.get("max_detections")] for name, part in merged.items()}


Weights = str | Path | SSD | Detector


def as_detector(weights: Weights, *, batch_size: int | None = None, **options: Any) -> Detector:
    """A detector with these arguments of :class:`Detector`. One that is ready keeps the options not named here."""
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise UserError(f"batch_size must be 1 to {MAX_BATCH_SIZE}, got {batch_size}")
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(weights, Detector):
        detector = Detector(weights, **options)
    elif fixed := [name for name in ("device", "precision", "cuda_graph") if name in options]:
        raise UserError(f"a Detector's model is already loaded; give {', '.join(fixed)} when you create it")
    else:
        detector = weights.with_options(**options)
    detector.batch_size = batch_size or detector.batch_size
    return detector
