"""The demo: generate scenes, train on them, score the result and time the kernels."""

import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import ModuleType

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import ssd_ext
from ssd_detector.data import Sample, load_dataset
from ssd_detector.data.images import load_image
from ssd_detector.data.pixels import stack_channels_last
from ssd_detector.drawing.sheets import contact_sheet, labelled_tile, save_picture
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.validation import for_scoring
from ssd_detector.metrics import Scores, score_detections
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.loop import train
from ssd_ext import reference

_INPUT_SIDE = 96
_TIMED_IMAGES = 32


@dataclass(frozen=True)
class Demo:
    """What the demo made and measured. ``timings`` holds each op's seconds with the kernels and in plain PyTorch."""

    weights: Path
    picture: Path
    scores: Scores
    timings: dict[str, tuple[float, float]]
    workload: str


def demo(out: str | Path | None = None, *, epochs: int = 10, scenes: int = 800, device: str = "auto") -> Demo:
    """Train a detector from scratch on generated scenes and score it on others. Needs no data and no network.

    Args:
        out: a new or empty folder. By default ``ssd-demo``, or ``ssd-demo-2`` and so on if that exists.
        scenes: how many to train on. An eighth as many validate, and another eighth give the score.
    """
    numbered = (Path("ssd-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder = Path(out).expanduser() if out is not None else next(path for path in numbered if not path.exists())
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty; name a new folder")
    if scenes < 16:
        raise UserError(f"the demo needs at least 16 scenes, got {scenes}")
    data = write_scenes(folder / "scenes", {"train": scenes, "val": scenes // 8, "test": scenes // 8})
    run = train(
        data,
        folder / "run",
        backbone="random",
        input_size=_INPUT_SIDE,
        sources=(0, 1),  # the coarser maps add half to the time, and these objects do not need them
        epochs=epochs,
        val_every=2,
        batch_size=16,
        learning_rate=3e-3,
        device=device,
    )

    samples = load_dataset(data).split("test")
    detector = for_scoring(Detector(run.best, device=device), samples)
    pictures = [load_image(sample.image) for sample in samples]
    detections = detector(pictures)
    drawn = [_draw_confident(*pair, detector) for pair in zip(pictures[:12], detections, strict=False)]
    save_picture(contact_sheet(drawn), folder / "detections.jpg")

    timed = samples[:_TIMED_IMAGES]
    return Demo(
        run.best,
        folder / "detections.jpg",
        score_detections(samples, detections, detector.class_names),
        _time_ops(detector, timed, pictures[: len(timed)]),
        f"{len(timed)} images, {len(detector.network.priors):,} priors, {detector.device}",
    )


def _draw_confident(picture: Image.Image, found: dict[str, Tensor], detector: Detector) -> Image.Image:
    boxes, labels, scores = (found[key][found["scores"] > 0.5] for key in ("boxes", "labels", "scores"))
    return labelled_tile(picture, boxes, labels, detector.class_names, scores, side=256)


def _time_ops(
    detector: Detector, samples: Sequence[Sample], pictures: Sequence[Image.Image]
) -> dict[str, tuple[float, float]]:
    """Time the ops and their twins on what the trained network really gives."""
    device, priors = detector.device, detector.network.priors
    images = stack_channels_last([detector.preprocess(picture)[0] for picture in pictures]).to(device)
    logits, offsets = (output.requires_grad_() for output in detector.network(images))
    boxes = pad_sequence([torch.tensor(sample.boxes) * _INPUT_SIDE / sample.width for sample in samples], True).to(
        device
    )
    labels = pad_sequence([torch.tensor(sample.labels) for sample in samples], True).to(device)

    def loss_and_gradient(ops: ModuleType) -> Tensor:
        losses = ops.multibox_loss(logits, offsets, priors, boxes, labels)
        return torch.autograd.grad(losses.classification + losses.localization, (logits, offsets))[0]

    jobs = {
        "match": lambda ops: ops.match(priors, boxes),
        "multibox_loss with backward": loss_and_gradient,
        "detect": lambda ops: ops.detect(logits, offsets, priors).counts,
    }

    def seconds(name: str, ops: ModuleType) -> float:
        def finish() -> None:
            jobs[name](ops).flatten()[0].item()  # waits for a GPU

        return min(timeit.repeat(finish, number=1, repeat=15))

    return {name: (seconds(name, ssd_ext), seconds(name, reference)) for name in jobs}
