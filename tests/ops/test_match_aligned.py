import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import complete_box_iou

import ssd_ext
from benchmarks.workloads import seeded
from ssd_ext import reference
from tests.ops.by_the_book_aligned import aligned_by_the_book
from tests.ops.calls import sample
from tests.ops.cases import INF, NAN, ON_RUNNER, assert_same, batch_sizes, edge_sizes, floats, lattice_boxes, seeds


def lattice_case(batch, points, boxes, seed, extent=3):
    """Points on boxes' edges, and tied scores and overlaps. Some boxes, points and scores are unusable."""
    rng = seeded(seed)
    scores = floats([0.25, 0.25, 1, 1, 0.5, 0, NAN])[torch.randint(7, (batch, points, 3), generator=rng)]
    places = torch.randint(-2 * extent, 2 * extent + 8, (points, 2), generator=rng) / 2
    places[torch.rand(points, 2, generator=rng) < 0.02] = NAN
    predicted, truth = lattice_boxes((batch, points), seed + 1, extent), lattice_boxes((batch, boxes), seed + 2, extent)
    return scores, predicted, places, truth, torch.randint(3, (batch, boxes), generator=rng)


def grid_case(side, boxes, seed=0, dtype=torch.float32):
    """One image. Its first box holds every point."""
    rng = seeded(seed)
    points = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1) + 0.5
    reach = torch.rand(1, side * side, 4, generator=rng) * side / 2
    corners = (torch.rand(1, boxes, 2, 2, generator=rng) * side).sort(2).values.flatten(2)
    corners[0, 0] = floats([0, 0, side, side])
    floating = (
        torch.rand(1, side * side, 3, generator=rng),
        torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2),
        points,
        corners,
    )
    return *(tensor.to(dtype) for tensor in floating), torch.randint(3, (1, boxes), generator=rng)


def assert_agree(actual, expected):
    assert_same(actual[0], expected[0])
    assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-6)


def test_on_paper(ops):
    """The IoUs are 1/2, 1 and 1/4, so the metrics are 0.4, 0.2 and 0.1. The last point lies on the edge."""
    points, box = floats([[1, 1], [2, 2], [3, 3], [4, 2]]), floats([[0, 0, 4, 4]])
    predicted = floats([[[0, 0, 4, 2], [0, 0, 4, 4], [2, 2, 4, 4], [0, 0, 4, 4]]])
    scores = floats([[[0, 0.8], [0, 0.2], [1, 0.4], [1, 1]]])
    result = ops.match_aligned(scores, predicted, points, [box], [torch.tensor([1])], top_k=2, alpha=1, beta=1)
    assert_agree(result, (torch.tensor([[0, 0, -1, -1]]), floats([[1, 0.5, 0, 0]])))


def test_a_contested_point_can_go_to_a_box_that_did_not_pick_it(ops):
    boxes = floats([[[0, 0, 4, 4], [0, 0, 4, 8], [0, 0, 2, 2], [0, 0, 2, 2]]])
    args = floats([[[1, 0]]]), boxes[:, 2:3], floats([[1, 1]])
    assert ops.match_aligned(*args, boxes, torch.tensor([[0, 0, 1, 1]]))[0].tolist() == [[2]]
    assert ops.match_aligned(*args, boxes, torch.tensor([[1, 0, 1, 1]]))[0].tolist() == [[1]]  # picked only once


def test_min_size_widens_the_search_but_not_the_overlap_or_the_padding(ops):
    boxes, labels = floats([[[0, 0, 0, 0], [1, 0, 2, 8]]]), torch.tensor([[99, 0]])
    points = floats([[0.5, 0.5], [3.25, 4], [3.5, 4], [1.5, -0.25]])
    args = torch.ones(1, 4, 1), floats([0, 0, 2, 8]).expand(1, 4, 4), points, boxes, labels
    assert ops.match_aligned(*args)[0].tolist() == [[-1] * 4]
    assert_agree(ops.match_aligned(*args, min_size=4), (torch.tensor([[1, 1, -1, -1]]), floats([[0.5, 0.5, 0, 0]])))


