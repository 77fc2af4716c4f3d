import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import workloads
from ssd_ext import reference
from tests.ops import by_the_book
from tests.ops.cases import (
    INF,
    NAN,
    SELECTIONS,
    assert_same,
    batch_sizes,
    edge_sizes,
    extents,
    floats,
    iou_thresholds,
    lattice_boxes,
    next_after,
    seeds,
    tied_scores,
)

selections = st.fixed_dictionaries(
    {
        "score_threshold": st.sampled_from([0.01, 0.5, 0.0, -1.0, -INF]),
        "top_k": st.sampled_from([400, None, 1, 3, 20]),
        "iou_threshold": iou_thresholds,
        "max_detections": st.sampled_from([200, 1, 7, 33]),
        "class_agnostic": st.booleans(),
        "best_class_only": st.booleans(),
    }
)
BOXES = floats([[[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]]])  # the first two overlap
SCORES = floats([[[0.9, 0.5], [0.8, 0.6], [0.3, 0.01]]])


def pairs(found):
    """The first image's (prior, class) pairs."""
    return list(zip(found.indices[0].tolist(), found.labels[0].tolist(), strict=True))[: found.counts[0]]


def test_worked_example(ops):
    found = ops.multiclass_nms(BOXES, SCORES, max_detections=4)
    assert_same(found.boxes, torch.cat([BOXES, torch.zeros(1, 1, 4)], 1))
    assert_same(found.scores, floats([[0.9, 0.6, 0.3, 0]]))
    assert_same((found.labels, found.indices), (torch.tensor([[0, 1, 0, -1]]), torch.tensor([[0, 1, 2, -1]])))
    assert_same(found.counts, torch.tensor([3]))
    assert_same(found.to_list(), [{"boxes": BOXES[0], "scores": found.scores[0, :3], "labels": found.labels[0, :3]}])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 2}, [(0, 0), (1, 1)]),  # a suppressed box still uses up a place
        ({"max_detections": 2}, [(0, 0), (1, 1)]),
        ({"class_agnostic": True}, [(0, 0), (2, 0)]),
        ({"class_agnostic": True, "top_k": 2}, [(0, 0)]),
        ({"best_class_only": True}, [(0, 0), (2, 0)]),
        ({"score_threshold": 0.3}, [(0, 0), (1, 1)]),
        ({"score_threshold": next_after(0.01, 0)}, [(0, 0), (1, 1), (2, 0), (2, 1)]),
        ({"iou_threshold": 0.9}, [(0, 0), (1, 0), (1, 1), (0, 1), (2, 0)]),
    ],
)
def test_options(ops, options, expected):
    assert pairs(ops.multiclass_nms(BOXES, SCORES, **options)) == expected


def test_ties_go_to_the_lower_prior_then_the_lower_class(ops):
    scores = floats([[[NAN, 1, 1], [1, 1, NAN]]])
    assert pairs(ops.multiclass_nms(BOXES[:, 1:], scores)) == [(0, 1), (0, 2), (1, 0), (1, 1)]
    assert pairs(ops.multiclass_nms(BOXES[:, 1:], scores, best_class_only=True)) == [(0, 1), (1, 0)]


@given(count=edge_sizes(17), columns=st.integers(1, 4), extent=extents, options=selections, seed=seeds)
def test_follows_the_definition(ops, count, columns, extent, options, seed):
    boxes, scores = lattice_boxes((1, count), seed, extent), tied_scores((1, count, columns), seed)
    expected = by_the_book.multiclass_nms(boxes[0], scores[0], **options)
    assert pairs(ops.multiclass_nms(boxes, scores, **options)) == expected


@given(batch=batch_sizes, count=edge_sizes(257), columns=edge_sizes(33), extent=extents, options=selections, seed=seeds)
def test_equals_twin_on_ties(kernels, batch, count, columns, extent, options, seed):
    args = lattice_boxes((batch, count), seed, extent), tied_scores((batch, count, max(columns, 1)), seed)
    assert_same(kernels.multiclass_nms(*args, **options), reference.multiclass_nms(*args, **options))


@pytest.mark.parametrize("kind", workloads.HEAD_KINDS)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_equals_twin_on_heads(kernels, kind, selection):
    logits, offsets, priors = workloads.HEAD_KINDS[kind](2, workloads.small_priors(), 7)
    args, options = (reference.decode(offsets, priors), logits.softmax(2)[..., 1:]), SELECTIONS[selection]
    assert_same(kernels.multiclass_nms(*args, **options), reference.multiclass_nms(*args, **options))


SCORE_PATTERNS = {
    "constant": lambda noise: torch.full_like(noise, 0.5),
    "last_bits": lambda noise: 0.5 + noise * 1e-5,
    "last_bits_of_float64": lambda noise: 0.5 + noise.double() * 1e-12,
    "rising": lambda noise: torch.linspace(0, 1, noise.numel()).view_as(noise),
    "one_loud_class": lambda noise: noise + (torch.arange(noise.shape[2]) == 1),
    "one_loud_prior": lambda noise: noise + (torch.arange(noise.shape[1]) == 7)[:, None],
}


@pytest.mark.parametrize("pattern", SCORE_PATTERNS)
@pytest.mark.parametrize(("count", "columns"), [(9000, 3), (100, 1200)])
def test_equals_twin_on_skewed_scores(kernels, pattern, count, columns):
    boxes = workloads.clustered_boxes(count, per_object=100)[None]
    scores = SCORE_PATTERNS[pattern](torch.rand(1, count, columns, generator=workloads.seeded(0)))
    assert_same(kernels.multiclass_nms(boxes, scores), reference.multiclass_nms(boxes, scores))


@pytest.mark.parametrize("kind", workloads.BOX_KINDS)
def test_without_limits_it_is_nms(kernels, kind):
    boxes, scores = workloads.scored_boxes(kind, 3000)
    found = kernels.multiclass_nms(
        boxes[None], scores[None, :, None], score_threshold=0, top_k=None, max_detections=4000
    )
    assert_same(found.indices[0, : found.counts[0]], kernels.nms(boxes, scores, 0.45))
