import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks import workloads
from benchmarks.checks import assert_detections_close
from ssd_ext import reference
from tests.ops import by_the_book
from tests.ops.cases import (
    NAN,
    SELECTIONS,
    assert_same,
    batch_sizes,
    edge_sizes,
    extents,
    floats,
    lattice_boxes,
    seeds,
    tied_scores,
)
from tests.ops.test_multiclass_nms import pairs, selections

BOXES = floats([[[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 2], [20, 0, 30, 10]]])  # IoUs of 0.8, 0.2 and 0.25
SCORES = floats([[[0.9], [0.8], [0.5], [0.4]]])
rules = pytest.mark.parametrize("soft", ["gaussian", "linear"])


def linear_soft_nms(boxes, scores, **options):
    """The definition, one step at a time. Gives (prior, class) pairs and their scores."""
    everything = options | {"iou_threshold": 1, "max_detections": None}
    left = {pair: scores.numpy()[pair] for pair in sorted(by_the_book.multiclass_nms(boxes, scores, **everything))}
    picks = {}
    while left and len(picks) < options["max_detections"]:
        pick = max(left, key=left.get)
        picks[pick] = left.pop(pick)
        for other in [other for other in left if options["class_agnostic"] or other[1] == pick[1]]:
            iou = by_the_book.iou(*boxes.numpy()[[pick[0], other[0]]]) or 0
            with np.errstate(all="ignore"):
                left[other] *= 1 - iou if iou > np.float32(options["iou_threshold"]) else np.float32(1)
            if not left[other] > np.float32(options["score_threshold"]):
                del left[other]
    return picks


def test_worked_example_with_linear_decay(ops):
    found = ops.multiclass_nms(BOXES, SCORES, soft="linear", max_detections=5)
    assert found.indices.tolist() == [[0, 2, 3, 1, -1]]
    assert_close(found.scores, floats([[0.9, 0.5, 0.4, 0.8 * 0.2, 0]]))
    assert_same(found.boxes[0, :4], BOXES[0, [0, 2, 3, 1]])


def test_worked_example_with_gaussian_decay(ops):
    found = ops.multiclass_nms(BOXES, SCORES, soft="gaussian", sigma=0.25, max_detections=4)
    assert found.indices.tolist() == [[0, 2, 3, 1]]
    decayed = [0.9, 0.5 * math.exp(-0.04 / 0.25), 0.4, 0.8 * math.exp(-(0.64 + 0.0625) / 0.25)]
    assert_close(found.scores, floats([decayed]))


def test_a_score_that_falls_to_the_threshold_is_dropped(ops):
    boxes, scores = floats([[[0, 0, 4, 4], [0, 0, 4, 2]]]), floats([[[1], [0.5]]])
    assert ops.multiclass_nms(boxes, scores, soft="linear", score_threshold=0.25).counts == 1
    assert ops.multiclass_nms(boxes, scores, soft="linear", score_threshold=0.2499).counts == 2


@given(count=edge_sizes(17), columns=st.integers(1, 4), extent=extents, options=selections, seed=seeds)
def test_follows_the_definition(ops, count, columns, extent, options, seed):
    boxes, scores = lattice_boxes((1, count), seed, extent), tied_scores((1, count, columns), seed)
    expected = linear_soft_nms(boxes[0], scores[0], **options)
    found = ops.multiclass_nms(boxes, scores, soft="linear", **options)
    assert pairs(found) == list(expected)
    assert found.scores[0, : len(expected)].tolist() == list(expected.values())


@given(batch=batch_sizes, count=edge_sizes(257), columns=edge_sizes(9), extent=extents, options=selections, seed=seeds)
def test_linear_equals_twin_on_ties(kernels, batch, count, columns, extent, options, seed):
    args = lattice_boxes((batch, count), seed, extent), tied_scores((batch, count, max(columns, 1)), seed)
    options = options | {"soft": "linear", "max_detections": min(options["max_detections"], 60)}
    assert_same(kernels.multiclass_nms(*args, **options), reference.multiclass_nms(*args, **options))


@rules
@pytest.mark.parametrize("kind", ["trained", "collapsed"])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_equals_twin_on_heads(kernels, soft, kind, selection):
    head = [part.double() for part in workloads.HEAD_KINDS[kind](1, workloads.small_priors(), 4)]
    options = SELECTIONS[selection] | {"soft": soft}
    assert_detections_close(kernels.detect(*head, **options), reference.detect(*head, **options))


@rules
def test_negative_scores_rise_as_they_decay(kernels, soft):
    boxes, scores = workloads.scored_boxes("clustered", 1500)
    args = boxes[None].double(), scores[None, :, None] - 0.99
    options = {"soft": soft, "score_threshold": -1, "top_k": None, "max_detections": 40}
    assert_close(kernels.multiclass_nms(*args, **options), reference.multiclass_nms(*args, **options))


@rules
def test_fewer_detections_are_the_first_of_more(kernels, soft):
    head = workloads.trained_head(2, workloads.small_priors(), 5, margin=6)
    few, many = (kernels.detect(*head, soft=soft, max_detections=rows) for rows in (7, 300))
    assert_same(few[:4], [part[:, :7] for part in many[:4]])


@pytest.mark.parametrize(("option", "value"), [("soft", "hard"), ("soft", True), ("sigma", 0), ("sigma", NAN)])
def test_bad_options_are_refused(kernels, option, value):
    with pytest.raises(ValueError, match=f"{option} must be .*, got .*{value}"):
        kernels.multiclass_nms(BOXES, SCORES, **{option: value})
