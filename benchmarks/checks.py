"""Comparisons of results, for the benchmarks and the tests."""

import torch
from torch import Tensor
from torch.testing import assert_close

from ssd_ext import reference
from ssd_ext.results import Detections

DetectionList = list[dict[str, Tensor]]


def assert_detections_close(actual: Detections, expected: Detections) -> None:
    """The same (prior, class) pairs. Only pairs whose scores differ by rounding may change places."""
    assert_close(actual.counts, expected.counts)
    assert_close(actual.scores, expected.scores, rtol=1e-5, atol=1e-37)
    assert (actual.scores.diff(dim=1) <= 0).all()

    def by_pair(found: Detections) -> list[Tensor]:
        order = (found.indices * 2**20 + found.labels).argsort(1)
        return [part[torch.arange(len(order), device=order.device)[:, None], order] for part in found[:4]]

    assert_close(by_pair(actual), by_pair(expected), rtol=1e-5, atol=1e-5, equal_nan=True)


def assert_lists_close(actual: DetectionList, expected: DetectionList, spare: float = 0) -> None:
    """Every detection, but for a share of ``spare``, has its like on the other side."""
    lonely = total = 0
    for a, b in zip(actual, expected, strict=True):
        alike = (a["labels"][:, None] == b["labels"]) & torch.isclose(a["scores"][:, None], b["scores"], rtol=1e-4)
        alike &= torch.isclose(a["boxes"][:, None], b["boxes"], atol=1e-4).all(2)
        lonely += int((~alike.any(0)).sum() + (~alike.any(1)).sum())
        total += sum(alike.shape)
    assert lonely <= spare * total, f"{lonely} of {total} detections have no counterpart"


def assert_losses_close(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    """Two terms and two gradients. A borderline negative may be swapped for its neighbour."""
    assert_close(actual[:2], expected[:2], rtol=1e-4, atol=0)
    for a, b in zip(actual[2:], expected[2:], strict=True):
        differing = ~torch.isclose(a, b, rtol=max(1e-3, 2 * torch.finfo(a.dtype).eps), atol=1e-7).all(2)
        assert differing.sum() <= 0.005 * b.any(2).sum()


def assert_greedy(kept: Tensor, boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> None:
    """Spot-check NMS where a twin would take too long: a box is kept just if no better kept box overlaps it."""
    assert (scores[kept].diff() < 0).all()
    sample = torch.linspace(0, len(boxes) - 1, 96).long()
    suppressed = torch.zeros(len(sample), dtype=torch.bool)
    for rivals in kept.split(8192):
        beats = reference.box_iou(boxes[sample], boxes[rivals]) > iou_threshold
        beats &= scores[sample, None] < scores[rivals]
        suppressed |= (beats if idxs is None else beats & (idxs[sample, None] == idxs[rivals])).any(1)
    assert_close(torch.isin(sample, kept), ~suppressed)
