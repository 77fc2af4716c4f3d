"""torchvision's detectors before and after ``accelerate``, and the YOLO recipe against the usual loop.

Run ``python -m benchmarks.accelerate [NAME...]`` from the checkout. It prints a Markdown table of times and of the
most memory that a call adds. The models are
untrained, since no weights are downloaded.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision import models, ops

import ssd_ext
from benchmarks.measuring import waiting, with_peak_bytes
from benchmarks.recipes import recipe, yolo_loop, yolo_output
from ssd_ext import recycling

Row = tuple[str, Callable[[], Any], Callable[[], Any]]  # what is timed, before and after

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEIGHT, WIDTH, BOXES = 480, 640, 7  # COCO's averages
_RCNN_SCORES = ("roi_heads.box_predictor.cls_score", 1.0)
# torchvision's builder, and the score layer with the spread of logits that lets some candidates pass its threshold.
MODELS = {
    "ssdlite320": ("ssdlite320_mobilenet_v3_large", None),
    "ssd300": ("ssd300_vgg16", None),
    "retinanet": ("retinanet_resnet50_fpn", ("head.classification_head.cls_logits", 0.5)),
    "fcos": ("fcos_resnet50_fpn", ("head.classification_head.cls_logits", 0.6)),
    "faster_rcnn_mobilenet": ("fasterrcnn_mobilenet_v3_large_fpn", _RCNN_SCORES),
    "faster_rcnn": ("fasterrcnn_resnet50_fpn", _RCNN_SCORES),
    "mask_rcnn": ("maskrcnn_resnet50_fpn", _RCNN_SCORES),
}


def make_batch(size: int) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    with torch.device(DEVICE):
        corners, sides = torch.rand(size, BOXES, 2) * 260, 20 + torch.rand(size, BOXES, 2) * 200
        labels, masks = torch.randint(1, 91, (BOXES,)), torch.ones(BOXES, HEIGHT, WIDTH, dtype=torch.uint8)
        targets = [{"boxes": b, "labels": labels, "masks": masks} for b in torch.cat([corners, corners + sides], 2)]
        return list(torch.rand(size, 3, HEIGHT, WIDTH)), targets


@torch.no_grad()
def make_model(name: str, images: list[Tensor]) -> nn.Module:
    builder, scores = MODELS[name]
    size = {} if scores is None else {"min_size": HEIGHT}
    model = models.get_model(builder, weights=None, weights_backbone=None, **size).to(DEVICE).eval()
    if scores is not None:
        # Without real statistics a deep backbone's output explodes, and every score saturates.
        for layer in model.backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train().momentum = 1
        layer, outputs = model.get_submodule(scores[0]), []
        with layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output)):
            model(images)
        layer.weight *= scores[1] / outputs[0].std()
    return model.eval()


def spy(owner: Any, name: str) -> Any:
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def stage_rows(stock: nn.Module, fast: nn.Module, run: Callable, stages: dict[str, str]) -> list[Row]:
    """Run the stock model once, and give the named methods of both models the arguments that they got in it."""
    spies = {title: spy(attrgetter(path.rpartition(".")[0])(stock) if "." in path else stock, path.split(".")[-1])
             for title, path in stages.items()}  # fmt: skip
    calls = {title: patch.start() for title, patch in spies.items()}
    with mock.patch.object(ops.boxes, "batched_nms", wraps=ops.batched_nms) as nms:
        run(stock)
    mock.patch.stopall()
    rows: list[Row] = [
        (title, *(partial(attrgetter(path)(model), *calls[title].call_args.args) for model in (stock, fast)))
        for title, path in stages.items()
    ]
    if not stock.training and not isinstance(stock, models.detection.ssd.SSD):
        for call in nms.call_args_list:
            title = f"NMS alone, {len(call.args[0]):,} boxes"
            rows.append((title, partial(ops.batched_nms, *call.args), partial(ssd_ext.batched_nms, *call.args)))
    return rows


def criterion_row(stock: nn.Module, fast: nn.Module, targets: list, outputs: dict, anchors: list, *rest: Any) -> Row:
    """All between the heads' outputs and their gradients. SSD matches before ``compute_loss``, the others inside it."""
    outputs = {name: output.detach().requires_grad_() for name, output in outputs.items()}
    boxes = [target["boxes"] for target in targets]

    def match(model: nn.Module) -> Any:
        if model is fast:
            return ssd_ext.match(anchors[0], boxes, force="argmax")
        return [stock.proposal_matcher(ops.box_iou(image, anchors[0])) for image in boxes]

    def step(model: nn.Module) -> tuple[Tensor, ...]:
        more = [match(model)] if isinstance(model, models.detection.ssd.SSD) else rest
        losses = model.compute_loss(targets, outputs, anchors, *more)
        return torch.autograd.grad(sum(losses.values()), [*outputs.values()])

    return "criterion: matching and loss, with backward", partial(step, stock), partial(step, fast)


