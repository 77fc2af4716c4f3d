"""Translate the settings of a torchvision model into the ops' arguments. Models do so on every call."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator


def match_options(matcher: Any) -> dict[str, Any]:
    """The keywords with which :func:`ssd_ext.match` does what ``matcher`` does."""
    if type(matcher) is Matcher:
        force = "ties" if matcher.allow_low_quality_matches else "none"
    elif type(matcher) is SSDMatcher and not matcher.allow_low_quality_matches:
        force = "argmax"
    else:
        raise TypeError(f"accelerate cannot reproduce a customised proposal_matcher, got {type(matcher).__name__}")
    low, high = matcher.low_threshold, matcher.high_threshold
    return {"threshold": max(low, high), "ignore_threshold": low if low < high else None, "force": force}


def variances(coder: Any) -> tuple[float, float]:
    """The variances with which :func:`ssd_ext.encode` and :func:`ssd_ext.decode` do what ``coder`` does."""
    if type(coder) is not BoxCoder:
        raise TypeError(f"accelerate cannot reproduce a customised box_coder, got {type(coder).__name__}")
    x, y, width, height = coder.weights
    if x != y or width != height:
        raise TypeError(f"accelerate needs box_coder weights of the form (a, a, b, b), got {coder.weights}")
    if not math.isclose(coder.bbox_xform_clip, math.log(1000 / 16)):
        raise TypeError(f"accelerate needs the default box_coder.bbox_xform_clip, got {coder.bbox_xform_clip}")
    return 1 / x, 1 / width


def shared_anchors(generator: Any, anchors: list[Tensor]) -> Tensor:
    """The anchors of any one image. torchvision's generators repeat them; others are checked."""
    known = type(generator) in (AnchorGenerator, DefaultBoxGenerator)
    if not known and not all(torch.equal(other, anchors[0]) for other in anchors[1:]):
        raise TypeError(f"accelerate needs the same anchors for every image, but {type(generator).__name__}'s differ")
    return anchors[0]


def result_dtype(head_output: Tensor) -> torch.dtype:
    """float32 under autocast. Otherwise the model's own type, which RoIAlign needs its boxes to have."""
    if torch.is_autocast_enabled(head_output.device.type):
        return torch.promote_types(head_output.dtype, torch.float32)
    return head_output.dtype
