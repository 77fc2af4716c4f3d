import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks import workloads
from benchmarks.peers.with_torchvision import ssd_loss
from ssd_ext import reference
from tests.ops.cases import INF, NAN, ON_RUNNER, assert_same, batch_sizes, edge_sizes, floats, lattice_boxes, seeds


def scene(columns=5, batch=2, kind="untrained", priors=None):
    priors = workloads.small_priors() if priors is None else priors
    logits, offsets, _ = workloads.HEAD_KINDS[kind](batch, priors, columns)
    return [logits, offsets, priors, *workloads.random_targets(batch, (1, 6), columns - 1).padded()]


def with_gradients(loss_function, logits, offsets, *targets, weights=(1, 1), **options):
    leaves = [logits.detach().requires_grad_(), offsets.detach().requires_grad_()]
    classification, localization = loss_function(*leaves, *targets, **options)
    total = weights[0] * classification + weights[1] * localization
    gradients = torch.autograd.grad(total, leaves, 1 + torch.arange(total.numel()).reshape(total.shape))
    return classification.detach(), localization.detach(), *gradients


def assert_equals_twin(kernels, *args, **options):
    actual, expected = (with_gradients(module.multibox_loss, *args, **options) for module in (kernels, reference))
    assert_close(actual[:2], expected[:2], rtol=1e-5, atol=1e-6)
    for ours, theirs in zip(actual[2:], expected[2:], strict=True):
        assert_close(ours, theirs, rtol=max(1e-4, 2 * torch.finfo(ours.dtype).eps), atol=1e-6)


def test_worked_example(ops):
    priors = floats([[0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1]])
    logits = floats([[[1, 1, 2], [2, 1, 1], [1, 4, 3]]]).log()  # the last prior is the harder negative
    offsets = floats([[[0.5, -3, 0, 0], [9, 9, 9, 9], [9, 9, 9, 9]]])
    result = with_gradients(ops.multibox_loss, logits, offsets, priors, [priors[:1]], [torch.tensor([2])], ratio=1)
    assert_close(result[0], floats(math.log(2) + math.log(8)))
    assert_close(result[1], floats(0.125 + 2.5))
    assert_close(result[2], floats([[[1 / 4, 1 / 4, -1 / 2], [0, 0, 0], [-7 / 8, 4 / 8, 3 / 8]]]))
    assert_close(result[3], floats([[[0.5, -1, 0, 0], [0] * 4, [0] * 4]]))


def three_images():
    """With 1, 2 and no positives. Every row has the probabilities 1/2, 1/4, 1/4, and every offset is wrong by 1/2."""
    priors = floats([[0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1]])
    boxes, labels = [priors[:1], priors[:2], priors[:0]], [torch.tensor(own).long() for own in ([2], [1, 1], [])]
    return floats([2, 1, 1]).log().expand(3, 3, 3), torch.full((3, 3, 4), 0.5), priors, boxes, labels


@pytest.mark.parametrize(
    ("options", "bits", "localization"),
    [
        # Each image gets one negative, which costs 1 bit. A positive costs 2 bits, and 4 x 1/8 for its offsets.
        ({"reduction": "none"}, [3, 5, 1], [0.5, 1, 0]),
        ({"reduction": "batch"}, 9 / 3, 1.5 / 3),
        ({"reduction": "image"}, (3 / 1 + 5 / 2 + 0) / 3, (0.5 / 1 + 1 / 2 + 0) / 3),
        ({"reduction": "none", "class_weights": floats([0.5, 1, 3])}, [6.5, 4.5, 0.5], [0.5, 1, 0]),
        # Smoothing trades 0.3 of a row's loss for 0.1 x (1 + 2 + 2) bits.
        ({"reduction": "none", "label_smoothing": 0.3}, [3.1, 5, 1.2], [0.5, 1, 0]),
        ({"beta": 0.25}, 3, 4 * 0.375),
        ({"beta": 2}, 3, 4 / 16),
        ({"beta": 0}, 3, 4 * 0.5),
    ],
)
def test_worked_example_of_the_options(ops, options, bits, localization):
    loss = ops.multibox_loss(*three_images(), ratio=0, min_negatives=1, **options)
    assert_close(tuple(loss), (floats(bits) * math.log(2), floats(localization)))


