"""OpenVINO's CPU operators, in float32."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.checks import DetectionList
from benchmarks.peers import IOU_THRESHOLD, MAX_DETECTIONS, SCORE_THRESHOLD, TOP_K, Contender, shifted_apart

# Importing openvino sends a usage report, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
from openvino import opset13 as graph  # noqa: E402


def contender(build: Callable[..., Any], inputs: list[Tensor], convert: Callable[..., Any]) -> Contender:
    arrays = [tensor.float().contiguous().numpy() for tensor in inputs]
    parameters = [graph.parameter(array.shape, np.float32) for array in arrays]
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    model = ov.Model(build(*parameters), parameters)
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, ov.Tensor(array))
    return Contender(
        lambda: request.infer(share_outputs=True),
        lambda outputs: convert(*(torch.from_numpy(array.copy()) for array in outputs.to_tuple())),
    )


def as_dicts(images: list[Tensor]) -> DetectionList:
    """From rows of label, score and box."""
    return [{"labels": rows[:, 0].long(), "scores": rows[:, 1], "boxes": rows[:, 2:]} for rows in images]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Contender:
    limits = [graph.constant(value) for value in (np.int64(len(boxes)), np.float32(iou_threshold), np.float32(0))]
    return contender(
        lambda *inputs: [graph.non_max_suppression(*inputs, *limits, sort_result_descending=False).output(0)],
        [boxes[None], scores[None, None]],
        lambda rows: rows[rows[:, 2] >= 0, 2],
    )


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Contender:
    return nms(shifted_apart(boxes, idxs), scores, iou_threshold)


def multiclass_nms(boxes: Tensor, scores: Tensor) -> Contender:
    def build(*inputs: Any) -> list[Any]:
        limits = {"score_threshold": SCORE_THRESHOLD, "nms_top_k": TOP_K, "keep_top_k": MAX_DETECTIONS}
        return graph.multiclass_nms(*inputs, sort_result_type="score", iou_threshold=IOU_THRESHOLD, **limits).outputs()

    def convert(rows: Tensor, _: Tensor, counts: Tensor) -> DetectionList:
        if len(rows) == len(counts) * MAX_DETECTIONS:  # padded
            return as_dicts([image[:count] for image, count in zip(rows.split(MAX_DETECTIONS), counts, strict=True)])
        return as_dicts(list(rows.split(counts.tolist())))

    return contender(build, [boxes, scores.transpose(1, 2)], convert)


def detect(logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int]) -> Contender:
    assert image_size == (1, 1)
    variances = torch.tensor([0.1, 0.1, 0.2, 0.2]).expand_as(priors)
    settings = {
        "background_label_id": 0,
        "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
        "normalized": True,
        "clip_before_nms": True,
        "confidence_threshold": SCORE_THRESHOLD,
        "top_k": TOP_K,
        "nms_threshold": IOU_THRESHOLD,
        "keep_top_k": [MAX_DETECTIONS],
    }

    def build(logits_in: Any, offsets_in: Any) -> list[Any]:
        scores = graph.reshape(graph.softmax(logits_in, 2), [len(logits), -1], False)
        boxes = graph.constant(torch.stack([priors, variances]).view(1, 2, -1).numpy())
        return graph.detection_output(offsets_in, scores, boxes, settings).outputs()

    def convert(table: Tensor) -> DetectionList:
        rows = table[0, 0][(table[0, 0, :, 0] >= 0).cumprod(0).bool()]  # an image number of -1 ends the table
        return as_dicts([rows[rows[:, 0] == image, 1:] for image in range(len(logits))])

    return contender(build, [logits, offsets.flatten(1)], convert)
