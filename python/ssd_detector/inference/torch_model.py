"""Run a network and ``ssd_ext.detect`` on a batch, in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ssd_ext
from ssd_detector.data.pixels import stack_channels_last, stretch
from ssd_detector.hardware import Precision, autocast, choose_device, choose_dtype
from ssd_detector.inference.options import DetectionOptions
from ssd_detector.model.network import SSD

_FIRST_ROWS = 1024  # `detect` fills a fixed number of rows, and runs again with more for a picture that needs them


class TorchModel:
    """A copy of a model on its device. It has the attributes and methods of :class:`OnnxModel`."""

    def __init__(self, model: SSD, device: str | torch.device | None, precision: Precision, cuda_graph: bool) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.network = model.for_inference().to(self.device)
        spec = model.spec
        self.class_names, self.input_size = spec.class_names, spec.input_size
        self.trained_on = model.provenance.trained_on
        self.defaults: dict[str, Any] = {"tile": spec.tile or 0}
        # JPEG's own reduction averages, as antialiasing does. Stopping at twice the input keeps the two alike.
        height, width = spec.input_size
        self.decode_size = (2 * width, 2 * height) if spec.preprocessing.antialias else None
        self._replays = cuda_graph and self.device.type == "cuda"
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, Tensor, ssd_ext.Detections]]] = {}

    def check(self, options: DetectionOptions) -> None:
        """Refuse options that the model cannot honour, of which there are none."""

    def resize(self, pixels: Tensor) -> Tensor:
        return stretch(pixels, self.input_size, antialias=self.network.spec.preprocessing.antialias)

    @torch.no_grad()
    def detect(self, pixels: Sequence[Tensor], options: DetectionOptions) -> list[dict[str, Tensor]]:
        """The detections in resized pictures, in their pixels, on the CPU."""
        batch = stack_channels_last(pixels).to(self.device, non_blocking=True)
        limit = options.max_detections or len(self.network.priors) * len(self.class_names)
        rows = min(limit, _FIRST_ROWS)
        logits, offsets, found = (self._replay if self._replays else self._forward)(batch, options, rows)
        while rows < limit and found.counts.max() == rows:
            rows = min(limit, 8 * rows)
            found = select(self.network, logits, offsets, options, rows)
        return ssd_ext.Detections(*(part.cpu() for part in found)).to_list()

    def _forward(
        self, batch: Tensor, options: DetectionOptions, rows: int
    ) -> tuple[Tensor, Tensor, ssd_ext.Detections]:
        with autocast(self.device, self.dtype):
            logits, offsets = self.network(batch)
        return logits, offsets, select(self.network, logits, offsets, options, rows)

    def _replay(self, batch: Tensor, options: DetectionOptions, rows: int) -> tuple[Tensor, Tensor, ssd_ext.Detections]:
        key = (len(batch), batch.dtype, options)
        with torch.cuda.device(self.device):
            if key not in self._graphs:
                graph, stream, recorded = torch.cuda.CUDAGraph(), torch.cuda.Stream(), batch.clone()
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    # cuDNN chooses its algorithms on a first call, which cannot be recorded.
                    self._forward(recorded, options, rows)
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._graphs[key] = (graph, recorded, self._forward(recorded, options, rows))
            graph, recorded, outputs = self._graphs[key]
            recorded.copy_(batch)
            graph.replay()
        return outputs


def select(network: SSD, logits: Tensor, offsets: Tensor, options: DetectionOptions, rows: int) -> ssd_ext.Detections:
    """The best ``rows`` detections in a network's output, with labels from 1 under either activation."""
    spec = network.spec
    found = ssd_ext.detect(
        logits,
        offsets,
        network.priors,
        activation=spec.activation,
        image_size=spec.input_size,
        score_threshold=options.score_threshold,
        iou_threshold=options.iou_threshold,
        top_k=options.top_k and min(options.top_k, len(network.priors)),
        max_detections=rows,
    )
    return found._replace(labels=found.labels + (found.labels >= 0)) if spec.activation == "sigmoid" else found