@pytest.mark.parametrize("smoothing", [0, 0.2, 1])
@pytest.mark.parametrize("columns", [2, 21, 130])
def test_weights_and_smoothing_follow_cross_entropy_on_the_plainly_mined_priors(ops, columns, smoothing):
    logits, offsets, priors, boxes, labels = scene(columns)
    weights = torch.rand(columns, generator=workloads.seeded(0))
    matches = reference.match(priors, boxes)
    target = torch.where(matches >= 0, labels.gather(1, matches.clamp(min=0)), 0)
    chosen = (matches >= 0) | reference.mine_hard_negatives(-logits.log_softmax(2)[..., 0], matches)
    leaf = logits.clone().requires_grad_()
    expected = F.cross_entropy(leaf[chosen], target[chosen], weights, reduction="sum", label_smoothing=smoothing)
    expected = expected / (matches >= 0).sum()
    options = {"class_weights": weights, "label_smoothing": smoothing}
    actual = with_gradients(ops.multibox_loss, logits, offsets, priors, boxes, labels, **options)
    assert_close((actual[0], actual[2]), (expected, *torch.autograd.grad(expected, leaf)))


def test_l1_has_no_slope_where_there_is_no_error(ops):
    logits, offsets, *rest = three_images()
    assert not with_gradients(ops.multibox_loss, logits, 0 * offsets, *rest, beta=0)[3].any()


def test_nan_stays_in_its_image_unless_the_loss_is_reduced(ops):
    logits, *rest = three_images()
    logits = logits.clone()
    logits[2, 1, 1] = NAN  # in the image without positives
    classification, _, gradient, _ = with_gradients(ops.multibox_loss, logits, *rest, reduction="none")
    assert classification.isnan().tolist() == gradient.isnan().flatten(1).any(1).tolist() == [False, False, True]
    assert ops.multibox_loss(logits, *rest, reduction="image").classification.isnan()


@pytest.mark.parametrize(
    ("quoted", "options"),
    [
        ("'mean'", {"reduction": "mean"}),
        (r"\[3\].*got \[2\]", {"class_weights": torch.ones(2)}),
        ("1.5", {"label_smoothing": 1.5}),
        ("-1", {"beta": -1}),
        ("nan", {"beta": NAN}),
    ],
)
def test_bad_options_are_refused(kernels, quoted, options):
    with pytest.raises(ValueError, match=quoted):
        kernels.multibox_loss(*three_images(), **options)


def test_agrees_with_torchvision(ops):
    logits, offsets, priors, _, _ = scene(21)
    targets = workloads.random_targets(2, (1, 6), 20)
    matches = ops.match(priors, targets.boxes, force="argmax")
    expected = with_gradients(ssd_loss, logits, offsets, priors, *targets)
    assert_close(with_gradients(ops.multibox_loss, logits, offsets, priors, *targets, matches=matches), expected)


@pytest.mark.parametrize("kind", ["trained", "untrained"])
@pytest.mark.parametrize("columns", [2, 3, 4, 5, 8, 9, 16, 17, 21, 32, 33, 81, 129, 1200])
def test_equals_twin_at_any_width(kernels, kind, columns):
    assert_equals_twin(kernels, *scene(columns, 1 if columns > 100 else 2, kind), weights=(0.5, -3))


def test_equals_twin_on_ssd300(kernels):
    assert_equals_twin(kernels, *scene(21, 3, priors=workloads.ssd300_priors()))


