"""An accelerated model gives the stock model's results."""

import copy
from functools import partial
from operator import attrgetter

import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.models.detection import fcos, retinanet, ssdlite320_mobilenet_v3_large
from torchvision.ops import sigmoid_focal_loss

import ssd_ext
from tests.accelerate.models import FAMILIES, assert_same, batch, build, infer, train_step


def pair(family):
    return ssd_ext.accelerate(build(family)), build(family)


def ops_called(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", [0, 1])
def test_detections(family, seed):
    fast, stock = pair(family)
    images, _ = batch(seed)
    expected = infer(stock, images)
    assert all(len(image["boxes"]) > 5 for image in expected)
    assert_same(infer(fast, images), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("box_counts", [(3, 0, 5), (1,), (0, 0)])
def test_losses_and_gradients(family, box_counts):
    fast, stock = pair(family)
    images, targets = batch(2, box_counts)
    assert_same(train_step(fast, images, targets), train_step(stock, images, targets))


@pytest.mark.parametrize("family", ["ssd", "retinanet", "fcos", "faster_rcnn"])
def test_detections_keep_their_gradient(family):
    gradients = []
    for model in pair(family):
        images = [image.requires_grad_() for image in batch()[0]]
        found = model.eval()(images)
        sum(image["scores"].sum() + image["boxes"].mean() for image in found).backward()
        gradients.append([image.grad for image in images])
    assert gradients[1][0].abs().sum() > 0
    assert_same(*gradients)


def test_real_ssdlite():
    torch.manual_seed(0)
    stock = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    fast = ssd_ext.accelerate(copy.deepcopy(stock))
    images, targets = batch(box_counts=(3, 2))
    assert_same(train_step(fast, images, targets)[0], train_step(stock, images, targets)[0])


@pytest.mark.parametrize(
    ("family", "training", "ops"),
    [
        ("ssd", True, ["match", "multibox_loss"]),
        ("ssd", False, ["detect"]),
        ("retinanet", True, ["match", "focal_loss"]),
        ("fcos", True, ["focal_loss"]),
        ("retinanet", False, ["detect", "nms"]),
        ("fcos", False, ["multiclass_nms"]),
        ("faster_rcnn", True, ["match", "encode", "decode", "nms"]),
        ("faster_rcnn", False, ["decode", "nms"]),
    ],
)
def test_the_ops_do_the_work(family, training, ops):
    model = ssd_ext.accelerate(build(family)).train(training)
    called = ops_called(lambda: model(*batch()))
    assert "torchvision::nms" not in called
    for op in ops:
        assert any(name.startswith("ssd_ext::") and op in name for name in called), op


@pytest.mark.parametrize(
    ("family", "training", "setting", "value"),
    [
        ("ssd", False, "score_thresh", 0.8),
        ("ssd", False, "score_thresh", 1.0),
        ("ssd", False, "nms_thresh", 0.1),
        ("ssd", False, "topk_candidates", 3),
        ("ssd", False, "detections_per_img", 4),
        ("ssd", False, "box_coder.weights", (5.0, 5.0, 4.0, 4.0)),
        ("ssd", True, "box_coder.weights", (5.0, 5.0, 4.0, 4.0)),
        ("ssd", True, "neg_to_pos_ratio", 1.5),
        ("ssd", True, "proposal_matcher.high_threshold", 0.7),
        ("retinanet", False, "score_thresh", 0.6),
        ("retinanet", False, "score_thresh", 1.0),
        ("retinanet", False, "nms_thresh", 0.1),
        ("retinanet", False, "topk_candidates", 3),
        ("retinanet", False, "detections_per_img", 4),
        ("retinanet", True, "proposal_matcher.low_threshold", 0.2),
        ("retinanet", True, "proposal_matcher.low_threshold", 0.6),
        ("mask_rcnn", True, "rpn.proposal_matcher.allow_low_quality_matches", False),
        ("fcos", True, "center_sampling_radius", 0.6),
        ("fcos", False, "score_thresh", 0.7),
        ("fcos", False, "score_thresh", 1.0),
        ("fcos", False, "topk_candidates", 3),
        ("mask_rcnn", False, "rpn.nms_thresh", 0.1),
        ("mask_rcnn", False, "rpn.min_size", 20),
        ("mask_rcnn", False, "rpn.score_thresh", 0.8),
        ("mask_rcnn", False, "rpn.score_thresh", 1.0),
        ("mask_rcnn", True, "rpn.proposal_matcher.high_threshold", 0.4),
        ("mask_rcnn", False, "roi_heads.score_thresh", 1.0),
        ("mask_rcnn", False, "roi_heads.nms_thresh", 0.05),
        ("mask_rcnn", False, "roi_heads.detections_per_img", 2),
        ("mask_rcnn", True, "roi_heads.proposal_matcher.high_threshold", 0.35),
    ],
)
def test_settings_changed_later_are_honoured(family, training, setting, value):
    images, targets = batch()

    def run(model):
        return train_step(model, images, targets)[0] if training else infer(model, images)

    fast, stock = pair(family)
    before = run(fast)
    owner, _, name = setting.rpartition(".")
    for model in (fast, stock):
        setattr(attrgetter(owner)(model) if owner else model, name, value)
    after = run(fast)
    assert_same(after, run(stock))
    with pytest.raises(AssertionError):
        assert_same(after, before)


@pytest.mark.parametrize("positive_fraction", [0.3, 0.4, 0.6, 0.7])
def test_negative_counts_round_as_in_torchvision(positive_fraction):
    fast, stock = pair("ssd")
    fast.neg_to_pos_ratio = stock.neg_to_pos_ratio = (1.0 - positive_fraction) / positive_fraction
    for seed in range(4):
        assert_same(fast(*batch(seed)), stock(*batch(seed)))


@pytest.mark.parametrize("family", ["ssd", "retinanet", "fcos", "mask_rcnn"])
def test_autocast(family):
    fast, stock = pair(family)
    images, targets = batch()
    with torch.autocast("cpu", torch.bfloat16):
        losses, gradients = train_step(fast, images, targets)
        found = infer(fast, images)
    assert sum(losses.values()).item() == pytest.approx(sum(stock(images, targets).values()).item(), rel=0.1)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    for actual, expected in zip(found, infer(stock, images), strict=True):
        assert actual["boxes"].dtype == actual["scores"].dtype == torch.float32
        assert actual["scores"][0].item() == pytest.approx(expected["scores"][0].item(), abs=0.03)


@pytest.mark.parametrize("family", ["ssd", "retinanet", "fcos", "faster_rcnn"])
def test_float64(family):
    fast, stock = (model.double() for model in pair(family))
    images = [image.double() for image in batch()[0]]
    assert_same(infer(fast, images), infer(stock, images))


def test_half_precision_model_gives_half_precision_results():
    model = ssd_ext.accelerate(build("mask_rcnn")).half()
    found = infer(model, [image.half() for image in batch()[0]])[0]
    assert len(found["boxes"]) > 5
    assert found["boxes"].dtype == found["scores"].dtype == torch.float16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda targets: None, "got None"),
        (lambda targets: [*targets[:2], {**targets[2], "boxes": torch.ones(4)}], r"target 2 .* got \(4,\)"),
        (lambda targets: [*targets[:2], {**targets[2], "boxes": torch.ones(5, 4)}], "positive height .* target 2"),
    ],
)
def test_bad_targets_raise_the_stock_error_type(change, message):
    fast, stock = pair("ssd")
    images, targets = batch()
    with pytest.raises(AssertionError):
        stock(images, change(targets))
    with pytest.raises(AssertionError, match=message):
        fast(images, change(targets))


