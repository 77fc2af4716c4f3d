"""Write a detector as one ONNX file of standard operators, from pixels to final detections."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import Detector
from ssd_detector.model.network import SSD
from ssd_detector.tools.onnx_input import input_graph
from ssd_ext import reference

OPSET = 18  # the first whose Resize can antialias
_TRACED_BATCH = 2  # With 1, the exporter could drop or merge the batch axis.

# ssd_ext.multiclass_nms in ONNX's text format. The results are scattered back to fixed shapes, so that one TopK
# orders each image and breaks ties as ssd_ext does, by prior and then class.
_SELECTION = """
selection (float[batch, {priors}, 4] all_boxes, float[batch, {priors}, {classes}] all_scores, float[4] extent)
    => (float[batch, {limit}, 4] boxes, float[batch, {limit}] scores, int64[batch, {limit}] labels, int64[batch] counts)
<int64[1] top_k = {{{top_k}}}, int64[1] limit = {{{limit}}}, int64 classes = {{{classes}}},
 float[1] iou_threshold = {{{iou_threshold:.17f}}}, float[1] score_threshold = {{{score_threshold:.17f}}},
 float[4] input_extent = {{{width}, {height}, {width}, {height}}}, int64[3] swap = {{0, 2, 1}},
 int64[2] flat = {{0, -1}}, int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, float zero = {{0}},
 int64 one = {{1}}, int64 none = {{-1}}>
{{
    by_class = Transpose<perm = [0, 2, 1]>(all_scores)
    top_scores, top_priors = TopK(by_class, top_k)
    by_class_shape = Shape(by_class)
    by_class_zeros = ConstantOfShape(by_class_shape)
    candidates = ScatterElements<axis = 2>(by_class_zeros, top_priors, top_scores)
    selected = NonMaxSuppression(all_boxes, candidates, limit, iou_threshold, score_threshold)

    kept = Gather<axis = 1>(selected, swap)
    kept_scores = GatherND(all_scores, kept)
    by_prior_shape = Shape(all_scores)
    by_prior_zeros = ConstantOfShape(by_prior_shape)
    survivors = ScatterND(by_prior_zeros, kept, kept_scores)
    flat_survivors = Reshape(survivors, flat)
    scores, best = TopK(flat_survivors, limit)

    found = Greater(scores, zero)
    found_numbers = Cast<to = 7>(found)
    counts = ReduceSum<keepdims = 0>(found_numbers, axis1)
    best_classes = Mod(best, classes)
    best_labels = Add(best_classes, one)
    labels = Where(found, best_labels, none)

    best_priors = Div(best, classes)
    best_rows = Unsqueeze(best_priors, axis2)
    best_boxes = GatherND<batch_dims = 1>(all_boxes, best_rows)
    scale = Div(extent, input_extent)
    scaled_boxes = Mul(best_boxes, scale)
    inside_boxes = Min(scaled_boxes, extent)
    found_rows = Unsqueeze(found, axis2)
    boxes = Where(found_rows, inside_boxes, zero)
}}
"""


def export(weights: str | Path | SSD, out: str | Path, *, resize: bool = True, **postprocessing: Any) -> Path:
    """Write an ONNX file that does what :func:`predict` does, and give its path.

    Its input is ``images``, ``[B, H, W, 3]`` RGB bytes. Its outputs are ``boxes [B, K, 4]`` in those images' pixels,
    ``scores [B, K]``, ``labels [B, K]`` and ``counts [B]``, as in :class:`ssd_ext.Detections`. The metadata entry
    ``class_names`` is a JSON list that starts with label 1's name.

    Args:
        resize: take pictures of any size. Otherwise they must have the network's input size.
        postprocessing: as for :func:`predict`.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":  # which also keeps the weights from being overwritten
        raise UserError(f"the output file's name must end in .onnx, got {path}")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError('ONNX export needs the export extra: pip install "ssd-ext[export]"')
    import onnx

    detector = Detector(weights, device="cpu", **postprocessing).with_defaults(max_detections=200)
    path.parent.mkdir(parents=True, exist_ok=True)

    model = _trace(detector.network)
    _free_batch(model.graph)
    network = onnx.compose.add_prefix_graph(model.graph, "network/", rename_inputs=False, rename_outputs=False)
    before = onnx.parser.parse_graph(input_graph(detector.spec, resize=resize))
    after = onnx.parser.parse_graph(_selection_text(detector))
    graph = onnx.compose.merge_graphs(before, network, [("pixels", "pixels")])
    links = [(name, name) for name in ("all_boxes", "all_scores", "extent")]
    model.graph.CopyFrom(onnx.compose.merge_graphs(graph, after, links, name="ssd", doc_string=""))

    metadata = {"class_names": detector.class_names, "input_size": detector.spec.input_size}
    metadata |= asdict(detector.options)
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    write_atomically(path, model.SerializeToString())
    return path


class _Candidates(nn.Module):
    """Every prior's clipped box and object scores."""

    def __init__(self, network: SSD) -> None:
        super().__init__()
        self.network = network
        height, width = network.spec.input_size
        self.extent = torch.tensor([width, height, width, height], dtype=torch.float32)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits, offsets = self.network(pixels)
        boxes = reference.decode(offsets, self.network.priors)
        return boxes.clamp(min=0).minimum(self.extent), logits.softmax(-1)[..., 1:]


def _trace(network: SSD) -> Any:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        with warnings.catch_warnings():  # The exporter's notes are about its own internals.
            warnings.simplefilter("ignore")
            logger.setLevel(logging.ERROR)
            program = torch.onnx.export(
                _Candidates(network).to(memory_format=torch.contiguous_format).eval(),
                (torch.zeros(_TRACED_BATCH, 3, *network.spec.input_size),),
                input_names=["pixels"],
                output_names=["all_boxes", "all_scores"],
                opset_version=OPSET,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which hold the paths of this computer
    return model


def _free_batch(graph: Any) -> None:
    """Let a traced graph take any batch. Tracing with a symbolic batch instead takes three times as long.

    The batch is the first axis throughout, so its size appears only in the targets of Reshape and Expand.
    """
    from onnx import numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type in ("Reshape", "Expand"):
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            assert shape[0] == _TRACED_BATCH, f"{node.name} moves the batch axis"
            shape[0] = 0 if node.op_type == "Reshape" else 1  # how each says "as in the input"
            del node.attribute[:]  # allowzero
            node.input[1] = f"any_batch_{index}"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
    used = {name for node in graph.node for name in node.input}
    for name in constants.keys() - used:
        graph.initializer.remove(constants[name])
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"


def _selection_text(detector: Detector) -> str:
    options, priors, classes = detector.options, len(detector.network.priors), len(detector.class_names)
    return _SELECTION.format(
        priors=priors,
        classes=classes,
        top_k=min(options.top_k or priors, priors),
        limit=min(options.max_detections, priors * classes),
        iou_threshold=options.iou_threshold,
        score_threshold=options.score_threshold,
        height=detector.spec.input_size[0],
        width=detector.spec.input_size[1],
    )
