import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher, SSDMatcher

from benchmarks import workloads
from ssd_ext import reference
from tests.ops import by_the_book
from tests.ops.cases import (
    FORCES,
    UNUSABLE_BOXES,
    assert_same,
    batch_sizes,
    edge_sizes,
    extents,
    floats,
    iou_thresholds,
    lattice_boxes,
    next_after,
    seeds,
)


def spans(*pairs):
    """Boxes of height 1, whose IoU is that of intervals."""
    return floats([[left, 0, right, 1] for left, right in pairs])


@st.composite
def rules(draw):
    low, high = sorted([draw(iou_thresholds), draw(iou_thresholds)])
    return {
        "threshold": high,
        "ignore_threshold": draw(st.sampled_from([None, low])),
        "force": draw(st.sampled_from(FORCES)),
        "force_threshold": draw(st.just(0.0) | iou_thresholds),
    }


@pytest.mark.parametrize(
    ("force", "expected"),
    [
        ("none", [0, -2, -1, -1, -1]),
        ("bipartite", [0, 1, 2, -1, -1]),  # box 1 loses prior 0 and takes its second choice
        ("argmax", [1, -2, 2, -1, -1]),  # box 1 is later, so it takes prior 0
        ("argmax_all", [1, -2, 2, 2, -1]),
        ("ties", [0, -2, 2, 2, -1]),  # box 2 overlaps priors 2 and 3 equally
    ],
)
def test_worked_example(ops, force, expected):
    priors = spans((0, 10), (0, 20), (30, 40), (40, 50), (60, 70))
    boxes = spans((0, 9), (0, 4), (39, 41), (80, 90))  # the last overlaps nothing
    assert ops.match(priors, [boxes], ignore_threshold=0.4, force=force).tolist() == [expected]


@pytest.mark.parametrize(
    ("force", "floor", "expected"),
    [
        ("bipartite", 0.2, [0, 1, -1]),  # box 1's second choice has an IoU of 0.2 exactly
        ("bipartite", next_after(0.2, 1), [0, -1, -1]),
        ("argmax", 0.4, [1, -1, -1]),
        ("argmax_all", 0.1, [1, -1, 2]),
        ("argmax_all", 0.41, [0, -1, -1]),  # box 1 is below the floor, so it takes nothing from box 0
        ("ties", 0.11, [0, -1, -1]),
    ],
)
def test_worked_example_of_a_floor(ops, force, floor, expected):
    priors, boxes = spans((0, 10), (0, 20), (30, 40)), spans((0, 9), (0, 4), (30, 31))
    assert ops.match(priors, [boxes], force=force, force_threshold=floor).tolist() == [expected]


def test_worked_example_of_ignore_regions(ops):
    priors = spans((0, 10), (10, 20), (20, 30), (30, 40), (40, 50), (50, 60))
    boxes = [spans((0, 9), (10, 11)), spans((0, 0))]
    # Priors 0 and 1 are matched, 2 is inside, 3 is half inside, 4 is covered only by two regions, and 5 mostly by one.
    regions = spans((0, 35), (40, 45), (45, 56))
    expected = [[0, 1, -2, -1, -1, -2], [-2, -2, -2, -1, -1, -2]]
    assert ops.match(priors, boxes, ignore_regions=[regions, regions]).tolist() == expected
    assert ops.match(priors, boxes, ignore_regions=regions.expand(2, 3, 4)).tolist() == expected
    assert ops.match(priors, boxes, ignore_regions=[torch.tensor([]), regions]).tolist()[0] == [0, 1, -1, -1, -1, -1]


def test_worked_example_of_priors_per_image(ops):
    priors = torch.stack([spans((0, 10), (20, 30)), spans((20, 30), (0, 0))])
    assert ops.match(priors, [spans((20, 29))] * 2).tolist() == [[-1, 0], [0, -1]]


def test_thresholds_are_inclusive_and_rounded_to_float32(ops):
    def result(**options):
        return ops.match(spans((0, 10)), [spans((0, 7))], force="none", **options).item()

    assert result(threshold=0.7) == 0  # float32(0.7) is below the double
    assert result(threshold=next_after(0.7, 1)) == -1
    assert result(threshold=0.9, ignore_threshold=0.7) == -2
    assert result(threshold=0.9, ignore_threshold=next_after(0.7, 1)) == -1


