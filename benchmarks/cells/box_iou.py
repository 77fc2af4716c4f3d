from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.testing import assert_close

import ssd_ext
from benchmarks import workloads as w
from benchmarks.cells import Cell, Op
from benchmarks.peers import BOTH, Peer


def check_peer(args: tuple, result: Tensor) -> None:
    assert_close(result, ssd_ext.box_iou(*args))


BOX_IOU = Op(
    "box_iou",
    {
        "torchvision": Peer("with_torchvision.box_iou", BOTH),
        "compiled": Peer("with_compile.box_iou", BOTH),
        "powerboxes": Peer("with_powerboxes.box_iou"),
    },
    check_peer=check_peer,
)
BATCHED = replace(BOX_IOU, peers={name: BOX_IOU.peers[name] for name in ("torchvision", "compiled")})


def iou_args(rows: int, columns: int) -> tuple:
    return w.clustered_boxes(rows + columns).split([rows, columns])


def batched_args(batch: int, rows: int, columns: int) -> tuple:
    a, b = iou_args(batch * rows, batch * columns)
    return a.view(batch, rows, 4), b.view(batch, columns, 4)


CELLS = [
    Cell(BATCHED, "b16", "batch 16, 20 x 8,732 boxes", partial(batched_args, 16, 20, 8732)),
    Cell(BATCHED, "b1000", "batch 1,000, 10 x 10 boxes", partial(batched_args, 1000, 10, 10), hard=True),
    Cell(BOX_IOU, "20x8732", "20 x 8,732 boxes", partial(iou_args, 20, 8732)),
    Cell(BOX_IOU, "2000x2000", "2,000 x 2,000 boxes", partial(iou_args, 2000, 2000)),
    Cell(BOX_IOU, "8732x5", "8,732 x 5 boxes", partial(iou_args, 8732, 5), hard=True),
    Cell(BOX_IOU, "one_box", "one pair", partial(iou_args, 1, 1), hard=True),
]
