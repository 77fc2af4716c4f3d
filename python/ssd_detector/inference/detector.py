"""From pictures to detections, with a trained model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

import ssd_ext
from ssd_detector.data.images import upright_rgb
from ssd_detector.errors import UserError
from ssd_detector.hardware import Precision, autocast, choose_device, choose_dtype
from ssd_detector.model.network import SSD
from ssd_detector.model.weights import load_weights

Picture = Image.Image | np.ndarray | Tensor


@dataclass(frozen=True)
class Postprocessing:
    """The options of :func:`ssd_ext.detect`."""

    score_threshold: float = 0.01
    iou_threshold: float = 0.45
    top_k: int = 400
    max_detections: int = 200

    def __post_init__(self) -> None:
        for name in ("score_threshold", "iou_threshold"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name} must be between 0 and 1, got {getattr(self, name)}")
        for name in ("top_k", "max_detections"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1, got {getattr(self, name)}")


class Detector:
    """A model ready for inference: ``Detector("best.safetensors")([picture])``.

    Args:
        weights: a weights file, a foreign SSD300 checkpoint, ``"coco"``, or a model, which is copied.
        device: by default CUDA if present, else the CPU.
        precision: of the network. ``"auto"`` takes a 16-bit type where that is faster.
        cuda_graph: on CUDA, record network and ``detect`` once per batch size and replay them as one graph.
            Such a detector must be called from one thread at a time.
        postprocessing: any of the fields of :class:`Postprocessing`.
    """

    def __init__(
        self,
        weights: str | Path | SSD,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "float32",
        cuda_graph: bool = False,
        **postprocessing: float,
    ) -> None:
        self.postprocessing = Postprocessing(**postprocessing)  # type: ignore[arg-type]
        self.device = choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        model = weights if isinstance(weights, SSD) else load_weights(weights)
        self.spec = model.spec
        self.class_names = model.spec.class_names
        self.network = model.for_inference().to(self.device)
        self._replays = cuda_graph and self.device.type == "cuda"
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Tensor, ssd_ext.Detections]] = {}

    def __call__(self, pictures: Sequence[Picture]) -> list[dict[str, Tensor]]:
        """Detect in one batch of pictures; see :meth:`preprocess` and :meth:`run`."""
        prepared = [self.preprocess(picture) for picture in pictures]
        return self.run([pixels for pixels, _ in prepared], [size for _, size in prepared])

    def preprocess(self, picture: Picture) -> tuple[Tensor, tuple[int, int]]:
        """Stretch a picture to the input size. Safe to call from several threads.

        Args:
            picture: a PIL image, or RGB as an ``[H, W, 3]`` array or ``[3, H, W]`` tensor; uint8, or floating in 0-1.

        Returns:
            ``[3, h, w]`` pixels in 0-255, and the picture's own height and width.
        """
        pixels = as_pixels(picture)
        size = (pixels.shape[1], pixels.shape[2])
        return stretch(pixels, self.spec.input_size, antialias=self.spec.preprocessing.antialias), size

    @torch.no_grad()
    def run(self, pixels: Sequence[Tensor], sizes: Sequence[tuple[int, int]]) -> list[dict[str, Tensor]]:
        """Detect in preprocessed pictures.

        Returns:
            Per picture, on the CPU and best first: ``boxes`` in pixels of a picture of that height and width,
            ``scores``, and ``labels`` from 1.
        """
        if not pixels:
            return []
        batch = stack_channels_last(pixels).to(self.device, non_blocking=True)
        found = ssd_ext.Detections(*(part.cpu() for part in (self._replay if self._replays else self._detect)(batch)))
        scale = (torch.tensor(sizes) / torch.tensor(self.spec.input_size)).flip(1).repeat(1, 2)
        limit = torch.tensor(sizes).flip(1).repeat(1, 2)  # rounding must not push a box over the edge
        return found._replace(boxes=(found.boxes * scale[:, None]).minimum(limit[:, None])).to_list()

    def _detect(self, batch: Tensor) -> ssd_ext.Detections:
        with autocast(self.device, self.dtype):
            logits, offsets = self.network(batch)
        options = asdict(self.postprocessing)
        return ssd_ext.detect(logits, offsets, self.network.priors, image_size=self.spec.input_size, **options)

    def _replay(self, batch: Tensor) -> ssd_ext.Detections:
        key = (len(batch), batch.dtype, self.postprocessing)
        with torch.cuda.device(self.device):
            if key not in self._graphs:
                graph, stream, recorded = torch.cuda.CUDAGraph(), torch.cuda.Stream(), batch.clone()
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    self._detect(recorded)  # cuDNN chooses its algorithms on a first call, which cannot be recorded
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._graphs[key] = (graph, recorded, self._detect(recorded))
            graph, recorded, found = self._graphs[key]
            recorded.copy_(batch)
            graph.replay()
        return found


def as_pixels(picture: Picture) -> Tensor:
    """Give ``[3, H, W]`` RGB in 0-255: uint8, or float32 if the picture was floating."""
    if isinstance(picture, Image.Image):
        pixels = torch.from_numpy(np.array(upright_rgb(picture))).permute(2, 0, 1)
    elif isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[2] == 3:
        pixels = torch.from_numpy(picture.copy()).permute(2, 0, 1)
    elif isinstance(picture, Tensor) and picture.ndim == 3 and picture.shape[0] == 3:
        pixels = picture
    else:
        got = f"{type(picture).__name__} {list(getattr(picture, 'shape', []))}"
        raise UserError(f"a picture is a PIL image, an [H, W, 3] array or a [3, H, W] tensor, got {got}")
    if not pixels.numel() or not (pixels.is_floating_point() or pixels.dtype == torch.uint8):
        raise UserError(f"a picture needs uint8 or floating pixels, got {pixels.dtype} {list(pixels.shape)}")
    if not pixels.is_floating_point():
        return pixels
    if (peak := float(pixels.max())) > 2:  # leaves room for the overshoot of bicubic resampling
        raise UserError(f"a picture of floating pixels must be in 0-1, got values up to {peak:g}")
    return pixels.float() * 255


def stretch(pixels: Tensor, size: tuple[int, int], *, antialias: bool) -> Tensor:
    """Resample ``[3, H, W]`` bilinearly. Antialiased bytes stay bytes on the CPU, which has a fast kernel for them."""
    if not (antialias and pixels.is_cpu):
        pixels = pixels.float()
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # strides that torch recognises as channels-last
    return functional.interpolate(batch, size, mode="bilinear", antialias=antialias)[0]


def stack_channels_last(pixels: Sequence[Tensor]) -> Tensor:
    """Stack ``[3, H, W]`` pictures in the memory order that convolutions are fastest in."""
    return torch.stack([picture.permute(1, 2, 0) for picture in pixels]).permute(0, 3, 1, 2)
