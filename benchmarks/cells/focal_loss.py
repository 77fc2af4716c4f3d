from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

import ssd_ext
from benchmarks.cells import Cell, Op
from benchmarks.dense_workloads import aligned_inputs, retinanet_inputs
from benchmarks.peers import BOTH, Peer
from benchmarks.workloads import channels_first


def agree(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    assert_close(actual[0], expected[0], rtol=1e-3, atol=0)
    assert_close(actual[1], expected[1], rtol=max(1e-3, 2 * torch.finfo(actual[1].dtype).eps), atol=1e-6)


COMPILED = {"compiled": Peer("dense.focal_compiled", BOTH)}
FOCAL_LOSS = Op(
    "focal_loss", {"torchvision": Peer("dense.focal_loop", BOTH)} | COMPILED, differentiable=1, must_read=0, agree=agree
)
BCE = replace(FOCAL_LOSS, options={"alpha": None, "gamma": 0}, peers={"eager": Peer("dense.bce", BOTH)} | COMPILED)


def small_args(columns: int = 91, dtype: torch.dtype = torch.float32) -> tuple:
    logits, *rest = retinanet_inputs(2, columns, 512, 512)
    return logits.to(dtype), *rest


def yolo_args() -> tuple:
    scores, predicted, points, boxes, labels = aligned_inputs(16, 20)
    return channels_first(scores.logit()), labels, ssd_ext.match_aligned(scores, predicted, points, boxes, labels)[0]


CELLS = [
    Cell(FOCAL_LOSS, "retinanet", "2 x 201,600 x 91", partial(retinanet_inputs, 2, 91), goal=5, headline=True),
    Cell(replace(FOCAL_LOSS, options={"gamma": 1.5}), "gamma", "2 x 49,104 x 91, gamma 1.5", small_args, goal=5),
    Cell(BCE, "bce", "16 x 8,400 x 80, gamma 0, channels first", yolo_args, goal=5),
    Cell(FOCAL_LOSS, "bfloat16", "2 x 49,104 x 91, bfloat16", partial(small_args, dtype=torch.bfloat16), hard=True),
    Cell(FOCAL_LOSS, "c1", "2 x 49,104 x 1", partial(small_args, 1), hard=True),
]
