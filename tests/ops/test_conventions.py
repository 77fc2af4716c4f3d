"""On the CPU, match and the loss refuse two porting mistakes, and nothing that only looks like them."""

import pytest
import torch
from torchvision.ops import box_convert

import ssd_ext
from benchmarks import workloads
from ssd_ext import reference
from tests.ops.cases import ON_RUNNER, UNUSABLE_BOXES, assert_same, floats

pytestmark = pytest.mark.skipif(ON_RUNNER, reason="the CUDA kernels cannot raise without waiting")

PRIORS = workloads.small_priors()
BOXES = workloads.random_targets(3, (1, 4), 2).padded()[0]
CENTRE_FORM = box_convert(PRIORS, "xyxy", "cxcywh")

MISTAKES = {
    "centre_form": (CENTRE_FORM, BOXES, "cxcywh"),
    "centre_form_in_pixels": (CENTRE_FORM * 300, BOXES * 300, "cxcywh"),
    "centre_form_clamped": (CENTRE_FORM.clamp(0, 1).half(), BOXES, "cxcywh"),
    "centre_form_per_image": (CENTRE_FORM.repeat(3, 1, 1), BOXES, "cxcywh"),
    "boxes_in_pixels": (PRIORS, BOXES * 300, "boxes seem to be in pixels"),
    "boxes_in_pixels_from_the_origin": (PRIORS, floats([0, 0, 300, 300]).expand(3, 4, 4), "in pixels"),
    "priors_in_pixels": (PRIORS * 300, BOXES, "boxes seem to be in 0-1"),
    "priors_in_pixels_clipped": ((PRIORS * 300).clamp(0, 300), BOXES, "boxes seem to be in 0-1"),
}

SOUND = {
    "no_boxes": (PRIORS * 300, BOXES * 0),
    "boxes_outside_the_image": (PRIORS, BOXES + 100),
    "one_huge_box_among_others": (PRIORS, torch.cat([floats([-5, -5, 20, 20]).expand(3, 1, 4), BOXES], 1)),
    "one_speck_among_others": (PRIORS * 300, torch.cat([BOXES[:, :1], BOXES * 300], 1)),
    "the_first_pixel": (PRIORS * 300, floats([[[0, 0, 1, 1]]])),
    "specks_elsewhere": (PRIORS * 300, BOXES + 100),
    "cells_of_a_small_grid": (PRIORS * 13, BOXES),
    "centred_on_the_origin": (PRIORS * 2 - 1, BOXES * 2 - 1),
    "padded_with_zeros": (torch.cat([PRIORS, torch.zeros(5000, 4)]), BOXES),
    "padded_with_an_inverted_box": (torch.cat([PRIORS, floats([3, 3, 1, 1]).expand(5000, 4)]), BOXES),
    "mostly_unusable": (torch.cat([PRIORS, UNUSABLE_BOXES.repeat(500, 1)]), BOXES),
    "a_few_priors": (floats([[0, 0, 1, 1], [3, 3, 1, 1], [4, 3, 1, 1]]), floats([[[10, 10, 20, 20]]])),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_porting_mistake_is_named(mistake):
    priors, boxes, hint = MISTAKES[mistake]
    head = workloads.untrained_head(3, PRIORS, 3)[:2]
    labels = torch.ones(boxes.shape[:2], dtype=torch.int64)
    with pytest.raises(ValueError, match=hint):
        ssd_ext.match(priors, list(boxes))
    for matches in (None, reference.match(PRIORS, BOXES)):
        with pytest.raises(ValueError, match=hint):
            ssd_ext.multibox_loss(*head, priors, boxes, labels, matches=matches)


@pytest.mark.parametrize("case", SOUND)
def test_odd_but_sound_input_is_matched(case):
    assert_same(ssd_ext.match(*SOUND[case]), reference.match(*SOUND[case]))
