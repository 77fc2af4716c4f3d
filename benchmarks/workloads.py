"""Seeded inputs for the ops, shared by the benchmarks and the tests. Everything is float32 on the CPU."""

import csv
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ssd_ext import reference


class Targets(NamedTuple):
    boxes: list[Tensor]  # one [G, 4] per image, in 0-1
    labels: list[Tensor]  # one [G] per image, from 1

    def padded(self) -> tuple[Tensor, Tensor]:
        return pad_sequence(self.boxes, batch_first=True), pad_sequence(self.labels, batch_first=True)


class Head(NamedTuple):
    logits: Tensor  # [B, P, C]
    offsets: Tensor  # [B, P, 4]
    priors: Tensor  # [P, 4]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def log_uniform(low: float, high: float, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    return low * (high / low) ** torch.rand(shape, generator=rng)


def grid_priors(grids: list[int], steps: list[float], sizes: list[float], per_cell: list[int]) -> Tensor:
    """SSD's priors, in the unit of ``steps`` and ``sizes``."""
    levels = []
    for level, (grid, step, count) in enumerate(zip(grids, steps, per_cell, strict=True)):
        size, between = sizes[level], math.sqrt(sizes[level] * sizes[level + 1])
        shapes = [(size, size), (between, between)] + [(size * r**0.5, size / r**0.5) for r in (2, 1 / 2, 3, 1 / 3)]
        ticks = (torch.arange(grid) + 0.5) * step
        centres = torch.cartesian_prod(ticks, ticks).flip(1)
        levels.append(corners(centres[:, None], torch.tensor(shapes[:count])).flatten(0, 1))
    return torch.cat(levels)


def ssd300_priors() -> Tensor:
    """8,732 priors in 0-1."""
    sizes = [30.0, 60, 111, 162, 213, 264, 315]
    return grid_priors([38, 19, 10, 5, 3, 1], [8, 16, 32, 64, 100, 300], sizes, [4, 6, 6, 6, 4, 4]) / 300


def ssd512_priors() -> Tensor:
    """24,564 priors in 0-1."""
    sizes = [35.0, 76, 153, 230, 307, 384, 460, 537]
    return grid_priors([64, 32, 16, 8, 4, 2, 1], [8, 16, 32, 64, 128, 256, 512], sizes, [4, 6, 6, 6, 6, 4, 4]) / 512


def small_priors() -> Tensor:
    """1,180 priors in 0-1."""
    return grid_priors([13, 8, 4, 2], [1 / 13, 1 / 8, 1 / 4, 1 / 2], [0.1, 0.2, 0.4, 0.7, 1], [4, 6, 6, 6])


