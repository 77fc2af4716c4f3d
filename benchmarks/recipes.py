"""The recipes of docs/integration.md, and the code that they replace."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

DOCS = Path(__file__).parents[1] / "docs"


def recipe(heading: str, page: str = "integration.md") -> SimpleNamespace:
    """Run the first Python block under a heading, and give what it defines."""
    section = re.split(rf"^#+ {re.escape(heading)}$", (DOCS / page).read_text(encoding="utf-8"), flags=re.MULTILINE)[1]
    names: dict[str, Any] = {}
    exec(section.split("```python\n")[1].split("```")[0], names)
    return SimpleNamespace(**names)


def yolo_output(batch: int, classes: int = 80, points: int = 8400, objects: int = 10) -> Tensor:
    """``[B, 4 + C, P]`` like a trained network's: ten confident points an object, more faint ones, and noise."""
    generator = torch.Generator().manual_seed(0)
    output = torch.rand(batch, points, 4 + classes, generator=generator)
    output[..., :4] = output[..., :4] * torch.tensor([640, 640, 200, 200]) + 10
    output[..., 4:] *= 5e-4
    for image in output:
        for rows in torch.randperm(points, generator=generator)[: 100 * objects].split(100):
            image[rows, :4] = image[rows[0], :4] + 5 * torch.rand(100, 4, generator=generator)
            label = torch.randint(classes, (), generator=generator)
            image[rows, 4 + label] = torch.rand(100, generator=generator) ** 13
    return output.mT.contiguous()


def yolo_loop(
    output: Tensor, score_threshold: float = 0.25, iou_threshold: float = 0.45, *, prefilter: bool = False
) -> list[dict[str, Tensor]]:
    """The usual post-processing: per image, take each point's best class, threshold it and call torchvision's NMS.

    ``prefilter`` first drops points by ``amax``, which torch computes far faster than ``max`` with indices.
    """
    passing: Any = output[:, 4:].amax(1) > score_threshold if prefilter else [slice(None)] * len(output)
    detections = []
    for image, points in zip(output.mT, passing, strict=True):
        rows = image[points]
        scores, labels = rows[:, 4:].max(1)
        if not prefilter:
            chosen = (scores > score_threshold).nonzero()[:, 0]
            rows, scores, labels = rows[chosen], scores[chosen], labels[chosen]
        boxes = ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
        kept = ops.nms(boxes + labels[:, None] * 1024, scores, iou_threshold)[:300]
        detections.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return detections
