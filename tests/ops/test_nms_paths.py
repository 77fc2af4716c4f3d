"""Inputs on both sides of each size at which the NMS kernels change course. They must hold on any device."""

import pytest
import torch

from benchmarks import workloads
from benchmarks.checks import assert_detections_close
from benchmarks.workloads import corners, log_uniform, seeded
from ssd_ext import reference
from tests.ops.cases import assert_same, lattice_boxes, tied_scores

reals = pytest.mark.parametrize("real", [torch.float32, torch.float64])


def assert_exact(kernels, name, *args, **options):
    assert_same(getattr(kernels, name)(*args, **options), getattr(reference, name)(*args, **options))


def scores_like(shape, seed=0):
    return torch.rand(shape, generator=seeded(seed))


@reals
@pytest.mark.parametrize("count", [512, 513, 8192, 8193, 16_385])
def test_nms_around_its_runs_and_batches(kernels, count, real):
    boxes = lattice_boxes((count,), count, extent=8).to(real)
    assert_exact(kernels, "nms", boxes, tied_scores((count,), count), 0.25)


def test_batched_nms_keeps_distant_ids_apart_across_batches(kernels):
    idxs = torch.tensor([-(2**63), -1, 0, 2**32, 2**63 - 1]).repeat(1700)
    assert_exact(kernels, "batched_nms", lattice_boxes((8500,), 0, extent=8), scores_like(8500), idxs, 0.2)


def many_kept(kind):
    """2,500 boxes, of which over 1,024 survive."""
    rng = seeded(0)
    centre, size = torch.rand(2500, 2, generator=rng) - 0.5, log_uniform(1, 4, (2500, 2), rng)
    return {
        "even": corners(centre * 150, size),
        "on_cell_edges": lattice_boxes((2500,), 0, extent=60),
        "mixed": corners(centre * 6000, size**4),
        "strips": corners(centre * torch.tensor([15_000, 1]), size * torch.tensor([1, 1000])),
        "far_out": corners(centre * 150 + 2**22, size),
        "huge": corners(centre * 150, size) * 2.0**61,
        "areas_near_underflow": corners(centre * 150, size) * 2.0**-74,
        "one_speck": torch.cat([torch.tensor([[0, 0, 1e-18, 1e-18]]), corners(centre * 150, size)[1:]]),
    }[kind]


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5, 0.8])
@pytest.mark.parametrize(
    "kind", ["even", "on_cell_edges", "mixed", "strips", "far_out", "huge", "areas_near_underflow", "one_speck"]
)
def test_the_table_of_kept_boxes_misses_none(kernels, kind, threshold):
    boxes = many_kept(kind)
    size = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    # Each box again, with lower score, and with one side moved until the IoU is about the threshold.
    side = torch.nn.functional.one_hot(torch.arange(2500) % 4) * torch.tensor([1, 1, -1, -1])
    shift = torch.where(torch.arange(2500)[:, None] % 8 < 4, 1 - threshold, 1 - 1 / max(threshold, 0.05))
    boxes = torch.cat([boxes, (boxes + side * shift * size)[:1000]])
    kept = reference.nms(boxes, torch.linspace(1, 0.5, 3500), threshold)
    assert len(kept) > 1100

    # Empty boxes are always kept. So many of them, between the two sets, bring the table into use.
    boxes = torch.cat([boxes[:2500], torch.zeros(8200, 4), boxes[2500:]])
    scores = torch.linspace(1, 0.5, len(boxes))
    expected = torch.cat([kept[kept < 2500], torch.arange(2500, 10_700), kept[kept >= 2500] + 8200])
    assert_same(kernels.nms(boxes, scores, threshold), expected)
    options = {"top_k": None, "max_detections": len(boxes), "iou_threshold": threshold}
    found = kernels.multiclass_nms(boxes[None], scores[None, :, None], **options)
    assert_same(found.indices[0, : found.counts[0]], expected)


@reals
def test_many_kept_boxes_in_one_cell(kernels, real):
    boxes = (torch.tensor([1.0, 1, 101, 101]) + scores_like((2, 1500, 4)) * 3).to(real)
    options = {"top_k": None, "max_detections": 3000, "iou_threshold": 0.99}
    assert_exact(kernels, "multiclass_nms", boxes, scores_like((2, 1500, 2), 1), **options)


@reals
@pytest.mark.parametrize("top_k", [None, 1, 511, 700])
@pytest.mark.parametrize("scores", ["random", "equal", "alike_within_a_prior", "one_class_ahead"])
def test_few_survivors_through_many_bands(kernels, scores, top_k, real):
    noise = scores_like((1, 5000, 6))
    scores = {
        "random": noise,
        "equal": torch.ones_like(noise),
        "alike_within_a_prior": noise[..., :1] + noise * 1e-6,
        "one_class_ahead": noise + torch.tensor([0, 0, 1, 0, 0, 0]),
    }[scores]
    assert_exact(kernels, "multiclass_nms", lattice_boxes((1, 5000), 0, 2, 0.001).to(real), scores, top_k=top_k)


def test_bands_of_many_runs(kernels):
    boxes, scores = lattice_boxes((1, 6000), 0, 1, 0), scores_like((1, 6000, 100)).double()
    options = {"top_k": None, "class_agnostic": True, "score_threshold": 0.96}
    assert_exact(kernels, "multiclass_nms", boxes, scores, **options)


@reals
@pytest.mark.parametrize("max_detections", [200, 512])
@pytest.mark.parametrize(("batch", "classes"), [(1, 37), (40, 7)])
def test_classes_shared_among_blocks(kernels, batch, classes, max_detections, real):
    """The best scores are all on one box. The rest are apart, so that the blocks' lists hold more than K together."""
    count = 17_000 // classes
    boxes = workloads.scattered_boxes(count).to(real).repeat(batch, 1, 1)
    scores = scores_like((batch, count, classes))
    boxes[::20, :300], scores[::20, :300] = boxes[0, 0].clone(), scores[::20, :300] + 1
    scores[torch.arange(batch) % 20 > 0, 9:] = 0  # these images need no help
    assert_exact(kernels, "multiclass_nms", boxes, scores, max_detections=max_detections)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_logits_shared_among_blocks(kernels, activation):
    head = workloads.collapsed_head(2, workloads.small_priors(), 21)
    options = {"activation": activation, "top_k": 150}
    assert_detections_close(kernels.detect(*head, **options), reference.detect(*head, **options))


def test_top_k_tells_classes_1024_apart(kernels):
    scores = torch.zeros(1, 150, 1100)
    scores[..., [3, 1027]] = scores_like((1, 150, 2))
    assert_exact(kernels, "multiclass_nms", workloads.clustered_boxes(150, per_object=2)[None], scores, top_k=40)


def test_a_tree_too_large_for_the_cache(kernels):
    """Copies of one patch, far enough apart to be decided alike. Whole coordinates make the shifts exact."""
    patch, scores = workloads.scored_boxes("scattered", 2000)
    shifts = torch.arange(27.0)[:, None, None] * torch.tensor([4000, 0, 4000, 0])
    kept = reference.nms(patch.round(), scores, 0.5)
    assert len(kept) < 1990
    found = kernels.nms((patch.round() + shifts).flatten(0, 1), scores.repeat(27), 0.5)
    assert_same(found, (kept[:, None] + 2000 * torch.arange(27)).flatten())
