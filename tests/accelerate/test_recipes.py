"""The recipes work as docs/integration.md prints them."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert, box_iou

import ssd_ext
from benchmarks.recipes import recipe, yolo_loop, yolo_output
from tests.accelerate.models import CLASSES, assert_same, batch, build, infer


def random_head(images=3, count=400):
    torch.manual_seed(0)
    priors = torch.cat([torch.rand(count, 2) * 0.4 + 0.3, torch.rand(count, 2) * 0.2 + 0.1], 1)  # centre and size
    return torch.randn(images, count, 4) * 0.3, torch.randn(images, count, CLASSES), priors


def test_one_line():
    model = recipe("torchvision: one line").model
    assert model.postprocess_detections.__module__.startswith("ssd_ext")
    assert infer(model, batch()[0][:1])[0]["boxes"].shape == (300, 4)


def test_multibox_loss_and_detect():
    """torchvision's SSD methods stand in for the hand-written layers."""
    replacement, stock = recipe("Replace `MultiBoxLoss` and `Detect`"), build("ssd")
    loc, conf, priors = random_head()
    anchors = [box_convert(priors, "cxcywh", "xyxy")] * 3
    outputs = {"bbox_regression": loc, "cls_logits": conf}
    targets = [{**target, "boxes": target["boxes"] / 64} for target in batch(box_counts=(3, 1, 5))[1]]
    rows = [torch.cat([target["boxes"], target["labels"][:, None] - 1], 1) for target in targets]

    matches = [stock.proposal_matcher(box_iou(target["boxes"], anchors[0])) for target in targets]
    expected = stock.compute_loss(targets, outputs, anchors, matches)
    assert_same(replacement.multibox_loss(loc, conf, priors, rows), tuple(expected.values()))
    stock.topk_candidates, stock.detections_per_img = 200, 10**6
    expected = stock.postprocess_detections(outputs, anchors, [(1, 1)] * 3)
    assert len(expected[0]["boxes"]) > 200
    assert_same(replacement.detect(loc, conf, priors), expected)


@pytest.mark.parametrize("score_threshold", [0.25, 0.001])
def test_yolo(score_threshold):
    output = yolo_output(2, points=2100)
    expected = yolo_loop(output, score_threshold)
    assert all(len(image["boxes"]) >= 10 for image in expected)
    assert_same(recipe("YOLO-style output").postprocess(output, score_threshold).to_list(), expected)


def test_carry():
    loc, conf, priors = random_head()
    boxes = ssd_ext.decode(loc, box_convert(priors, "cxcywh", "xyxy"))
    conf[1] = 0  # an image without detections
    found = ssd_ext.multiclass_nms(boxes, conf, score_threshold=2)
    carried = recipe("Carry masks or landmarks along").carry(found, boxes.unflatten(2, (2, 2)))
    assert [len(corners) > 0 for corners in carried] == [True, False, True]
    assert_same([corners.flatten(1) for corners in carried], [image["boxes"] for image in found.to_list()])


class RecordedOps(TorchDispatchMode):
    """A CUDA graph's contract on the CPU: replay runs the same ops on the same buffers, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), f"{op} would wait"
        self.calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        for op, args, kwargs, outputs in self.calls:
            for output, fresh in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
                if output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


def test_cuda_graph(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        stand_ins = {"Stream": Mock, "current_stream": Mock, "stream": nullcontext, "CUDAGraph": RecordedOps}
        for name, value in {**stand_ins, "graph": lambda graph, stream: graph}.items():
            monkeypatch.setattr(torch.cuda, name, value)
    priors = (box_convert(random_head(count=64)[2], "cxcywh", "xyxy") * 32).to(device)
    layer = nn.Conv2d(3, CLASSES + 4, 4, stride=4).to(device).requires_grad_(False)

    def network(images):
        return layer(images).flatten(2).mT.split([CLASSES, 4], 2)

    example, *batches = torch.randn(3, 2, 3, 32, 32, device=device)
    replay = recipe("Capture the network and `detect` in one CUDA graph").capture(network, priors, example)
    for images in batches:
        expected = ssd_ext.detect(*network(images), priors, image_size=(32, 32))
        assert expected.counts.min() > 0
        assert_same(replay(images), expected)