@given(
    batch=batch_sizes,
    prior_count=edge_sizes(257),
    box_count=edge_sizes(17),
    columns=st.integers(2, 19),
    options=st.fixed_dictionaries(
        {
            "ratio": st.sampled_from([3, 0.4, 0]),
            "min_negatives": st.sampled_from([0, 5, 1000]),
            "variances": st.sampled_from([(0.1, 0.2), (1, 0.5)]),
            "reduction": st.sampled_from(["batch", "image", "none"]),
            "label_smoothing": st.sampled_from([0, 0.1]),
            "beta": st.sampled_from([1, 0.11, 0]),
        }
    ),
    own_matches=st.booleans(),
    seed=seeds,
)
def test_equals_twin_on_awkward_targets(kernels, batch, prior_count, box_count, columns, options, own_matches, seed):
    priors, boxes = lattice_boxes((prior_count,), seed), lattice_boxes((batch, box_count), seed + 1)
    labels = torch.randint(1, columns, (batch, box_count), generator=workloads.seeded(seed))
    matches = reference.match(priors, boxes, ignore_threshold=0.1, force="ties") if own_matches else None
    head = workloads.untrained_head(batch, priors, columns, seed, spread=1)
    weights = torch.rand(columns, generator=workloads.seeded(seed)) if seed % 2 else None
    assert_equals_twin(kernels, *head, boxes, labels, matches=matches, class_weights=weights, **options)


def test_priors_per_image_equal_the_images_one_by_one(ops):
    logits, offsets, priors, boxes, labels = scene()
    args = logits, offsets, torch.stack([priors, priors.flip(0) * 0.9]), boxes, labels
    together = with_gradients(ops.multibox_loss, *args, reduction="none")
    for image in range(2):
        own = [tensor[image : image + 1] for tensor in args]
        own[2] = own[2][0]
        alone = with_gradients(ops.multibox_loss, *own, reduction="none")
        assert_close([part[image] for part in together[:2]], [part[0] for part in alone[:2]])
        assert_close([part[image] for part in together[2:]], [(1 + image) * part[0] for part in alone[2:]])


@pytest.mark.parametrize(("shift", "scale"), [(1000, 1), (-1000, 1), (0, 1000)])
def test_large_logits_do_not_overflow(kernels, shift, scale):
    logits, *rest = scene()
    logits = logits.double() * scale + shift
    actual, exact = (
        kernels.multibox_loss(logits.float(), *rest),
        reference.multibox_loss(logits.float().double(), *rest),
    )
    assert_close(actual.classification.double(), exact.classification, rtol=1e-4, atol=0)


def test_equal_losses_are_mined_from_the_lowest_priors(kernels):
    logits, *rest = scene()
    assert_equals_twin(kernels, logits[:1, :1].expand_as(logits).contiguous(), *rest)


def test_masked_columns_are_harmless(kernels):
    logits, *rest = scene()
    assert_equals_twin(kernels, torch.cat([logits, torch.full_like(logits, -INF)], 2), *rest)


def test_images_without_objects(ops):
    logits, offsets, priors, _, _ = scene()
    empty = [torch.zeros(0, 4)] * 2, [torch.zeros(0, dtype=torch.int64)] * 2
    assert not any(part.any() for part in with_gradients(ops.multibox_loss, logits, offsets, priors, *empty))
    loss = ops.multibox_loss(torch.zeros_like(logits), offsets, priors, *empty, min_negatives=7)
    assert_close(loss.classification, floats(14 * math.log(5)))
    assert loss.localization == 0


def test_lists_equal_padding_whose_labels_are_not_read(ops):
    head, targets = scene(batch=6)[:3], workloads.random_targets(6, (0, 4), 4)
    boxes, labels = targets.padded()
    assert_same(
        with_gradients(ops.multibox_loss, *head, boxes, labels.masked_fill(labels == 0, -(2**40))),
        with_gradients(ops.multibox_loss, *head, *targets),
    )


