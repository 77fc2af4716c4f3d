"""Whole SSD300 models, ours beside torchvision's ssd300_vgg16: images a second in training and in inference.

Run ``python -m benchmarks.end_to_end``. Both sides start from random weights, use the same precision, and train on
the same files through their own loader with the paper's augmentation. Ours caches decoded pictures. Neither
replays a CUDA graph, which torchvision's model cannot.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, tv_tensors
from torchvision.transforms import v2

from benchmarks.accelerate import median_seconds
from benchmarks.measuring import waiting
from ssd_detector.data import Sample, load_dataset, training_splits
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.data.images import load_image
from ssd_detector.hardware import autocast, choose_device, choose_dtype
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.options import DetectionOptions
from ssd_detector.model.network import SSD
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.batches import Batches
from ssd_detector.training.crops import training_crops
from ssd_detector.training.distributed import ProcessGroup, default_workers
from ssd_detector.training.initial_model import initial_model
from ssd_detector.training.recipes import fill_in
from ssd_detector.training.settings import Hyperparameters, Settings
from ssd_detector.training.step import Trainer

LEARNING_RATE = 1e-5  # low enough for random weights to stay finite
Row = dict[str, Any]


class TorchvisionExamples(Dataset):
    """The transforms that torchvision's reference scripts use for SSD. Indices wrap around."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = [sample for sample in samples if len(sample.boxes)]  # its crop needs a box
        self.transform = v2.Compose(
            [
                v2.RandomPhotometricDistort(),
                v2.RandomZoomOut(fill=(123, 117, 104)),
                v2.RandomIoUCrop(),
                v2.RandomHorizontalFlip(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.SanitizeBoundingBoxes(),
                v2.ToPureTensor(),
            ]
        )

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        sample = self.samples[index % len(self.samples)]
        boxes = tv_tensors.BoundingBoxes(sample.boxes, format="XYXY", canvas_size=(sample.height, sample.width))
        return self.transform(load_image(sample.image), {"boxes": boxes, "labels": torch.from_numpy(sample.labels)})


def our_steps(
    model: SSD, settings: Hyperparameters, samples: Sequence[Sample], device: torch.device, count: int
) -> Iterator[Tensor]:
    augmentation, group = Augmentation(model.spec, settings.augmentation, settings.zoom_out), ProcessGroup()
    batches = Batches(training_crops(samples), augmentation, settings.batch_size, settings.seed, group)
    trainer = Trainer(model, settings, count, device, group)
    with batches.load(range(count), default_workers(device), device) as loaded:
        for index, batch in enumerate(loaded):
            yield trainer.step(batch, index).sum()


def torchvision_steps(
    model: nn.Module, settings: Hyperparameters, samples: Sequence[Sample], device: torch.device, count: int
) -> Iterator[Tensor]:
    dtype = choose_dtype(settings.precision, device)
    optimizer = torch.optim.SGD(model.train().parameters(), LEARNING_RATE, momentum=0.9, fused=True)
    for weight in model.parameters():  # fused SGD leaves these uninitialised if the scaler skips the first step
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    for batch in DataLoader(
        TorchvisionExamples(samples),
        settings.batch_size,
        sampler=range(count * settings.batch_size),
        num_workers=default_workers(device),
        collate_fn=list,
        pin_memory=device.type == "cuda",
    ):
        images = [image.to(device, non_blocking=True) for image, _ in batch]
        targets = [{key: part.to(device, non_blocking=True) for key, part in target.items()} for _, target in batch]
        with autocast(device, dtype):
            loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.detach()


def steps_per_second(steps: Iterator[Tensor], warm_up: int, timed: int, device: torch.device) -> float:
    def take(count: int) -> Callable[[], list[Tensor]]:
        return waiting(lambda: [next(steps) for _ in range(count)], device.type)

    take(warm_up)()
    start = time.perf_counter()
    losses = take(timed)()
    seconds = time.perf_counter() - start
    assert torch.stack(losses).isfinite().all()
    return timed / seconds


def row(job: str, images: int, ours: float, theirs: float) -> Row:
    """``ours`` and ``theirs`` are batches a second."""
    print(f"{job}, batch {images}: {ours * images:,.1f} against {theirs * images:,.1f} images/s, {ours / theirs:.2f}x")
    return {"job": job, "batch": images, "ours": ours * images, "torchvision": theirs * images, "ratio": ours / theirs}


@torch.no_grad()
def inference_row(detector: Detector, stock: nn.Module, samples: Sequence[Sample], size: int) -> Row:
    """From bytes at the input size on the host, to detections on the host."""
    pixels = [detector.preprocess(load_image(sample.image))[0].byte() for sample in (list(samples) * size)[:size]]

    def theirs() -> list[dict[str, Tensor]]:
        with autocast(detector.device, detector.dtype):
            found = stock(list(torch.stack(pixels).to(detector.device) / 255))
        return [{key: part.cpu() for key, part in image.items()} for image in found]

    runs = [lambda: detector.run(pixels, [detector.spec.input_size] * size), theirs]
    for run in runs:
        assert all(len(image["boxes"]) for image in run())
    return row("inference", size, *(1 / seconds for seconds in median_seconds(runs, 2)))


def compare(data: Path, batch_sizes: list[int], steps: int) -> dict[str, Any]:
    device, dataset = choose_device(), load_dataset(data)
    samples, _ = training_splits(dataset)
    asked = Settings(
        model="ssd300", recipe="voc07", backbone="random", batch_size=max(batch_sizes), learning_rate=LEARNING_RATE
    )
    crops = training_crops(samples)
    model = initial_model(asked, None, dataset.class_names, crops)
    settings = fill_in(asked, model.spec, crops)
    limits = DetectionOptions(score_threshold=0.01, top_k=400, max_detections=200)
    stock = models.detection.ssd300_vgg16(
        weights_backbone=None,
        num_classes=model.spec.columns,
        score_thresh=limits.score_threshold,
        nms_thresh=limits.iou_threshold,
        topk_candidates=limits.top_k,
        detections_per_img=limits.max_detections,
    ).to(device, memory_format=torch.channels_last)

    detector = Detector(model, precision=settings.precision, **asdict(limits))
    rows = [inference_row(detector, stock.eval(), samples, size) for size in batch_sizes]
    # A loader starts with two batches ready per worker, and is still filling its queue at the last timed step.
    queued = 2 * default_workers(device)
    rates = [
        steps_per_second(make(network, settings, samples, device, 1 + 2 * queued + steps), 1 + queued, steps, device)
        for make, network in ((our_steps, model), (torchvision_steps, stock))
    ]
    rows.append(row("training", settings.batch_size, *rates))
    return {"device": str(device), "dtype": str(detector.dtype), "workers": default_workers(device), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data set; by default, generated scenes")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32], help="training takes the largest")
    parser.add_argument("--steps", type=int, default=45, help="timed training steps")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or write_scenes(Path(folder), {"train": 256, "val": 1})
        results = compare(data, options.batch_sizes, options.steps)
    if options.json:
        options.json.write_text(json.dumps(results | {"data": options.data.name if options.data else "scenes"}))


if __name__ == "__main__":
    main()
