from functools import partial

from torch import Tensor

from benchmarks.cells import Cell, Op
from benchmarks.dense_workloads import aligned_inputs
from benchmarks.peers import BOTH, Peer


def agree(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> None:
    """Rounding may swap a box's last pick for the next best, and so change that box's qualities."""
    differing = (actual[0] != expected[0]) | ((actual[1] - expected[1]).abs() > 1e-4)
    assert differing.sum() <= 0.002 * (expected[0] >= 0).sum()


MATCH_ALIGNED = Op(
    "match_aligned",
    {"eager": Peer("dense.aligned_eager", BOTH), "compiled": Peer("dense.aligned_compiled", BOTH)},
    options={"overlap": "ciou"},
    must_read=3,
    agree=agree,
)

CELLS = [
    Cell(
        MATCH_ALIGNED, "b16_g20", "batch 16, 20 boxes an image", partial(aligned_inputs, 16, 20), goal=10, headline=True
    ),
    Cell(MATCH_ALIGNED, "b16_g500", "batch 16, 500 boxes an image", partial(aligned_inputs, 16, 500), goal=10),
    Cell(
        MATCH_ALIGNED, "b1_g5", "batch 1, 5 boxes, untrained", partial(aligned_inputs, 1, 5, trained=False), hard=True
    ),
]