@pytest.mark.parametrize("force", FORCES)
def test_unusable_boxes_and_priors_never_match(ops, force):
    priors = torch.cat([floats([[0, 0, 4, 4]]), UNUSABLE_BOXES])
    boxes = [UNUSABLE_BOXES, torch.cat([UNUSABLE_BOXES, floats([[8, 8, 9, 9]])]), torch.zeros(0, 4)]
    nothing = [-1] * 11
    assert ops.match(priors, boxes, threshold=0, force=force).tolist() == [nothing, [10, *nothing[1:]], nothing]
    assert ops.match(priors, boxes, ignore_threshold=0, force=force).tolist() == [nothing, [-2, *nothing[1:]], nothing]


def test_bipartite_gives_each_copy_of_a_box_a_prior(ops):
    priors = spans(*((0, 100 + i) for i in range(80)))
    assert ops.match(priors, [spans((0, 10)).repeat(70, 1)]).tolist() == [[*range(70), *[-1] * 10]]
    assert ops.match(priors[:5], [spans((0, 10)).repeat(70, 1)]).tolist() == [[*range(5)]]


def test_agrees_with_torchvision(ops):
    priors, boxes = workloads.ssd300_priors(), workloads.random_targets(2, (5, 20), 20).boxes
    overlaps = [torchvision.ops.box_iou(image, priors) for image in boxes]
    for matcher, options in [
        (SSDMatcher(0.5), {"force": "argmax"}),
        (
            Matcher(0.7, 0.3, allow_low_quality_matches=True),
            {"threshold": 0.7, "ignore_threshold": 0.3, "force": "ties"},
        ),
        (Matcher(0.5, 0.5), {"force": "none"}),
    ]:
        assert_same(ops.match(priors, boxes, **options), torch.stack([matcher(iou) for iou in overlaps]))


@given(prior_count=edge_sizes(33), box_count=edge_sizes(9), extent=extents, options=rules(), seed=seeds)
def test_follows_the_definition(ops, prior_count, box_count, extent, options, seed):
    priors, boxes = lattice_boxes((prior_count,), seed, extent), lattice_boxes((box_count,), seed + 1, extent)
    regions = lattice_boxes((seed % 3,), seed + 2, extent)
    expected = by_the_book.match(priors, boxes, **options, ignore_regions=regions)
    assert ops.match(priors, [boxes], **options, ignore_regions=[regions]).tolist() == [expected]


@given(batch=batch_sizes, priors=edge_sizes(1025), boxes=edge_sizes(129), extent=extents, options=rules(), seed=seeds)
def test_equals_twin_on_ties(kernels, batch, priors, boxes, extent, options, seed):
    priors, boxes = lattice_boxes((priors,), seed, extent), lattice_boxes((batch, boxes), seed + 1, extent)
    assert_same(kernels.match(priors, boxes, **options), reference.match(priors, boxes, **options))


