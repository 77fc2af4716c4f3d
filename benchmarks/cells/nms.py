from functools import partial
from typing import Any

from torch import Tensor

import ssd_ext
from benchmarks import checks
from benchmarks import workloads as w
from benchmarks.cells import Cell, Op
from benchmarks.peers import BOTH, Peer

IOU_THRESHOLD = 0.5
LARGEST_FOR_TWIN = 10_000


def check(args: tuple, kept: Tensor) -> None:
    boxes, scores, *idxs, threshold = args
    if len(boxes) > LARGEST_FOR_TWIN:
        checks.assert_greedy(kept.cpu(), boxes.cpu(), scores.cpu(), idxs[0].cpu() if idxs else None, threshold)
    else:
        (BATCHED_NMS if idxs else NMS).check_against_twin(args, kept)


def check_peer(args: tuple, kept: Tensor) -> None:
    """Peers round in their own ways, so a few borderline choices may differ."""
    expected = (ssd_ext.batched_nms if len(args) == 4 else ssd_ext.nms)(*args)
    assert len(set(kept.tolist()) ^ set(expected.tolist())) <= 0.002 * len(expected)


NMS = Op(
    "nms",
    {
        "torchvision": Peer("with_torchvision.nms", BOTH),
        "openvino": Peer("with_openvino.nms"),
        "lsnms": Peer("with_lsnms.nms"),
        "powerboxes": Peer("with_powerboxes.nms"),
        "powerboxes_rtree": Peer("with_powerboxes.nms_by_rtree"),
    },
    check=check,
    check_peer=check_peer,
)
BATCHED_NMS = Op(
    "batched_nms",
    {
        "torchvision_offset": Peer("with_torchvision.batched_nms_by_offset", BOTH),
        "torchvision_loop": Peer("with_torchvision.batched_nms_by_loop", BOTH),
        "openvino": Peer("with_openvino.batched_nms"),
        "lsnms": Peer("with_lsnms.batched_nms"),
        "powerboxes_rtree": Peer("with_powerboxes.batched_nms_by_rtree"),
    },
    check=check,
    check_peer=check_peer,
)


def nms_args(kind: str, count: int) -> tuple:
    return *w.scored_boxes(kind, count), IOU_THRESHOLD


def batched_nms_args(count: int, classes: int) -> tuple:
    return *w.classed_boxes(count, classes), IOU_THRESHOLD


def cells() -> list[Cell]:
    def cell(kind: str, words: str, count: int, **fields: Any) -> Cell:
        slow = ("twin", "torchvision", "powerboxes") if count > 10_000 and kind != "clustered" else ()
        title = f"{count:,} boxes, {words}"
        return Cell(NMS, f"{kind}_{count}", title, partial(nms_args, kind, count), too_slow=slow, **fields)

    def batched(count: int, classes: int, **fields: Any) -> Cell:
        slow = ("torchvision_offset",) if count > 10_000 else ()
        title, make = f"{count:,} boxes, {classes:,} classes", partial(batched_nms_args, count, classes)
        return Cell(BATCHED_NMS, f"c{classes}_{count}", title, make, too_slow=slow, **fields)

    return [
        *(
            cell(kind, words, count, headline=(kind, count) == ("clustered", 10_000))
            for kind, words in [("clustered", "25 on each object"), ("scattered", "few overlaps")]
            for count in (100, 1000, 10_000, 50_000)
        ),
        cell("scattered", "few overlaps", 100_000, hard=True),
        cell("chain", "in a chain", 10_000, hard=True),
        cell("mixed", "very mixed sizes", 10_000, hard=True),
        cell("identical", "all the same", 10_000, hard=True),
        Cell(
            NMS,
            "one_thread",
            "10,000 boxes, few overlaps, one thread",
            partial(nms_args, "scattered", 10_000),
            hard=True,
            threads=1,
        ),
        Cell(NMS, "one_box", "one box", partial(nms_args, "scattered", 1), hard=True),
        *(batched(count, 80, headline=count == 10_000) for count in (1000, 10_000, 100_000)),
        *(batched(10_000, classes, hard=True) for classes in (2, 1200)),
    ]


CELLS = cells()
