"""What the ops return."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor


class MultiboxLoss(NamedTuple):
    """The two scalar terms of :func:`multibox_loss`. SSD trains on their sum."""

    classification: Tensor
    localization: Tensor


class Detections(NamedTuple):
    """A batch of detections in fixed shapes, best first.

    Past an image's count, ``boxes`` and ``scores`` hold 0 and ``labels`` and ``indices`` hold -1.
    """

    boxes: Tensor  # [B, K, 4]
    scores: Tensor  # [B, K]
    labels: Tensor  # [B, K] int64, the score's column
    indices: Tensor  # [B, K] int64, the source prior
    counts: Tensor  # [B] int64

    def to_list(self) -> list[dict[str, Tensor]]:
        """Give torchvision's dict of ``boxes``, ``scores`` and ``labels`` for each image. Waits for the device."""
        return [
            {"boxes": self.boxes[i, :count], "scores": self.scores[i, :count], "labels": self.labels[i, :count]}
            for i, count in enumerate(self.counts.tolist())
        ]


def _name_for_export(result: Any) -> None:
    """Let ``torch.export.save`` write this named tuple. Torch's public way to name a type takes only dataclasses."""
    result.__dataclass_fields__ = vars(dataclasses.make_dataclass("Fields", result._fields))["__dataclass_fields__"]
    torch.export.register_dataclass(result, serialized_type_name=f"ssd_ext.{result.__name__}")
    del result.__dataclass_fields__


_name_for_export(MultiboxLoss)
_name_for_export(Detections)
