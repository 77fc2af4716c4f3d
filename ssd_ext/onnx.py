"""Translations of the inference ops into standard ONNX operators of opset 18.

The graphs rely only on what onnxruntime and OpenVINO do alike. OpenVINO's TopK orders equal values arbitrarily, but
NonMaxSuppression takes them by index in both, so it also serves as the stable sort.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import opset18 as op

from ssd_ext.reference.box_coding import MAX_LOG_GROWTH

Value = Any  # a tensor of the ONNX graph
_FLOAT, _INT64, _DOUBLE = 1, 7, 11  # ONNX's type codes
# The two lowest bfloat16 numbers, since OpenVINO computes in that type by default where the CPU has it.
_OUT = -255 * 2.0**120  # the score of a candidate that is out of the running. OpenVINO mishandles -inf.
_LAST = -254 * 2.0**120  # the lowest score that is in it
_ALL = 2**31 - 1  # as a count of boxes. OpenVINO holds integers in 32 bits.


def translations() -> dict[Any, Any]:
    functions = (nms, batched_nms, decode, multiclass_nms, detect)
    return {getattr(torch.ops.ssd_ext, function.__name__).default: function for function in functions}


def nms(boxes: Value, scores: Value, iou_threshold: float) -> Value:
    boxes, scores = _candidate_list(boxes, scores)
    return op.Gather(_suppress(boxes, scores, iou_threshold, _ALL), 2, axis=1)


def batched_nms(boxes: Value, scores: Value, idxs: Value, iou_threshold: float) -> Value:
    boxes, scores = _candidate_list(boxes, scores)
    idxs = op.Reshape(op.Cast(idxs, to=_FLOAT if idxs.dtype.is_floating_point() else _INT64), [-1])
    idxs = op.Pad(idxs, [0, 1])
    ids = op.Unique(idxs)[0]
    by_class = op.Where(op.Equal(op.Reshape(ids, [1, -1, 1]), idxs), scores, _OUT)  # [1, classes, N]
    return _best_first(op.ReduceMax(_survivors(boxes, by_class, iou_threshold, _ALL), [1], keepdims=0), _ALL)


def decode(offsets: Value, priors: Value, variances: Sequence[float]) -> Value:
    shift, growth = op.Split(_as_float(offsets), axis=-1, num_outputs=2)
    low, high = op.Split(_as_float(priors), axis=-1, num_outputs=2)
    prior_size = op.Sub(high, low)
    centre = op.Add(op.Mul(op.Mul(shift, variances[0]), prior_size), op.Add(low, op.Mul(prior_size, 0.5)))
    half = op.Mul(op.Mul(op.Exp(op.Min(op.Mul(growth, variances[1]), MAX_LOG_GROWTH)), prior_size), 0.5)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=-1)


def multiclass_nms(
    boxes: Value,
    scores: Value,
    score_threshold: float,
    top_k: int | None,
    iou_threshold: float,
    max_detections: int,
    class_agnostic: bool,
    best_class_only: bool,
    soft: str | None = None,
    sigma: float = 0.5,
) -> tuple[Value, ...]:
    if soft is not None:
        raise ValueError(f"ONNX has no Soft-NMS, so soft={soft!r} cannot be exported")
    boxes, scores = _as_float(boxes), op.Transpose(_as_float(scores), perm=[0, 2, 1])  # [B, C, P]
    classes = op.Shape(scores, start=1, end=2)
    passing = op.And(op.Greater(scores, score_threshold), op.Not(op.IsNaN(scores)))  # OpenVINO takes NaN for greater
    scores = op.Where(passing, scores, _OUT)
    if best_class_only:
        scores = _only_best(scores, 1, axis=1)
    if top_k is not None:
        scores = _only_best(scores, top_k, axis=2)

    if class_agnostic:  # every pair of a prior and a class becomes a box of one class
        repeats = op.Concat(op.Constant(value_ints=[1, 1]), classes, axis=0)
        pair_boxes = op.Reshape(op.Tile(boxes, repeats), [0, -1, 4])
        kept = _survivors(pair_boxes, op.Unsqueeze(_by_prior(scores), [1]), iou_threshold, max_detections)
    else:
        kept = _survivors(boxes, scores, iou_threshold, max_detections)
    kept = _by_prior(kept)
    # Fillers give every image max_detections rows.
    pairs = _best_first(op.Pad(kept, [0, 0, 0, max_detections], _LAST), max_detections)
    pairs = op.Reshape(
        pairs, op.Concat(op.Shape(kept, end=1), op.Constant(value_ints=[max_detections]), axis=0), allowzero=1
    )

    found = op.Less(pairs, op.Shape(kept, start=1))
    pairs = op.Where(found, pairs, 0)
    labels = op.Mod(pairs, classes)
    indices = op.Div(op.Sub(pairs, labels), classes)
    found_boxes = op.GatherND(boxes, op.Unsqueeze(indices, [2]), batch_dims=1)
    return (
        op.Where(op.Unsqueeze(found, [2]), found_boxes, 0.0),
        op.Where(found, op.GatherElements(kept, pairs, axis=1), 0.0),
        op.Where(found, labels, -1),
        op.Where(found, indices, -1),
        op.ReduceSum(op.Cast(found, to=_INT64), [1], keepdims=0),
    )


def detect(
    logits: Value,
    offsets: Value,
    priors: Value,
    image_size: Value | None,
    height: Value | float | None,
    width: Value | float | None,
    activation: str,
    variances: Sequence[float],
    *selection: Any,
) -> tuple[Value, ...]:
    boxes = decode(offsets, priors, variances)
    if image_size is not None:
        limits = op.Unsqueeze(op.Gather(op.Cast(image_size, to=_FLOAT), [1, 0, 1, 0], axis=1), [1])
        boxes = op.Min(op.Max(boxes, 0.0), limits)
    elif height is not None:
        boxes = op.Min(op.Max(boxes, 0.0), op.Concat(*map(_side, (width, height, width, height)), axis=0))
    if activation == "sigmoid":
        # Sigmoid is approximated in onnxruntime, to about 1e-7 of 1 and not of the score.
        return multiclass_nms(boxes, op.Reciprocal(op.Add(op.Exp(op.Neg(_as_float(logits))), 1.0)), *selection)
    scores = op.Slice(op.Softmax(_as_float(logits), axis=2), [1], [_ALL], [2])
    boxes, scores, labels, indices, counts = multiclass_nms(boxes, scores, *selection)
    return boxes, scores, op.Where(op.Less(labels, 0), labels, op.Add(labels, 1)), indices, counts


def _as_float(tensor: Value) -> Value:
    if tensor.dtype == _DOUBLE:
        raise TypeError("ssd_ext's ONNX translations compute in float32, got float64: convert the input")
    return op.Cast(tensor, to=_FLOAT)


def _side(length: Value | float) -> Value:
    """A number, or a size that the graph reads from its input, as a float tensor of one element."""
    if isinstance(length, (int, float)):
        return op.Constant(value_floats=[float(length)])
    return op.Reshape(op.Cast(length, to=_FLOAT), [1])


def _candidate_list(boxes: Value, scores: Value) -> tuple[Value, Value]:
    """Give ``[1, N + 1, 4]`` boxes and ``[1, 1, N + 1]`` scores. The last never survives, but no tensor is empty."""
    scores = op.Reshape(_as_float(scores), [-1])
    scores = op.Where(op.IsNaN(scores), _OUT, op.Max(scores, _LAST))
    boxes = op.Pad(op.Reshape(_as_float(boxes), [-1]), [0, 4])
    return op.Reshape(boxes, [1, -1, 4]), op.Reshape(op.Pad(scores, [0, 1], _OUT), [1, 1, -1])


def _by_prior(scores: Value) -> Value:
    """Turn ``[B, C, P]`` into ``[B, P x C]``, the order in which ties are settled."""
    return op.Reshape(op.Transpose(scores, perm=[0, 2, 1]), [0, -1])


def _only_best(scores: Value, count: int, axis: int) -> Value:
    """Keep the ``count`` best scores along an axis. Of equal scores, the earlier ones are kept."""
    at_most = op.Min(op.Shape(scores, start=axis, end=axis + 1), op.Constant(value_ints=[min(max(count, 1), _ALL)]))
    # Not ReduceMin, which in OpenVINO gives a finite number for infinite scores.
    lowest = op.Gather(op.TopK(scores, at_most, axis=axis)[0], op.Sub(at_most, 1), axis=axis)
    above, level = op.Greater(scores, lowest), op.Cast(op.Equal(scores, lowest), to=_INT64)
    place = op.Add(op.ReduceSum(op.Cast(above, to=_INT64), [axis]), op.CumSum(level, axis))
    among_best = op.Or(above, op.And(op.Equal(scores, lowest), op.LessOrEqual(place, min(count, _ALL))))
    return op.Where(among_best, scores, _OUT)


def _suppress(boxes: Value, scores: Value, iou_threshold: float, enough: int) -> Value:
    """Run NMS on ``[B, N, 4]`` boxes for each class of ``[B, C, N]`` scores. Gives rows of image, class and box."""
    x1, y1, x2, y2 = op.Split(boxes, axis=2, num_outputs=4)
    width = op.Sub(x2, x1)
    area = op.Mul(width, op.Sub(y2, y1))
    # onnxruntime suppresses above the threshold, and OpenVINO at it too. With the next float, neither suppresses at it.
    threshold = max(np.nextafter(np.float32(iou_threshold), np.float32(2)), np.finfo(np.float32).tiny)
    least_area = 0.0 if threshold <= 1 else math.inf  # the operator takes no threshold above 1
    overlaps = op.And(op.Greater(width, 0.0), op.And(op.Greater(area, least_area), op.Less(area, math.inf)))
    boxes = op.Where(overlaps, boxes, 0.0)  # the operator would turn an inverted box round
    return _kept_rows(boxes, scores, min(float(threshold), 1.0), enough)


def _kept_rows(boxes: Value, scores: Value, iou_threshold: float, enough: int) -> Value:
    rows = op.NonMaxSuppression(op.Reshape(boxes, [0, 0, 4]), scores, [enough], [iou_threshold], [_OUT])
    return op.Compress(rows, op.GreaterOrEqual(op.Gather(rows, 0, axis=1), 0), axis=0)  # OpenVINO pads with -1


def _survivors(boxes: Value, scores: Value, iou_threshold: float, enough: int) -> Value:
    """Like ``_suppress``, but gives the ``[B, C, N]`` scores that remain."""
    rows = _suppress(boxes, scores, iou_threshold, enough)
    return op.ScatterND(op.Expand(op.Constant(value_float=_OUT), op.Shape(scores)), rows, op.GatherND(scores, rows))


def _best_first(scores: Value, count: int) -> Value:
    """Give the places of each image's ``count`` best ``[B, N]`` scores, end to end, by NMS on boxes without area."""
    points = op.ConstantOfShape(op.Concat(op.Shape(scores), op.Constant(value_ints=[4]), axis=0))
    return op.Gather(_kept_rows(points, op.Unsqueeze(scores, [1]), 1.0, count), 2, axis=1)
