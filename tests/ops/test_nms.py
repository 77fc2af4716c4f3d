import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import workloads
from ssd_ext import reference
from tests.ops import by_the_book
from tests.ops.cases import (
    INF,
    NAN,
    UNUSABLE_BOXES,
    assert_same,
    edge_sizes,
    extents,
    floats,
    iou_thresholds,
    lattice_boxes,
    next_after,
    seeds,
    tied_scores,
)

CLASS_IDS = torch.tensor([0, 1, -1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)])


def random_ids(count, classes, seed=0):
    return torch.randint(classes, (count,), generator=workloads.seeded(seed + 7))


def test_worked_example(ops):
    boxes, scores = workloads.chain_boxes(4), floats([0.6, 0.7, 0.8, 0.9])
    assert ops.nms(boxes, scores, 0.5).tolist() == [3, 1]  # box 2 is suppressed, so it cannot suppress box 1
    assert ops.nms(boxes, scores, iou_threshold=0.3).tolist() == [3, 0]
    assert ops.batched_nms(boxes, scores, torch.tensor([5, 5, 5, 9]), 0.5).tolist() == [3, 2, 0]


def test_suppresses_only_above_the_rounded_threshold(ops):
    boxes, scores = floats([[0, 0, 10, 1], [0, 0, 3, 1]]), floats([2, 1])
    assert ops.nms(boxes, scores, 0.3).tolist() == [0, 1]  # float32(0.3) is above the double
    assert ops.nms(boxes, scores, next_after(0.3, 0)).tolist() == [0]


def test_order_of_special_scores(ops):
    scores = floats([-INF, -0.0, NAN, 0.0, INF, -1, -NAN, -0.0])
    assert ops.nms(workloads.identical_boxes(8), scores, 1).tolist() == [4, 1, 3, 7, 5, 0]
    assert ops.nms(workloads.identical_boxes(2), floats([NAN, 0]), 0.5).tolist() == [1]


def test_unusable_boxes_neither_suppress_nor_are_suppressed(ops):
    boxes = torch.cat([UNUSABLE_BOXES, floats([[0, 0, 4, 4]]), UNUSABLE_BOXES])
    assert ops.nms(boxes, torch.ones(21), 0).tolist() == list(range(21))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 5), (1, 0, 4), (2, 3, 0, 4)])
def test_empty_input_of_any_shape(ops, shape, dtype):
    boxes, nothing = torch.empty(shape, dtype=dtype), torch.empty(0, dtype=torch.int64)
    for scores in (torch.empty(0), torch.empty(0, 1)):
        assert_same(ops.nms(boxes, scores, 0.5), nothing)
        assert_same(ops.batched_nms(boxes, scores, scores, 0.5), nothing)


def test_no_boxes_for_some_scores_is_refused(kernels):
    with pytest.raises(ValueError, match=r"scores must have shape \[0\], got \[2\]"):
        kernels.nms(torch.empty(0, 4), torch.ones(2), 0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["nms", "batched_nms", "multiclass_nms", "detect"])
def test_twins_refuse_to_be_recorded(name):
    boxes, scores, idxs = workloads.classed_boxes(9, 2)
    tensors, rest = {
        "nms": ((boxes, scores), (0.5,)),
        "batched_nms": ((boxes, scores, idxs), (0.5,)),
        "multiclass_nms": ((boxes[None], scores[None, :, None]), ()),
        "detect": (tuple(workloads.untrained_head(1, boxes, 3)), ()),
    }[name]

    class Twin(torch.nn.Module):
        def forward(self, *tensors):
            return getattr(reference, name)(*tensors, *rest)

    for record in (torch.jit.trace, torch.export.export):
        with pytest.raises(RuntimeError, match=f"reference.{name} cannot be traced"):
            record(Twin(), tensors)


def test_classes_are_kept_apart_by_id(ops):
    boxes = floats([[-3, -3, -2.999, -2.999]]).repeat(14, 1)
    assert ops.batched_nms(boxes, torch.ones(14), CLASS_IDS.repeat(2), 0.5).tolist() == list(range(7))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_ids_of_any_integer_type(kernels, dtype):
    boxes, scores, idxs = workloads.classed_boxes(200, 5)
    assert_same(
        kernels.batched_nms(boxes, scores, idxs.to(dtype), 0.5), reference.batched_nms(boxes, scores, idxs, 0.5)
    )


@given(count=edge_sizes(33), classes=st.sampled_from([1, 2, 7]), extent=extents, threshold=iou_thresholds, seed=seeds)
def test_follows_the_definition(ops, count, classes, extent, threshold, seed):
    boxes, scores = lattice_boxes((count,), seed, extent), tied_scores((count,), seed)
    idxs = CLASS_IDS[random_ids(count, classes, seed)]
    expected = by_the_book.batched_nms(boxes, scores, idxs.tolist(), threshold)
    assert ops.batched_nms(boxes, scores, idxs, threshold).tolist() == expected
    if classes == 1:
        assert ops.nms(boxes, scores, threshold).tolist() == expected


