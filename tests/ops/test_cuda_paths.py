"""Inputs on both sides of each size at which the CUDA kernels change course. They must hold on any device."""

import pytest
import torch

from benchmarks import workloads
from benchmarks.checks import assert_detections_close, assert_losses_close
from benchmarks.peers import with_backward
from benchmarks.workloads import corners, log_uniform, seeded
from ssd_ext import reference
from tests.ops.cases import FORCES, assert_same, lattice_boxes, tied_scores

forces = pytest.mark.parametrize("force", FORCES)
reals = pytest.mark.parametrize("real", [torch.float32, torch.float64])
MORE_THAN_A_GRID_AXIS = 65_540


def assert_exact(kernels, name, *args, **options):
    assert_same(getattr(kernels, name)(*args, **options), getattr(reference, name)(*args, **options))


def assert_detect_close(kernels, *head, **options):
    assert_detections_close(kernels.detect(*head, **options), reference.detect(*head, **options))


def assert_loss_close(kernels, *args):
    assert_losses_close(*(with_backward(module.multibox_loss, *args).run() for module in (kernels, reference)))


def scores_like(shape, seed=0):
    return torch.rand(shape, generator=seeded(seed))


@forces
def test_match_with_several_tiles_to_a_slice(kernels, force):
    priors = lattice_boxes((140_000,), 0, extent=60)
    assert_exact(kernels, "match", priors, lattice_boxes((1, 4), 1, spoiled=0).repeat(1, 2, 1), force=force)


@forces
def test_match_with_more_lists_than_one_launch_takes(kernels, force):
    boxes = [lattice_boxes((image % 4,), image) for image in range(259)]
    assert_exact(kernels, "match", lattice_boxes((40,), 0), boxes, force=force)


@reals
@pytest.mark.parametrize("order", ["identical", "growing", "shrinking", "shuffled"])
def test_match_with_boxes_that_all_want_the_same_priors(kernels, order, real):
    steps = {
        "identical": torch.zeros(150),
        "growing": torch.arange(150),
        "shrinking": torch.arange(150).flip(0),
        "shuffled": torch.randperm(150, generator=seeded(0)),
    }[order]
    boxes = corners(torch.full((150, 2), 0.5), 0.05 + steps[:, None].expand(-1, 2) * 1e-4)
    assert_exact(kernels, "match", workloads.small_priors().to(real), boxes[None])


def test_loss_with_more_lists_than_one_launch_takes(kernels):
    head = workloads.untrained_head(259, workloads.small_priors()[-50:], 3)
    assert_loss_close(kernels, *head, *workloads.random_targets(259, (0, 3), 2))


@pytest.mark.parametrize("store", [torch.clone, workloads.channels_first, torch.Tensor.double, torch.Tensor.half])
@pytest.mark.parametrize("columns", [12, 13, 24, 25, 96, 97, 128, 129, 384, 385, 513, 4100])
def test_rows_around_what_a_lane_holds(kernels, columns, store):
    logits, offsets, priors = workloads.untrained_head(2, workloads.small_priors()[-37:], columns, spread=3)
    assert_loss_close(kernels, store(logits), offsets, priors, *workloads.random_targets(2, (1, 2), columns - 1))
    assert_detect_close(kernels, store(logits), offsets, priors)


@pytest.mark.parametrize(("batch", "prior_count", "columns"), [(3, 8731, 193), (4, 8731, 193), (31, 8729, 13)])
def test_enough_rows_for_a_warp_to_take_several_rounds(kernels, batch, prior_count, columns):
    head = workloads.trained_head(batch, workloads.ssd300_priors()[:prior_count], columns, margin=12)
    assert_loss_close(kernels, *head, *workloads.random_targets(batch, (1, 2), columns - 1).padded())
    assert_detect_close(kernels, *head, max_detections=20)


def test_a_batch_longer_than_a_grid_axis(kernels):
    priors = workloads.small_priors()[-2:]
    logits, offsets, _ = workloads.untrained_head(MORE_THAN_A_GRID_AXIS, priors, 2)
    boxes = priors[torch.arange(len(logits)) % 2, None]
    labels = torch.ones(len(logits), 1, dtype=torch.int64)
    assert_loss_close(kernels, logits, offsets, priors, boxes, labels)
    scores = logits[..., :1] - 0.4  # few images have a candidate
    assert_exact(kernels, "multiclass_nms", priors.expand(len(logits), 2, 4), scores, max_detections=2)


@reals
@pytest.mark.parametrize("count", [1024, 1025, 2048, 2049, 8192, 8193, 16_385])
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
    boxes = torch.cat([boxes, (boxes + side * shift * size)[:1000]])[None]
    scores = torch.linspace(1, 0.5, 3500).reshape(1, -1, 1)
    options = {"top_k": None, "max_detections": 3500, "iou_threshold": threshold}
    expected = reference.multiclass_nms(boxes, scores, **options)
    assert expected.counts > 1100
    assert_same(kernels.multiclass_nms(boxes, scores, **options), expected)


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


def test_a_band_that_takes_two_merges(kernels):
    boxes, scores = lattice_boxes((1, 6000), 0, 1, 0), scores_like((1, 6000, 100)).double()
    options = {"top_k": None, "class_agnostic": True, "score_threshold": 0.96}
    assert_exact(kernels, "multiclass_nms", boxes, scores, **options)
