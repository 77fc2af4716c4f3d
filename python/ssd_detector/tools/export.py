"""Write a detector as one ONNX file of standard operators, from pixels to final detections."""

import json
import logging
import os
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ssd_ext
from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.onnx_model import METADATA, OUTPUTS
from ssd_detector.inference.torch_model import select
from ssd_detector.metrics import Caps
from ssd_detector.model.network import SSD
from ssd_detector.tools.onnx_input import input_graph

OPSET = 18
_TRACED_BATCH = 2  # With 1, the exporter would take the batch size for a constant.


def export(weights: str | Path | SSD, out: str | Path, *, resize: bool = True, **options: Any) -> Path:
    """Write an ONNX file that does what :func:`predict` does, and give its path.

    Its input is ``images``, ``[B, H, W, 3]`` RGB bytes. Its outputs are ``boxes [B, K, 4]`` in those images' pixels,
    ``scores [B, K]``, ``labels [B, K]`` and ``counts [B]``, as in :class:`ssd_ext.Detections`. The metadata entry
    ``class_names`` is a JSON list that starts with label 1's name.

    Args:
        out: a new file, or one from an earlier export.
        resize: take pictures of any size. Otherwise they must have the network's input size.
        options: the fields of :class:`DetectionOptions`. ``max_detections`` is K. By default it is 200, or twice the
            most objects in a training picture if that is more.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UserError(f"the output file's name must end in .onnx, got {path}")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError('ONNX export needs the export extra: pip install "ssd-ext[export]"')
    if os.path.lexists(path) and not _is_replaceable(path):
        raise UserError(f"{path} exists and was not written by `ssd export`; name another file")
    import onnx

    detector = Detector(weights, device="cpu", **options)
    provenance = detector.network.provenance
    detector = detector.with_defaults(max_detections=max(Caps.max_detections, 2 * provenance.most_objects))
    path.parent.mkdir(parents=True, exist_ok=True)

    model = _trace(detector)
    network = onnx.compose.add_prefix_graph(model.graph, "network/", rename_inputs=False, rename_outputs=False)
    start = onnx.parser.parse_graph(input_graph(detector.spec, resize=resize))
    links = [(name, name) for name in ("pixels", "extent")]
    model.graph.CopyFrom(onnx.compose.merge_graphs(start, network, links, name="ssd", doc_string=""))

    metadata = {
        "class_names": detector.class_names,
        "input_size": detector.spec.input_size,
        "antialias": detector.spec.preprocessing.antialias,
        "trained_on": sorted(provenance.trained_on),
        **asdict(detector.options),
    }
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    write_atomically(path, model.SerializeToString())
    return path


def _is_replaceable(path: Path) -> bool:
    """Whether the file is empty or an earlier export, and so can be made again."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    if not path.is_file() or not (content := path.read_bytes()):
        return path.is_file()
    try:
        return {entry.key for entry in onnx.load_model_from_string(content).metadata_props} >= set(METADATA)
    except DecodeError:
        return False


class _Detect(nn.Module):
    """From the network's input to detections in pixels of the original pictures."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.network = detector.network.to(memory_format=torch.contiguous_format)
        self.options = detector.options
        height, width = detector.spec.input_size
        self.input_extent = torch.tensor([width, height, width, height], dtype=torch.float32)
        self.rows = min(self.options.max_detections or 0, len(self.network.priors) * len(detector.class_names))

    def forward(self, pixels: Tensor, extent: Tensor) -> tuple[Tensor, ...]:
        logits, offsets = self.network(pixels)
        found = select(self.network, logits, offsets, self.options, self.rows)
        return (found.boxes * (extent / self.input_extent)).minimum(extent), found.scores, found.labels, found.counts


def _trace(detector: Detector) -> Any:
    with warnings.catch_warnings(), ExitStack() as undo:  # The exporter's notes are about its own internals.
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            _Detect(detector).eval(),
            (torch.zeros(_TRACED_BATCH, 3, *detector.spec.input_size), torch.ones(4)),
            input_names=["pixels", "extent"],
            output_names=OUTPUTS,
            dynamic_shapes=({0: "batch"}, None),
            custom_translation_table=ssd_ext.onnx_translations(),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which hold the paths of this computer
    return model