def clustered_boxes(count: int, seed: int = 0, per_object: int = 25) -> Tensor:
    """A detector's raw output: jittered copies of each object, on a canvas that grows with the count."""
    rng = seeded(seed)
    objects = max(1, count // per_object)
    centre = 300 + torch.rand(objects, 2, generator=rng) * 150 * objects**0.5
    size = log_uniform(30, 150, (objects, 2), rng)
    owner = torch.randint(objects, (count,), generator=rng)
    shift, growth = torch.randn(2, count, 2, generator=rng) * 0.08
    return corners(centre[owner] + shift * size[owner], size[owner] * growth.exp())


def scattered_boxes(count: int, seed: int = 0) -> Tensor:
    """Few overlaps: nearly every box survives NMS."""
    rng = seeded(seed)
    centre = 40 + torch.rand(count, 2, generator=rng) * 60 * count**0.5
    return corners(centre, log_uniform(16, 64, (count, 2), rng))


def mixed_boxes(count: int, seed: int = 0) -> Tensor:
    """Sides from 1 to 4,000, with aspect ratios up to 16."""
    rng = seeded(seed)
    size = log_uniform(4, 1000, (count, 1), rng) * log_uniform(1 / 4, 4, (count, 2), rng)
    return corners(2000 + torch.rand(count, 2, generator=rng) * 30 * count**0.5, size)


def chain_boxes(count: int, seed: int = 0) -> Tensor:
    """A row in which neighbours have IoU 0.6 and next neighbours 1/3, so each box's fate hangs on the last one's."""
    return torch.tensor([0.0, 0, 16, 16]) + torch.arange(count)[:, None] * torch.tensor([4.0, 0, 4, 0])


def identical_boxes(count: int, seed: int = 0) -> Tensor:
    return torch.tensor([10.0, 20, 110, 90]).repeat(count, 1)


BOX_KINDS: dict[str, Callable[[int, int], Tensor]] = {
    "clustered": clustered_boxes,
    "scattered": scattered_boxes,
    "mixed": mixed_boxes,
    "chain": chain_boxes,
    "identical": identical_boxes,
}


def scored_boxes(kind: str, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Boxes with distinct scores in (0, 1). A chain's scores fall along it."""
    rank = torch.arange(count) if kind == "chain" else torch.randperm(count, generator=seeded(seed + 1))
    return BOX_KINDS[kind](count, seed), (count - rank) / (count + 1)


def classed_boxes(count: int, classes: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and class ids: every class has its own clusters, on one shared canvas."""
    idxs = torch.randint(classes, (count,), generator=seeded(seed + 2))
    boxes, scores = scored_boxes("identical", count, seed)
    for label in idxs.unique().tolist():
        members = idxs == label
        boxes[members] = clustered_boxes(int(members.sum()), seed + label, per_object=5)
    return boxes, scores, idxs


def random_targets(
    batch: int, counts: tuple[int, int], classes: int, sides: tuple[float, float] = (0.05, 0.8), seed: int = 0
) -> Targets:
    """Each image has between ``counts[0]`` and ``counts[1]`` boxes, all inside it."""
    rng = seeded(seed)
    targets = Targets([], [])
    for count in torch.randint(counts[0], counts[1] + 1, (batch,), generator=rng).tolist():
        size = (log_uniform(*sides, (count, 1), rng) * log_uniform(0.7, 1.4, (count, 2), rng)).clamp(max=1)
        targets.boxes.append(corners(size / 2 + torch.rand(count, 2, generator=rng) * (1 - size), size))
        targets.labels.append(torch.randint(1, classes + 1, (count,), generator=rng))
    return targets


def voc_targets(data: Path, batch: int) -> Targets:
    """The first images of VOC2007 test."""
    with open(data / "voc07_detections/voc2007_test_gt.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["class"] for row in rows})
    images = defaultdict(list)
    for row in rows:
        box = [float(row[key]) / float(row["width" if key[0] == "x" else "height"]) for key in list(row)[4:8]]
        images[row["image_id"]].append([*box, names.index(row["class"]) + 1])
    tables = [torch.tensor(image) for image in list(images.values())[:batch]]
    return Targets([table[:, :4].contiguous() for table in tables], [table[:, 4].long() for table in tables])


def coco_targets(data: Path, batch: int) -> Targets:
    """The first images of COCO val2017 that have objects. The file has no image sizes, so 640 x 480 is the least."""
    lines = [line.split()[1:] for line in (data / "coco_val_boxes/val2017.txt").read_text().splitlines()]
    targets = Targets([], [])
    for line in [line for line in lines if line][:batch]:
        table = torch.tensor([[float(number) for number in item.split(",")] for item in line])
        extent = torch.maximum(table[:, 2:4].amax(0), torch.tensor([640, 480]))
        targets.boxes.append(table[:, :4] / extent.repeat(2))
        targets.labels.append(table[:, 4].long() + 1)
    return targets


def untrained_head(batch: int, priors: Tensor, columns: int, seed: int = 0, spread: float = 0.2) -> Head:
    """Nearly uniform scores: with up to about 40 columns, every one passes a threshold of 0.01."""
    rng = seeded(seed)
    logits = torch.randn(batch, len(priors), columns, generator=rng) * spread
    return Head(logits, torch.randn(batch, len(priors), 4, generator=rng) * 0.5, priors)


def trained_head(batch: int, priors: Tensor, columns: int, seed: int = 0, margin: float = 9) -> Head:
    """Priors on an object favour its class and regress to it.

    Elsewhere background leads by about ``margin``: under 1% of the scores pass 0.01 at 9, and over 10% at 6.
    """
    logits, offsets, _ = untrained_head(batch, priors, columns, seed, spread=1.3)
    logits[..., 0] += margin
    for image, (boxes, labels) in enumerate(zip(*random_targets(batch, (1, 8), columns - 1, seed=seed), strict=True)):
        iou, owner = reference.box_iou(priors, boxes).max(1)
        near = (iou > 0.3).nonzero()[:, 0]
        logits[image, near, labels[owner[near]]] += 18 * iou[near]
        offsets[image, near] += reference.encode(boxes[owner[near]], priors[near])
    return Head(logits, offsets, priors)


def collapsed_head(batch: int, priors: Tensor, columns: int, seed: int = 0) -> Head:
    """Many candidates and few survivors: every score passes, and every prior regresses to one of three objects."""
    logits, offsets, _ = untrained_head(batch, priors, columns, seed)
    objects = torch.stack(random_targets(batch, (3, 3), 1, (0.2, 0.6), seed).boxes)
    return Head(logits, 0.1 * offsets + reference.encode(objects[:, torch.arange(len(priors)) % 3], priors), priors)


HEAD_KINDS: dict[str, Callable[..., Head]] = {
    "trained": trained_head,
    "hesitant": partial(trained_head, margin=6),
    "untrained": untrained_head,
    "collapsed": collapsed_head,
}


def recorded_head(data: Path, name: str) -> Head:
    """What a real network gave on real photographs. ``mobilenet_coco`` is for sigmoid, the others for softmax."""
    with np.load(data / "head_outputs" / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file}
    if "logits_u8" in arrays:
        logits = (arrays["logits_u8"].float() - arrays["logit_zero_point"]) * arrays["logit_scale"]
    else:
        logits = arrays["logits"] if "logits" in arrays else arrays["scores"].log()
    return Head(logits, arrays["loc"], corners(*arrays["priors"].split(2, 1)))


def channels_first(tensor: Tensor) -> Tensor:
    """The same ``[B, P, C]`` values, stored as ``[B, C, P]``."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)
