"""Other libraries' ways of doing each op's job.

A peer is a function that takes the op's arguments, does its set-up and conversions, and gives a :class:`Contender`.
It uses as many threads as torch does. Peers match by SSD's usual rule, ``force="argmax"``, which is less work than
the ops' default.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The defaults of detect and multiclass_nms.
SCORE_THRESHOLD, TOP_K, IOU_THRESHOLD, MAX_DETECTIONS = 0.01, 400, 0.45, 200


class Contender(NamedTuple):
    run: Callable[[], Any]  # what is timed
    convert: Callable[[Any], Any] = lambda result: result  # to the op's form; a list of dicts for detections


class Peer(NamedTuple):
    module: str
    ops: str
    devices: tuple[str, ...] = ("cpu",)
    suffix: str = ""  # of the function's name, after the op's


BOTH = ("cpu", "cuda")
PEERS = {
    "torchvision": Peer(
        "with_torchvision", "box_iou match encode decode multibox_loss nms detect multiclass_nms", BOTH
    ),
    "torchvision_offset": Peer("with_torchvision", "batched_nms", BOTH, "_by_offset"),
    "torchvision_loop": Peer("with_torchvision", "batched_nms", BOTH, "_by_loop"),
    "compiled": Peer("with_compile", "box_iou match encode decode mine_hard_negatives multibox_loss", BOTH),
    "compiled_topk": Peer("with_compile", "mine_hard_negatives multibox_loss", suffix="_by_topk"),
    "compiled_front": Peer("with_compile", "detect", ("cuda",)),
    "dali": Peer("with_dali", "match"),
    "openvino": Peer("with_openvino", "nms batched_nms multiclass_nms detect"),
    "lsnms": Peer("with_lsnms", "nms batched_nms"),
    "powerboxes": Peer("with_powerboxes", "nms box_iou"),
    "powerboxes_rtree": Peer("with_powerboxes", "nms batched_nms", suffix="_by_rtree"),
}


def as_padded(items: Tensor | list[Tensor]) -> Tensor:
    return items if isinstance(items, Tensor) else pad_sequence(items, batch_first=True)


def as_lists(boxes: Tensor | list[Tensor], *others: Tensor | list[Tensor]) -> list[list[Tensor]]:
    """Strip the padding."""
    real = [image[:, 2] > image[:, 0] for image in boxes]
    return [[image[mask] for image, mask in zip(items, real, strict=True)] for items in (boxes, *others)]


def shifted_apart(boxes: Tensor, idxs: Tensor) -> Tensor:
    """Give each class its own square of the plane, for libraries that know no classes."""
    per_row = int(idxs.max().sqrt()) + 1
    return boxes + torch.stack([idxs % per_row, idxs // per_row], 1).repeat(1, 2) * (boxes.max() - boxes.min() + 1)


def with_backward(loss: Callable[..., Any], logits: Tensor, offsets: Tensor, *targets: Any) -> Contender:
    """Runs to both terms and both gradients."""
    leaves = logits.detach().requires_grad_(), offsets.detach().requires_grad_()

    def run() -> tuple[Tensor, ...]:
        classification, localization = loss(*leaves, *targets)
        gradients = torch.autograd.grad(classification + localization, leaves)
        return classification.detach(), localization.detach(), *gradients

    return Contender(run)