def test_label_zero_is_refused_by_ssd():
    images, targets = batch()
    targets[0]["labels"][0] = 0
    with pytest.raises(ValueError, match="label"):
        ssd_ext.accelerate(build("ssd"))(images, targets)


def test_a_box_that_overlaps_no_anchor_is_not_matched():
    model = ssd_ext.accelerate(build("retinanet"))
    images, targets = batch(box_counts=(0,))
    outside = [{"boxes": torch.tensor([[900.0, 900, 920, 920]]), "labels": torch.tensor([1])}]
    assert_same(model(images, outside), model(images, targets))


@pytest.mark.parametrize("seed", range(3))
def test_fcos_in_a_crowd_of_all_sizes(seed):
    """Boxes compete for anchors with areas that tie or nearly do, on every level. Label -1 is background."""
    fast, stock = pair("fcos")
    for model in (fast, stock):
        model.anchor_generator.sizes = ((4,), (16,))
        model.anchor_generator.cell_anchors[0] /= 2
    generator = torch.Generator().manual_seed(seed)
    images, targets = batch(seed)[0][:2], []
    for _ in images:
        corners, sides = (torch.randint(low, high, (40, 2), generator=generator) for low, high in [(-8, 8), (2, 7)])
        boxes = torch.cat([corners, corners + sides * 4 ** torch.randint(2, (40, 1), generator=generator)], 1) * 4.0
        boxes[:, 2] += torch.rand(40, generator=generator) / 10
        targets.append({"boxes": boxes, "labels": torch.randint(-1, 5, (40,), generator=generator)})
    assert_same(train_step(fast, images, targets), train_step(stock, images, targets))


def doubled(compute_loss):
    return lambda *arguments: tree_map(lambda term: 2 * term, compute_loss(*arguments))


@pytest.mark.parametrize(
    ("family", "owner"),
    [("retinanet", "head"), ("retinanet", "head.classification_head"), ("fcos", "head"), ("fcos", "")],
)
def test_a_loss_of_your_own_is_kept(family, owner):
    fast, stock = build(family), build(family)
    for model in (fast, stock):
        part = model.get_submodule(owner)
        part.__class__ = type("Own", (type(part),), {"compute_loss": doubled(type(part).compute_loss)})
    assert_same(ssd_ext.accelerate(fast)(*batch()), stock(*batch()))


@pytest.mark.parametrize("module", [retinanet, fcos])
def test_a_focal_loss_patched_in_torchvision_is_kept(monkeypatch, module):
    fast, stock = pair(module.__name__.rpartition(".")[2])
    monkeypatch.setattr(module, "sigmoid_focal_loss", partial(sigmoid_focal_loss, gamma=1))
    assert_same(fast(*batch()), stock(*batch()))
