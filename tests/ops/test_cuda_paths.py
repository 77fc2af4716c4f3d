"""Inputs on both sides of each size at which the CUDA kernels change course. They must hold on any device."""

import pytest
import torch

from benchmarks import workloads
from benchmarks.checks import assert_detections_close, assert_losses_close
from benchmarks.peers import with_backward
from benchmarks.workloads import corners, seeded
from ssd_ext import reference
from tests.ops.cases import FORCES, assert_same, lattice_boxes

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
    priors = lattice_boxes((270_000,), 0, extent=60)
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