@given(batch=batch_sizes, priors=edge_sizes(257), regions=edge_sizes(65), extent=extents, options=rules(), seed=seeds)
def test_a_batch_with_its_own_priors_and_regions_equals_its_images(ops, batch, priors, regions, extent, options, seed):
    priors, boxes = lattice_boxes((batch, priors), seed, extent), lattice_boxes((batch, 5), seed + 1, extent)
    regions = [lattice_boxes((regions // (1 + image),), seed + 2 + image, extent) for image in range(batch)]
    actual = ops.match(priors, boxes, ignore_regions=regions, **options)
    assert actual.shape == priors.shape[:2]
    for image, own in enumerate(actual):
        assert_same(own, reference.match(priors[image], [boxes[image]], ignore_regions=[regions[image]], **options)[0])


def alike_boxes(count, spread):
    return floats([0.3, 0.3, 0.7, 0.7]) + spread * torch.rand(count, 4, generator=workloads.seeded(0))


def ssd_scene(counts, sides, seed=0):
    return workloads.ssd300_priors(), workloads.random_targets(2, counts, 1, sides, seed).boxes


def split_scene(kind):
    priors, boxes = workloads.BOX_KINDS[kind](2150, 0).split([2000, 150])
    return priors, [boxes]


SCENES = {
    "few": lambda: ssd_scene((0, 8), (0.05, 1)),
    "tiny": lambda: ssd_scene((30, 60), (0.002, 0.05)),  # inside many priors at once, so IoUs tie up to rounding
    "shuffled": lambda: (
        workloads.ssd300_priors()[torch.randperm(8732, generator=workloads.seeded(0))],
        ssd_scene((10, 20), (0.02, 1))[1],
    ),
    "far_from_origin": lambda: (
        workloads.small_priors() * 300 - 1e6,
        [b * 300 - 1e6 for b in ssd_scene((9, 40), (0.02, 1))[1]],
    ),
    "large": lambda: (workloads.small_priors(), ssd_scene((300, 300), (0.5, 0.9))[1][:1]),
    "alike": lambda: (workloads.small_priors(), [alike_boxes(150, 1e-3), alike_boxes(40, 1e-7)]),
    "more_boxes_than_priors": lambda: (workloads.small_priors()[-300:], ssd_scene((1100, 1100), (0.05, 1))[1][:1]),
    **{kind: lambda kind=kind: split_scene(kind) for kind in ("clustered", "scattered", "mixed")},
}


@pytest.mark.parametrize("force", FORCES)
@pytest.mark.parametrize("scene", SCENES)
def test_equals_twin_on_large_scenes(kernels, scene, force):
    priors, boxes = SCENES[scene]()
    for options in [{}, {"threshold": 0.7, "ignore_threshold": 0.1, "force_threshold": 0.15}]:
        assert_same(
            kernels.match(priors, boxes, force=force, **options), reference.match(priors, boxes, force=force, **options)
        )


@pytest.mark.parametrize("batch", [130, 1500, 3000])
@pytest.mark.parametrize("force", ["bipartite", "argmax_all"])
def test_equals_twin_on_long_batches(kernels, batch, force):
    """On CUDA, a lane takes 1, 2 and 4 priors at these sizes, and listed regions need several launches."""
    priors, boxes, regions = lattice_boxes((100,), 0), lattice_boxes((batch, 4), 1), lattice_boxes((batch, 2), 2)
    options = {"force": force, "ignore_regions": list(regions) if batch == 130 else regions}
    assert_same(kernels.match(priors, boxes, **options), reference.match(priors, boxes, **options))


def test_overlaps_that_only_float64_tells_apart(ops):
    priors = spans((0, 10), (0, 20)).double()
    boxes = torch.tensor([[[0, 0, 4, 1], [0, 0, 4 + 1e-12, 1]]], dtype=torch.float64)
    assert ops.match(priors, boxes).tolist() == [[1, 0]]


def test_thresholds_taken_from_real_overlaps(kernels):
    """``inter >= t * union`` in place of the division would fail here."""
    priors, boxes = workloads.small_priors(), workloads.random_targets(1, (10, 10), 1).boxes
    best = reference.box_iou(boxes[0], priors).amax(0)
    for overlap in best[best > 0.2][::5].tolist():
        for threshold in (overlap, next_after(overlap, 1)):
            assert_same(kernels.match(priors, boxes, threshold=threshold, force="none")[0] >= 0, best >= threshold)


def test_lists_tuples_and_padding_agree(ops):
    priors, targets = workloads.small_priors(), workloads.random_targets(9, (0, 3), 1)
    expected = ops.match(priors, targets.padded()[0])
    assert_same(ops.match(priors, targets.boxes), expected)
    assert_same(ops.match(priors, tuple(targets.boxes)), expected)
    assert_same(ops.match(priors, []), expected[:0])


@pytest.mark.parametrize(
    ("quoted", "options"),
    [
        ("1.5", {"force_threshold": 1.5}),
        ("ignore_regions has 3 images", {"ignore_regions": torch.zeros(3, 1, 4)}),
        (r"ignore_regions must have shape \[B, G, 4\]", {"ignore_regions": torch.zeros(2, 4)}),
        (r"ignore_regions\[1\]", {"ignore_regions": [torch.zeros(1, 4), torch.zeros(1, 5)]}),
    ],
)
def test_bad_options_are_refused(kernels, quoted, options):
    with pytest.raises(ValueError, match=quoted):
        kernels.match(spans((0, 1)), torch.zeros(2, 1, 4), **options)


def test_priors_for_another_number_of_images_are_refused(kernels):
    with pytest.raises(ValueError, match=r"\[3, 5, 4\]"):
        kernels.match(torch.zeros(3, 5, 4), torch.zeros(2, 1, 4))


def test_priors_changed_in_place_are_seen(kernels):
    priors, boxes = workloads.small_priors(), workloads.random_targets(1, (5, 5), 1).boxes
    kernels.match(priors, boxes)
    priors.numpy()[:] *= 0.5  # behind torch's version counter
    assert_same(kernels.match(priors, boxes), reference.match(priors, boxes))


@pytest.mark.parametrize("force", FORCES)
def test_threads_that_share_one_image_agree_on_ties(kernels, set_threads, force):
    priors, boxes = lattice_boxes((70_000,), 0, extent=150), lattice_boxes((1, 60), 1, extent=150)
    set_threads(3)
    assert_same(kernels.match(priors, boxes, force=force), reference.match(priors, boxes, force=force))