@pytest.mark.parametrize("role", [0, -1, -2], ids=["positive", "background", "ignored"])
@pytest.mark.parametrize("columns", [2, 21, 81])
@pytest.mark.parametrize("column", [0, -1])
def test_a_nan_logit_in_any_row_reaches_the_loss_and_the_gradient(ops, role, columns, column):
    logits, offsets, priors, boxes, labels = scene(columns, priors=workloads.small_priors()[-100:])
    matches = reference.match(priors, boxes)
    matches[1, 99], logits[1, 99, column] = role, NAN
    result = with_gradients(ops.multibox_loss, logits, offsets, priors, boxes, labels, matches=matches, ratio=0)
    assert result[0].isnan()
    assert result[2].isnan().any()


def test_nan_offsets_count_only_on_positives(ops):
    logits, offsets, priors, boxes, labels = scene()
    positive = (reference.match(priors, boxes) >= 0)[..., None]
    clean, outside, inside = (
        with_gradients(ops.multibox_loss, logits, variant, priors, boxes, labels)
        for variant in (offsets, offsets.masked_fill(~positive, NAN), offsets.masked_fill(positive, NAN))
    )
    assert_same(outside, clean)
    assert inside[1].isnan()
    assert inside[3].isnan().any()


def assert_refused(ops, quoted, *args, **options):
    """The CPU kernels raise. Elsewhere that would need a wait, so the loss is NaN."""
    if ops.module is not reference and ops.device.type == "cpu" and not ON_RUNNER:
        with pytest.raises((ValueError, IndexError), match=quoted):
            ops.multibox_loss(*args, **options)
    else:
        result = with_gradients(ops.multibox_loss, *args, **options)
        assert (result[0] + result[1]).isnan()
        assert result[2].isnan().any() or result[3].isnan().any()


@pytest.mark.parametrize("label", [0, -3, 5, 2**32 + 1])
def test_a_label_out_of_range_is_refused(ops, label):
    *rest, labels = scene()
    labels[1, 0] = label
    assert_refused(ops, str(label), *rest, labels)


@pytest.mark.parametrize("index", [1, 2, 77, 2**32])
def test_a_match_to_no_usable_box_is_refused(ops, index):
    logits, offsets, priors, _, _ = scene()
    boxes, labels = floats([[[0, 0, 1, 1], [0, 0, 0, 0]]] * 2), torch.ones(2, 2, dtype=torch.int64)
    matches = torch.full((2, len(priors)), -1)
    matches[0, 9] = index
    assert_refused(ops, str(index), logits, offsets, priors, boxes, labels, matches=matches)


def test_gradcheck(ops):
    logits, offsets, *rest = scene(3, priors=workloads.small_priors()[-8:])
    leaves = logits.double().requires_grad_(), offsets.double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *pair: tuple(ops.multibox_loss(*pair, *rest, ratio=1)), leaves, fast_mode=True
    )


@pytest.mark.parametrize("term", [0, 1])
def test_one_term_and_one_gradient_at_a_time(ops, term):
    args = scene()
    expected = with_gradients(ops.multibox_loss, *args)[2 + term]
    leaf = args[term].requires_grad_()
    loss = ops.multibox_loss(*args)[term]
    loss.backward(retain_graph=True)
    loss.backward()
    assert_same(leaf.grad, 2 * expected)


@pytest.mark.skipif(ON_RUNNER, reason="too large for the PTX runner")
def test_large_gradients_owe_nothing_to_earlier_ones(kernels):
    """At this size the CPU op reuses a gradient's memory once nothing refers to it."""
    args = scene(1000, 1, priors=workloads.ssd300_priors())
    expected = with_gradients(kernels.multibox_loss, *args)[2].clone()
    view = with_gradients(kernels.multibox_loss, *args)[2][0].numpy()  # outlives its tensor
    with_gradients(kernels.multibox_loss, *args, weights=(2, 2))[2].fill_(NAN)
    assert torch.equal(with_gradients(kernels.multibox_loss, *args)[2], expected)
    assert torch.equal(torch.from_numpy(view), expected[0])
