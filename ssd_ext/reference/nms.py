"""The twins of ``nms`` and ``batched_nms``."""

import torch
from torch import Tensor

from ssd_ext.reference.boxes import pairwise_iou, take_boxes
from ssd_ext.reference.tensors import best_first, real_type, true_positions

# NMS compares _NMS_BLOCK candidates with _NMS_RIVALS kept boxes at a time, which bounds its memory.
_NMS_BLOCK, _NMS_RIVALS = 256, 2048


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Twin of :func:`ssd_ext.nms`."""
    refuse_tracing("nms")
    if boxes.numel() == scores.numel() == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    order = best_first(scores.detach())
    boxes = boxes.detach().to(real_type(boxes, scores))
    return order[survivors(boxes[None, order], None, ~scores[None, order].isnan(), iou_threshold)[0]]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Twin of :func:`ssd_ext.batched_nms`."""
    refuse_tracing("batched_nms")
    if boxes.numel() == scores.numel() == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    order = best_first(scores.detach())
    by_class = order[idxs[order].argsort(stable=True)]  # so that a block meets few classes
    boxes = boxes.detach().to(real_type(boxes, scores))
    alive = survivors(boxes[None, by_class], idxs[None, by_class], ~scores[None, by_class].isnan(), iou_threshold)[0]
    return order[torch.zeros_like(alive).scatter(0, by_class, alive)[order]]


def refuse_tracing(name: str) -> None:
    """These twins loop as often as their data says, so a recording of one call would be wrong for the next."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(
            f"ssd_ext.reference.{name} cannot be traced or exported, because its steps depend on its input. Export"
            f" ssd_ext.{name} instead; for ONNX, pass custom_translation_table=ssd_ext.onnx_translations()"
        )


def survivors(
    boxes: Tensor, classes: Tensor | None, valid: Tensor, iou_threshold: float, enough: int | None = None
) -> Tensor:
    """Run greedy NMS on ``[B, N, 4]`` boxes, earlier ones first, until every image has ``enough``. Gives a mask."""

    def suppresses(rivals: Tensor, block: slice) -> Tensor:  # [B, rivals, block]
        overlap = pairwise_iou(take_boxes(boxes, rivals), boxes[:, block]) > iou_threshold
        return (
            overlap if classes is None else overlap & (classes.gather(1, rivals)[..., None] == classes[:, None, block])
        )

    alive = torch.zeros_like(valid)
    everyone = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    for start in range(0, valid.shape[1], _NMS_BLOCK):
        block = slice(start, start + _NMS_BLOCK)
        earlier = alive[:, :start]
        if enough is not None and ((earlier.sum(1) >= enough) | ~valid[:, start]).all():
            break
        if classes is not None:
            earlier = earlier & (classes[:, :start] >= classes[:, block].amin(1, keepdim=True))
        hopeful = valid[:, block]
        for rivals, real in zip(*(part.split(_NMS_RIVALS, 1) for part in true_positions(earlier)), strict=True):
            hopeful = hopeful & ~(suppresses(rivals, block) & real[..., None]).any(1)

        # Within the block, each round settles at least one more box; the fixed point is the greedy result.
        beats = suppresses(everyone[:, block], block).triu(1)
        kept = hopeful
        while not torch.equal(revised := hopeful & ~(beats & kept[..., None]).any(1), kept):
            kept = revised
        alive[:, block] = kept
    return alive
