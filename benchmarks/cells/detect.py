from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import ssd_ext
from benchmarks import checks
from benchmarks import workloads as w
from benchmarks.cells import Cell, Op
from benchmarks.peers import BOTH, Peer
from ssd_ext import reference


def check_detect_peer(args: tuple, result: checks.DetectionList) -> None:
    checks.assert_lists_close(result, DETECT.bound(ssd_ext, args).run().to_list(), spare=0.01)


def check_soft_peer(args: tuple, result: checks.DetectionList) -> None:
    checks.assert_lists_close(result, SOFT_DETECT.bound(ssd_ext, args).run().to_list(), spare=0.01)


def check_multiclass_peer(args: tuple, result: checks.DetectionList) -> None:
    checks.assert_lists_close(result, ssd_ext.multiclass_nms(*args).to_list(), spare=0.01)


DETECT = Op(
    "detect",
    {
        "torchvision": Peer("with_torchvision.detect", BOTH),
        "compiled_front": Peer("with_compile.detect", ("cuda",)),
        "openvino": Peer("with_openvino.detect"),
    },
    options={"image_size": (1, 1)},
    must_read=0,
    agree=checks.assert_detections_close,
    check_peer=check_detect_peer,
)
SOFT_DETECT = replace(
    DETECT,
    peers={
        "loop": Peer("with_soft_nms.detect_by_loop", BOTH),
        "compiled": Peer("with_soft_nms.detect_compiled", BOTH),
    },
    options={**DETECT.options, "soft": "gaussian"},
    check_peer=check_soft_peer,
)
MULTICLASS_NMS = Op(
    "multiclass_nms",
    {
        "torchvision": Peer("with_torchvision.multiclass_nms", BOTH),
        "openvino": Peer("with_openvino.multiclass_nms"),
    },
    must_read=1,
    check_peer=check_multiclass_peer,
)


def head_args(
    batch: int, columns: int, kind: str = "trained", priors: Callable = w.ssd300_priors, store: Callable = torch.clone
) -> tuple:
    logits, offsets, boxes = w.HEAD_KINDS[kind](batch, priors(), columns)
    return store(logits), store(offsets), boxes


def scored_args(*args: Any, **head: Any) -> tuple:
    logits, offsets, priors = head_args(*args, **head)
    return reference.decode(offsets, priors), logits.softmax(2)[..., 1:].contiguous()


def transposed_scored_args() -> tuple:
    return tuple(w.channels_first(tensor) for tensor in scored_args(8, 81))


def head_cells(op: Op, args: Callable[..., tuple]) -> list[Cell]:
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


def detect_cells() -> list[Cell]:
    cell = partial(Cell, DETECT, goal=10)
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
            DETECT,
            "collapsed",
            "batch 8, 21 columns, few survivors",
            partial(head_args, 8, 21, "collapsed"),
            hard=True,
        ),
        *head_cells(DETECT, head_args),
    ]


def soft_cells() -> list[Cell]:
    cell = partial(Cell, SOFT_DETECT, goal=20)
    return [
        cell("soft_b1_c21", "Soft-NMS, batch 1, 21 columns", partial(head_args, 1, 21)),
        cell("soft_b8_c81", "Soft-NMS, batch 8, 81 columns", partial(head_args, 8, 81)),
    ]


def multiclass_nms_cells() -> list[Cell]:
    multiclass = partial(Cell, MULTICLASS_NMS)
    return [
        multiclass("b1_c20", "batch 1, 20 classes", partial(scored_args, 1, 21)),
        multiclass("b32_c80", "batch 32, 80 classes", partial(scored_args, 32, 81)),
        multiclass("untrained", "batch 8, 20 classes, untrained", partial(scored_args, 8, 21, "untrained"), hard=True),
        multiclass("transposed", "batch 8, 80 classes, stored `[B, C, P]`", transposed_scored_args, hard=True),
    ]


CELLS = [*detect_cells(), *soft_cells(), *multiclass_nms_cells()]
