from functools import partial

from torch import Tensor

import ssd_ext
from benchmarks.cells import Cell, Op
from benchmarks.cells.multibox_loss import loss_args
from benchmarks.peers import BOTH, Peer
from ssd_ext import reference


def check_peer(args: tuple, result: Tensor) -> None:
    expected = ssd_ext.mine_hard_negatives(*args)
    assert (result != expected).sum() <= 0.002 * expected.sum()


MINING = Op(
    "mine_hard_negatives",
    {
        "compiled": Peer("with_compile.mine_hard_negatives", BOTH),
        "compiled_topk": Peer("with_compile.mine_hard_negatives_by_topk"),
    },
    check_peer=check_peer,
)


def mining_args(batch: int) -> tuple:
    logits, _, priors, boxes, _ = loss_args(batch, 21)
    return -logits.log_softmax(2)[..., 0], reference.match(priors, boxes)


CELLS = [
    Cell(MINING, "b32", "batch 32", partial(mining_args, 32)),
    Cell(MINING, "b1", "batch 1", partial(mining_args, 1), hard=True),
]
