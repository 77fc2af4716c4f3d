from functools import partial
from typing import Any

from torch import Tensor

import ssd_ext
from benchmarks import checks
from benchmarks.cells import Cell, Op
from benchmarks.cells.detect import head_args, head_cells
from benchmarks.cells.match import coco_like, voc_like
from benchmarks.peers import BOTH, Peer


def check_peer(args: tuple, result: tuple[Tensor, ...]) -> None:
    matches = ssd_ext.match(args[2], args[3], force="argmax")
    checks.assert_losses_close(result, MULTIBOX_LOSS.bound(ssd_ext, args, matches=matches).run())


MULTIBOX_LOSS = Op(
    "multibox_loss",
    {
        "torchvision": Peer("with_torchvision.multibox_loss", BOTH),
        "compiled": Peer("with_compile.multibox_loss", BOTH),
        "compiled_topk": Peer("with_compile.multibox_loss_by_topk"),
    },
    differentiable=2,
    must_read=0,
    agree=checks.assert_losses_close,
    check_peer=check_peer,
)


def loss_args(batch: int, columns: int, padded: bool = True, **head: Any) -> tuple:
    targets = (voc_like if columns <= 21 else coco_like)(batch, columns)
    return *head_args(batch, columns, **head), *(targets.padded() if padded else targets)


def cells() -> list[Cell]:
    cell = partial(Cell, MULTIBOX_LOSS, goal=8)
    hard = partial(Cell, MULTIBOX_LOSS, hard=True)
    return [
        cell("b32_c21", "batch 32, 21 columns", partial(loss_args, 32, 21), headline=True),
        cell("b32_c81", "batch 32, 81 columns", partial(loss_args, 32, 81)),
        hard("b1_c21", "batch 1, 21 columns", partial(loss_args, 1, 21)),
        hard("list", "batch 32, 21 columns, targets as lists", partial(loss_args, 32, 21, padded=False)),
        *head_cells(MULTIBOX_LOSS, loss_args),
    ]


CELLS = cells()