def model_rows(name: str) -> Iterator[Row]:
    torch.manual_seed(0)
    images, targets = make_batch(8 if name == "ssdlite320" else 2)
    stock = make_model(name, images[:1])
    fast = ssd_ext.accelerate(copy.deepcopy(stock))
    two_stage = hasattr(stock, "rpn")

    def infer(model: nn.Module) -> Any:
        return model(images[:1])

    def train(model: nn.Module) -> Tensor:
        model.zero_grad()
        torch.manual_seed(0)
        loss = sum(model(images, targets).values())
        loss.backward()
        return loss

    stages = {"post-processing": ("roi_heads." if two_stage else "") + "postprocess_detections"}
    with torch.no_grad():
        torch.testing.assert_close(infer(fast)[0]["scores"][:20], infer(stock)[0]["scores"][:20], rtol=1e-3, atol=0)
        yield "inference, batch 1", partial(infer, stock), partial(infer, fast)
        yield from stage_rows(
            stock, fast, infer, {"proposals": "rpn.filter_proposals"} | stages if two_stage else stages
        )

    stages = {"criterion": "compute_loss"}
    if two_stage:
        stages = {
            "matching, RPN": "rpn.assign_targets_to_anchors",
            "matching, RoI": "roi_heads.assign_targets_to_proposals",
        }
    losses = [train(fast.train())]
    rows = stage_rows(stock.train(), fast, lambda model: losses.append(train(model)), stages)
    # R-CNN samples its regions by position, so a last-bit change in one proposal can draw another sample.
    torch.testing.assert_close(*losses, rtol=0.05 if two_stage else 1e-4, atol=0)
    yield f"training step, batch {len(images)}", partial(train, stock), partial(train, fast)
    yield from rows if two_stage else [criterion_row(stock, fast, *rows[0][1].args)]


def yolo_rows() -> Iterator[Row]:
    postprocess = recipe("YOLO-style output").postprocess
    for size in (1, 16):
        output = yolo_output(size).to(DEVICE)
        for threshold, prefilter in itertools.product((0.25, 0.001), (False, True)):
            loop = partial(yolo_loop, output, threshold, prefilter=prefilter)
            torch.testing.assert_close(postprocess(output, threshold).to_list(), loop())
            title = f"batch {size}, scores above {threshold}, {'prefiltered' if prefilter else 'usual'} loop"
            yield title, loop, partial(postprocess, output, threshold)


def median_seconds(runs: list[Callable[[], Any]], budget: float) -> list[float]:
    """Take turns, because the difference between two whole models can be smaller than a machine's drift."""
    samples: list[list[float]] = [[] for _ in runs]
    while len(samples[0]) < 3 or sum(map(sum, samples)) < budget:
        for run, times in zip(runs, samples, strict=True):
            start = time.perf_counter()
            waiting(run, DEVICE)()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def peak_mebibytes(run: Callable[[], Any]) -> str:
    recycling._spare.clear()  # or a gradient kept from an earlier call would not count
    peak = with_peak_bytes(run, DEVICE)[1]
    return "" if peak is None else f"{peak / 2**20:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, "yolo"], help=f"any of {', '.join(MODELS)}, yolo")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on a row")
    options = parser.parse_args()
    print("| Model | Timed | Before, ms | After, ms | Speed-up | Before, MiB | After, MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in options.names:
        for title, *runs in yolo_rows() if name == "yolo" else model_rows(name):
            before, after = median_seconds(runs, options.seconds)
            cells = [
                f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"
                for seconds in (before, after)
            ]
            cells += [f"{before / after:.2f}x", *map(peak_mebibytes, runs)]
            print(f"| {name} | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
