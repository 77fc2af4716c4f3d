"""Time loading and augmenting on one core, beside torchvision's SSD pipeline: `python benchmarks/augmentation.py DATA`.

Both decode every picture from its file, apply the paper's whole recipe, and end with 300x300 bytes.
"""

import sys
import time

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from ssd_detector.data import load_dataset
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.model.spec import standard_spec
from ssd_detector.training.batches import Batches
from ssd_detector.training.crops import training_crops
from ssd_detector.training.distributed import ProcessGroup

IMAGES = 200


def ours(samples):
    augmentation = Augmentation(standard_spec("ssd300", ["object"]), "paper", zoom_out=4)
    batches = Batches(training_crops(samples), augmentation, 1, 0, ProcessGroup())
    with batches.load(range(len(samples)), 0, torch.device("cpu")) as loaded:  # one epoch, so nothing is cached
        for batch in loaded:
            assert batch.images.shape == (1, 3, 300, 300)


def torchvision(samples):
    steps = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    pipeline = v2.Compose([*steps, v2.SanitizeBoundingBoxes(), v2.Resize((300, 300)), v2.ToImage()])
    for sample in samples:
        boxes = tv_tensors.BoundingBoxes(sample.boxes, format="XYXY", canvas_size=(sample.height, sample.width))
        image, _ = pipeline(
            Image.open(sample.image).convert("RGB"), {"boxes": boxes, "labels": torch.tensor(sample.labels)}
        )
        assert image.shape == (3, 300, 300)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    chosen = [sample for sample in load_dataset(sys.argv[1]).split("all") if len(sample.boxes)][:IMAGES]
    print(f"{len(chosen)} pictures, typically {np.median([(s.width, s.height) for s in chosen], axis=0).astype(int)}")
    for contender in (ours, torchvision):
        contender(chosen[:5])
        started = time.perf_counter()
        contender(chosen)
        print(f"{contender.__name__:<12}{(time.perf_counter() - started) / len(chosen) * 1e3:6.2f} ms an image")
