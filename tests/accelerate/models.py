"""Small torchvision detectors of every family, and batches for them."""

import torch
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign

CLASSES = 5
CHANNELS = 32
FAMILIES = ["ssd", "retinanet", "fcos", "faster_rcnn", "mask_rcnn", "keypoint_rcnn"]


class Pyramid(nn.Module):
    """Feature maps at strides 8 and 16."""

    def __init__(self, out_channels=CHANNELS):
        super().__init__()
        self.out_channels = out_channels
        self.fine = nn.Conv2d(3, CHANNELS, 8, stride=8)
        self.coarse = nn.Conv2d(CHANNELS, CHANNELS, 2, stride=2)

    def forward(self, images):
        fine = self.fine(images)
        return {"0": fine, "1": self.coarse(fine)}


def build(family, ssd_class=SSD):
    torch.manual_seed(0)
    # Images keep their own sizes, so each is clipped to other limits.
    sizes = {"min_size": 64, "max_size": 96}
    anchors = AnchorGenerator(((16, 24), (32, 48)), ((0.5, 1.0, 2.0),) * 2)
    if family == "ssd":
        priors = DefaultBoxGenerator([[2], [2, 3]], scales=[0.2, 0.45, 0.8])
        return ssd_class(Pyramid([CHANNELS] * 2), priors, (96, 80), CLASSES, topk_candidates=30, detections_per_img=60)
    if family == "retinanet":
        model = RetinaNet(Pyramid(), CLASSES, anchor_generator=anchors, topk_candidates=50, **sizes)
        return _spread_outputs(model)
    if family == "fcos":
        points = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
        return _spread_outputs(FCOS(Pyramid(), CLASSES, anchor_generator=points, topk_candidates=50, **sizes))

    pool = MultiScaleRoIAlign(["0", "1"], 2, 2)
    options = {
        "rpn_anchor_generator": anchors,
        "rpn_pre_nms_top_n_train": 80,
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 40,
        "box_roi_pool": pool,
        "box_head": TwoMLPHead(CHANNELS * 4, 16),
        "box_predictor": FastRCNNPredictor(16, CLASSES),
        "box_batch_size_per_image": 48,
        "box_bg_iou_thresh": 0.3,
        "box_detections_per_img": 15,
        **sizes,
    }
    if family == "mask_rcnn":
        predictor = MaskRCNNPredictor(CHANNELS, 8, CLASSES)
        model = MaskRCNN(Pyramid(), mask_roi_pool=pool, mask_head=nn.Identity(), mask_predictor=predictor, **options)
    elif family == "keypoint_rcnn":
        predictor = KeypointRCNNPredictor(CHANNELS, 1)
        model = KeypointRCNN(
            Pyramid(), keypoint_roi_pool=pool, keypoint_head=nn.Identity(), keypoint_predictor=predictor, **options
        )
    else:
        model = FasterRCNN(Pyramid(), **options)
    _spread_outputs(model.rpn)
    return model


def _spread_outputs(module):
    """Fresh heads give nearly equal scores, whose order would be decided by rounding."""
    for layer in module.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=1.2 / layer.weight[0].numel() ** 0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


def batch(seed=0, box_counts=(3, 0, 5)):
    generator = torch.Generator().manual_seed(seed)
    images, targets = [], []
    for count, size in zip(box_counts, [(64, 96), (64, 64), (80, 64)], strict=False):
        corners = torch.rand(count, 2, generator=generator) * 30
        boxes = torch.cat([corners, corners + 10 + torch.rand(count, 2, generator=generator) * 24], 1)
        images.append(torch.rand(3, *size, generator=generator))
        targets.append(
            {
                "boxes": boxes,
                "labels": torch.randint(1, CLASSES, (count,), generator=generator),
                "masks": torch.randint(0, 2, (count, *size), generator=generator, dtype=torch.uint8),
                "keypoints": torch.cat([corners + 5, torch.ones(count, 1)], 1)[:, None],
            }
        )
    return images, targets


def train_step(model, images, targets):
    """The losses, and the gradient of their sum."""
    model.train().zero_grad()
    torch.manual_seed(1)  # R-CNN samples its anchors and regions.
    losses = model(images, targets)
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def infer(model, images):
    return model.eval()(images)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