@given(count=edge_sizes(2049), extent=extents, threshold=iou_thresholds, seed=seeds)
def test_equals_twin_on_ties(kernels, count, extent, threshold, seed):
    boxes, scores = lattice_boxes((count,), seed, extent), tied_scores((count,), seed)
    if seed % 2:
        args = boxes, scores, CLASS_IDS[random_ids(count, 3 + seed % 5, seed)], threshold
        assert_same(kernels.batched_nms(*args), reference.batched_nms(*args))
    else:
        assert_same(kernels.nms(boxes, scores, threshold), reference.nms(boxes, scores, threshold))


@pytest.mark.parametrize("kind", workloads.BOX_KINDS)
@pytest.mark.parametrize(
    ("count", "threshold"), [(700, 0.5), (2500, 0.0), (2500, 0.0625), (2500, 0.25), (2500, 0.875), (12_000, 0.5)]
)
def test_equals_torchvision(kernels, kind, count, threshold):
    boxes, scores = workloads.scored_boxes(kind, count)
    assert_same(kernels.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize("kind", workloads.BOX_KINDS)
def test_twin_equals_torchvision(kind):
    boxes, scores = workloads.scored_boxes(kind, 2600)
    assert_same(reference.nms(boxes, scores, 0.5), torchvision.ops.nms(boxes, scores, 0.5))


@pytest.mark.parametrize("kind", ["clustered", "mixed", "identical"])
@pytest.mark.parametrize(("count", "classes"), [(3000, 2), (1000, 80), (12_000, 20), (2000, 1200)])
def test_batched_equals_torchvision_class_by_class(ops, kind, count, classes):
    args = *workloads.scored_boxes(kind, count), random_ids(count, classes), 0.25
    assert_same(ops.batched_nms(*args), torchvision.ops.boxes._batched_nms_vanilla(*args))


def with_outliers(boxes):
    outliers = floats([[-1e18, -1e18, 1e18, 1e18], [3e37, 0, 3.1e37, 1], [-3e38, 0, -2e38, 1], [0, 0, 1e-20, 1e-20]])
    return torch.cat([outliers, outliers, UNUSABLE_BOXES, boxes[18:]])


DISTORTIONS = {
    "unit": lambda boxes: boxes / 4000,
    "tiny": lambda boxes: boxes * 1e-18,
    "huge": lambda boxes: boxes * 1e15,
    "coarse": lambda boxes: boxes - 3e7,  # coordinates are multiples of 2
    "flat": lambda boxes: boxes * floats([1000, 0.001] * 2),
    "two_islands": lambda boxes: boxes + 1e6 * (torch.arange(len(boxes)) % 2)[:, None],
    "one_centre": lambda boxes: workloads.corners(torch.zeros(2), boxes[:, 2:] - boxes[:, :2]),
    "outliers": with_outliers,
}


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_equals_twin_where_a_grid_is_hard_to_lay(kernels, distortion):
    boxes, scores = workloads.scored_boxes("mixed", 2000)
    boxes = DISTORTIONS[distortion](boxes)
    threshold = 0.9 if distortion == "one_centre" else 0.3
    assert_same(kernels.nms(boxes, scores, threshold), reference.nms(boxes, scores, threshold))


@pytest.mark.parametrize("threshold", [0.1, 0.45, 0.7])
@pytest.mark.parametrize("count", [150, 6000])
def test_pairs_within_rounding_of_the_threshold(kernels, count, threshold):
    """Each box has a partner flush with one of its sides, as far from its centre as that IoU allows."""
    rng = workloads.seeded(0)
    place = torch.arange(count)
    size = workloads.log_uniform(8, 15, (count, 2), rng)
    outer = workloads.corners(16 * torch.stack([place % 80 - 40, place // 80 - 40], 1), size)
    inner, side = outer.clone(), place % 4
    inner[place, side] += (1 - threshold) * size[place, side % 2] * torch.where(side < 2, 1, -1)
    overlap = torch.cat(
        [reference.box_iou(a, b).diagonal() for a, b in zip(outer.split(50), inner.split(50), strict=True)]
    )
    scores = torch.randperm(2 * count, generator=rng).float()
    loser = torch.where(scores[:count] < scores[count:], place, place + count)[overlap > threshold]
    order = scores.argsort(descending=True)
    assert 0 < len(loser) < count
    assert_same(kernels.nms(torch.cat([outer, inner]), scores, threshold), order[~torch.isin(order, loser)])


def test_float64_scores_keep_their_precision(ops):
    rank = torch.randperm(1500, generator=workloads.seeded(0))
    assert_same(ops.nms(workloads.identical_boxes(1500), 1 + rank.double() * 1e-15, 1), rank.argsort(descending=True))
