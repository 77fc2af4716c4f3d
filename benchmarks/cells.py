"""The rows of the benchmark table: an op, its input, and how far ahead of the fastest peer it should be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads as w
from ssd_ext import reference

IOU_THRESHOLD = 0.5  # of nms and batched_nms; the other ops run with their defaults


@dataclass(frozen=True)
class Cell:
    op: str
    name: str  # in test ids
    title: str  # in the table
    make: Callable[..., tuple[Any, ...]]  # gives the op's arguments; takes the data folder if `recorded`
    goal: float = 2
    recorded: bool = False
    hard: bool = False
    headline: bool = False
    threads: int | None = None
    too_slow: tuple[str, ...] = ()  # quadratic peers that would take many seconds on a CPU


def voc_like(batch: int, columns: int = 21) -> w.Targets:
    return w.random_targets(batch, (1, 5), columns - 1, (0.1, 0.8))


def coco_like(batch: int, columns: int = 81) -> w.Targets:
    return w.random_targets(batch, (1, 14), columns - 1, (0.02, 0.8))


def match_args(targets: w.Targets, priors: Callable = w.ssd300_priors, padded: bool = True) -> tuple:
    return priors(), targets.padded()[0] if padded else targets.boxes


def head_args(
    batch: int, columns: int, kind: str = "trained", priors: Callable = w.ssd300_priors, store: Callable = torch.clone
) -> tuple:
    logits, offsets, boxes = w.HEAD_KINDS[kind](batch, priors(), columns)
    return store(logits), store(offsets), boxes


def loss_args(batch: int, columns: int, padded: bool = True, **head: Any) -> tuple:
    targets = (voc_like if columns <= 21 else coco_like)(batch, columns)
    return *head_args(batch, columns, **head), *(targets.padded() if padded else targets)


def scored_args(*args: Any, **head: Any) -> tuple:
    logits, offsets, priors = head_args(*args, **head)
    return reference.decode(offsets, priors), logits.softmax(2)[..., 1:].contiguous()


def transposed_scored_args() -> tuple:
    return tuple(w.channels_first(tensor) for tensor in scored_args(8, 81))


def decode_args(batch: int, count: int = 8732) -> tuple:
    return w.untrained_head(batch, w.ssd300_priors()[:count], 1)[1:]


def encode_args(batch: int, count: int = 8732) -> tuple:
    offsets, priors = decode_args(batch, count)
    return reference.decode(offsets, priors), priors


def mining_args(batch: int) -> tuple:
    logits, _, priors, boxes, _ = loss_args(batch, 21)
    return -logits.log_softmax(2)[..., 0], reference.match(priors, boxes)


def iou_args(rows: int, columns: int) -> tuple:
    return w.clustered_boxes(rows + columns).split([rows, columns])


def nms_args(kind: str, count: int) -> tuple:
    return *w.scored_boxes(kind, count), IOU_THRESHOLD


def batched_nms_args(count: int, classes: int) -> tuple:
    return *w.classed_boxes(count, classes), IOU_THRESHOLD


def recorded_match_args(read: Callable[[Path, int], w.Targets], data: Path, padded: bool = True) -> tuple:
    return match_args(read(data, 32), padded=padded)


def match_cells() -> list[Cell]:
    cell = partial(Cell, "match", goal=8)
    hard = partial(Cell, "match", hard=True)
    voc, coco = partial(recorded_match_args, w.voc_targets), partial(recorded_match_args, w.coco_targets)
    crowd = partial(w.random_targets, 4, (300, 300), 1, (0.015, 0.08))
    return [
        cell("voc", "batch 32, VOC boxes", voc, recorded=True),
        cell("coco", "batch 32, COCO boxes", coco, recorded=True, headline=True),
        cell("crowd", "batch 4, 24,564 priors, 300 small boxes", lambda: match_args(crowd(), w.ssd512_priors)),
        hard("list", "batch 32, 1-14 boxes, as a list", lambda: match_args(coco_like(32), padded=False)),
        hard("one_thread", "batch 32, 1-14 boxes, one thread", lambda: match_args(coco_like(32)), threads=1),
        hard("one_box", "one image with one box", lambda: match_args(w.random_targets(1, (1, 1), 1))),
    ]


def head_cells(op: str, args: Callable[..., tuple]) -> list[Cell]:
    """The hard cases that the loss and detect share."""
    hard = partial(Cell, op, hard=True)
    return [
        hard("untrained", "batch 8, 21 columns, untrained", partial(args, 8, 21, kind="untrained")),
        hard("ssd512", "batch 8, 21 columns, 24,564 priors", partial(args, 8, 21, priors=w.ssd512_priors)),
        hard("c2", "batch 32, 2 columns", partial(args, 32, 2)),
        hard("c1200", "batch 1, 1,200 columns", partial(args, 1, 1200)),
        hard("transposed", "batch 8, 81 columns, stored `[B, C, P]`", partial(args, 8, 81, store=w.channels_first)),
        hard("bfloat16", "batch 32, 21 columns, bfloat16", partial(args, 32, 21, store=torch.Tensor.bfloat16)),
        hard("one_thread", "batch 8, 21 columns, one thread", partial(args, 8, 21), threads=1),
    ]


def loss_cells() -> list[Cell]:
    cell = partial(Cell, "multibox_loss", goal=8)
    hard = partial(Cell, "multibox_loss", hard=True)
    return [
        cell("b32_c21", "batch 32, 21 columns", partial(loss_args, 32, 21), headline=True),
        cell("b32_c81", "batch 32, 81 columns", partial(loss_args, 32, 81)),
        hard("b1_c21", "batch 1, 21 columns", partial(loss_args, 1, 21)),
        hard("list", "batch 32, 21 columns, targets as lists", partial(loss_args, 32, 21, padded=False)),
        *head_cells("multibox_loss", loss_args),
    ]


def detect_cells() -> list[Cell]:
    cell = partial(Cell, "detect", goal=10)
    return [
        cell("b1_c21", "batch 1, 21 columns", partial(head_args, 1, 21)),
        cell("b32_c21", "batch 32, 21 columns", partial(head_args, 32, 21), headline=True),
        cell("b32_c81", "batch 32, 81 columns", partial(head_args, 32, 81)),
        cell("hesitant_b1", "batch 1, 21 columns, a sixth of the scores pass", partial(head_args, 1, 21, "hesitant")),
        cell(
            "hesitant_b32", "batch 32, 21 columns, a sixth of the scores pass", partial(head_args, 32, 21, "hesitant")
        ),
        cell("bccd", "an SSD on 32 blood smears", partial(w.recorded_head, name="bccd_ssd"), recorded=True),
        cell("ultraface", "UltraFace on 8 photographs", partial(w.recorded_head, name="ultraface"), recorded=True),
        Cell(
            "detect",
            "collapsed",
            "batch 8, 21 columns, few survivors",
            partial(head_args, 8, 21, "collapsed"),
            hard=True,
        ),
        *head_cells("detect", head_args),
    ]


def nms_cells() -> list[Cell]:
    def cell(kind: str, words: str, count: int, **fields: Any) -> Cell:
        slow = ("twin", "torchvision", "powerboxes") if count > 10_000 and kind != "clustered" else ()
        title = f"{count:,} boxes, {words}"
        return Cell("nms", f"{kind}_{count}", title, partial(nms_args, kind, count), too_slow=slow, **fields)

    def batched(count: int, classes: int, **fields: Any) -> Cell:
        slow = ("torchvision_offset",) if count > 10_000 else ()
        title, make = f"{count:,} boxes, {classes:,} classes", partial(batched_nms_args, count, classes)
        return Cell("batched_nms", f"c{classes}_{count}", title, make, too_slow=slow, **fields)

    return [
        *(
            cell(kind, words, count, headline=(kind, count) == ("clustered", 10_000))
            for kind, words in [("clustered", "25 an object"), ("scattered", "few overlaps")]
            for count in (100, 1000, 10_000, 50_000)
        ),
        cell("scattered", "few overlaps", 100_000, hard=True),
        cell("chain", "in a chain", 10_000, hard=True),
        cell("mixed", "very mixed sizes", 10_000, hard=True),
        cell("identical", "all the same", 10_000, hard=True),
        Cell(
            "nms",
            "one_thread",
            "10,000 boxes, few overlaps, one thread",
            partial(nms_args, "scattered", 10_000),
            hard=True,
            threads=1,
        ),
        Cell("nms", "one_box", "one box", partial(nms_args, "scattered", 1), hard=True),
        *(batched(count, 80, headline=count == 10_000) for count in (1000, 10_000, 100_000)),
        *(batched(10_000, classes, hard=True) for classes in (2, 1200)),
    ]


def other_cells() -> list[Cell]:
    multiclass = partial(Cell, "multiclass_nms")
    return [
        multiclass("b1_c20", "batch 1, 20 classes", partial(scored_args, 1, 21)),
        multiclass("b32_c80", "batch 32, 80 classes", partial(scored_args, 32, 81)),
        multiclass("untrained", "batch 8, 20 classes, untrained", partial(scored_args, 8, 21, "untrained"), hard=True),
        multiclass("transposed", "batch 8, 80 classes, stored `[B, C, P]`", transposed_scored_args, hard=True),
        Cell("box_iou", "20x8732", "20 x 8,732 boxes", partial(iou_args, 20, 8732)),
        Cell("box_iou", "2000x2000", "2,000 x 2,000 boxes", partial(iou_args, 2000, 2000)),
        Cell("box_iou", "8732x5", "8,732 x 5 boxes", partial(iou_args, 8732, 5), hard=True),
        Cell("box_iou", "one_box", "one pair", partial(iou_args, 1, 1), hard=True),
        Cell("encode", "b32", "batch 32", partial(encode_args, 32)),
        Cell("encode", "one_box", "one box", partial(encode_args, 1, 1), hard=True),
        Cell("decode", "b32", "batch 32", partial(decode_args, 32)),
        Cell("decode", "b1", "batch 1", partial(decode_args, 1)),
        Cell("decode", "one_box", "one box", partial(decode_args, 1, 1), hard=True),
        Cell("mine_hard_negatives", "b32", "batch 32", partial(mining_args, 32)),
        Cell("mine_hard_negatives", "b1", "batch 1", partial(mining_args, 1), hard=True),
    ]


CELLS = [*match_cells(), *loss_cells(), *detect_cells(), *nms_cells(), *other_cells()]
