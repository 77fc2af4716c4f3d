from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from torch import Tensor

import ssd_ext
from benchmarks import workloads as w
from benchmarks.cells import Cell, Op
from benchmarks.peers import BOTH, Peer, as_lists


def check_peer(args: tuple, result: Tensor) -> None:
    """Peers match by SSD's usual rule, which is less work than our default, and break ties in their own ways."""
    expected = ssd_ext.match(*args, force="argmax")
    # A small box lies inside many priors, which tie as its best.
    assert (result != expected).sum() <= 2 * sum(map(len, as_lists(args[1])[0]))
    assert (result >= 0).sum().item() == pytest.approx((expected >= 0).sum().item(), rel=0.03)


MATCH = Op(
    "match",
    {
        "torchvision": Peer("with_torchvision.match", BOTH),
        "compiled": Peer("with_compile.match", BOTH),
        "dali": Peer("with_dali.match"),
    },
    check_peer=check_peer,
)


def voc_like(batch: int, columns: int = 21) -> w.Targets:
    return w.random_targets(batch, (1, 5), columns - 1, (0.1, 0.8))


def coco_like(batch: int, columns: int = 81) -> w.Targets:
    return w.random_targets(batch, (1, 14), columns - 1, (0.02, 0.8))


def match_args(targets: w.Targets, priors: Callable = w.ssd300_priors, padded: bool = True) -> tuple:
    return priors(), targets.padded()[0] if padded else targets.boxes


def recorded_match_args(read: Callable[[Path, int], w.Targets], data: Path, padded: bool = True) -> tuple:
    return match_args(read(data, 32), padded=padded)


def cells() -> list[Cell]:
    cell = partial(Cell, MATCH, goal=8)
    hard = partial(Cell, MATCH, hard=True)
    voc, coco = partial(recorded_match_args, w.voc_targets), partial(recorded_match_args, w.coco_targets)
    crowd = partial(w.random_targets, 4, (300, 300), 1, (0.015, 0.08))
    large = partial(w.random_targets, 1, (1000, 1000), 1, (0.3, 0.9))
    return [
        cell("voc", "batch 32, VOC boxes", voc, recorded=True),
        cell("coco", "batch 32, COCO boxes", coco, recorded=True, headline=True),
        cell("crowd", "batch 4, 24,564 priors, 300 small boxes", lambda: match_args(crowd(), w.ssd512_priors)),
        hard("list", "batch 32, 1-14 boxes, as a list", lambda: match_args(coco_like(32), padded=False)),
        hard("one_thread", "batch 32, 1-14 boxes, one thread", lambda: match_args(coco_like(32)), threads=1),
        hard("one_box", "one image with one box", lambda: match_args(w.random_targets(1, (1, 1), 1))),
        hard("large_1000", "one image with 1,000 large boxes", lambda: match_args(large())),
    ]


CELLS = cells()