def test_ciou_equals_torchvision(ops):
    """With one point to a box and no part for the overlap in the metric, the quality is the overlap."""
    _, predicted, _, boxes, _ = grid_case(8, 64)
    predicted, boxes = predicted[0], boxes[0]
    args = torch.ones(64, 1, 1), predicted[:, None], torch.zeros(1, 2), boxes[:, None], torch.zeros(64, 1).long()
    expected = complete_box_iou(boxes, predicted).diagonal().clamp(min=0)
    assert 5 < expected.count_nonzero() < 60
    assert_close(ops.match_aligned(*args, beta=0, overlap="ciou", min_size=100)[1][:, 0], expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "alpha": 1, "beta": 1, "min_size": 3}, {"top_k": 3, "beta": 0}])
@pytest.mark.parametrize("seed", range(3))
def test_equals_a_plain_loop(ops, options, seed):
    args = lattice_case(2, 300, 9, seed)
    expected = aligned_by_the_book(*args, **options)
    assert (expected[0] >= 0).sum() > 10
    assert_agree(ops.match_aligned(*args, **options), expected)


@given(
    sizes=st.tuples(batch_sizes, edge_sizes(600), edge_sizes(40)),
    seed=seeds,
    dtype=st.sampled_from([torch.float32, torch.float64]),
    top_k=st.sampled_from([10, 1, 0, 16, 17, 40, 10**9]),
    powers=st.sampled_from([(0.5, 6), (1, 1), (0, 2.5), (2, 0), (0, 0)]),
    min_size=st.sampled_from([0, 2.5]),
)
def test_equals_the_twin_where_all_ties(kernels, sizes, seed, dtype, top_k, powers, min_size):
    scores, *rest = lattice_case(*sizes, seed)
    options = {"top_k": top_k, "alpha": powers[0], "beta": powers[1], "min_size": min_size}
    args = scores.to(dtype), *rest
    assert_agree(kernels.match_aligned(*args, **options), reference.match_aligned(*args, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{"overlap": "ciou"}, {"alpha": 0.7, "beta": 3.3}, {"top_k": 200}, {"top_k": 2100}])
def test_thousands_of_candidates(kernels, options, dtype):
    args = grid_case(50, 4, dtype=dtype)
    assert_agree(kernels.match_aligned(*args, **options), reference.match_aligned(*args, **options))


def test_listed_targets_equal_padded_ones(ops):
    """More images than one CUDA launch takes, some without boxes."""
    *head, boxes, labels = lattice_case(131, 20, 2, 0, extent=1)
    counts = torch.arange(131) % 3
    boxes[torch.arange(2) >= counts[:, None]] = 0
    listed = ([row[:count] for row, count in zip(tensor, counts, strict=True)] for tensor in (boxes, labels))
    assert_same(ops.match_aligned(*head, *listed), ops.match_aligned(*head, boxes, labels))


def test_lists_without_any_box(ops):
    empty = [torch.tensor([])] * 2
    result = ops.match_aligned(*lattice_case(2, 5, 0, 0)[:3], empty, empty)
    assert_same(result, (torch.full((2, 5), -1), torch.zeros(2, 5)))


@pytest.mark.parametrize("label", [3, -1])
def test_a_bad_label(ops, label):
    *head, boxes, labels = lattice_case(2, 9, 1, 0)
    boxes[:], labels[0] = floats([0, 0, 2, 2]), label
    if ops.module is ssd_ext and ops.device.type == "cpu" and not ON_RUNNER:
        with pytest.raises(ValueError, match=f"from 0 to 2.* got {label} for box 0 of image 0"):
            ops.match_aligned(*head, boxes, labels)
    else:
        assert ops.match_aligned(*head, boxes, labels)[1].isnan().tolist() == [[True] * 9, [False] * 9]


@pytest.mark.skipif(ON_RUNNER, reason="raising would wait for the device")
def test_logits_in_place_of_scores_are_refused():
    scores, *rest = sample("match_aligned")
    with pytest.raises(ValueError, match=r"probabilities, got -.*sigmoid"):
        ssd_ext.match_aligned(scores.logit(), *rest)


@pytest.mark.parametrize(
    ("option", "value"),
    [("top_k", -1), ("top_k", 2.5), ("alpha", -0.5), ("beta", NAN), ("min_size", INF), ("overlap", "giou")],
)
def test_bad_options(option, value):
    with pytest.raises((ValueError, TypeError), match=f"{option} .*{value}"):
        ssd_ext.match_aligned(*sample("match_aligned"), **{option: value})
