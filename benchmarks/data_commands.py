"""Time the commands that read data: `python -m benchmarks.data_commands WEIGHTS`, with SSD_TEST_DATA set.

WEIGHTS is a model trained on bccd. Larger data sets repeat bccd's images through links, so the files are in the page
cache: a first read from a slow disk costs what that disk costs. Each time is of a whole process, start-up included.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from ssd_detector.data import load_dataset


@dataclass(frozen=True)
class Options:
    weights: tyro.conf.Positional[Path]
    commands: tuple[str, ...] = ("check", "val", "analyze", "priors")
    folder: Path | None = None
    """Keep the generated data sets here for another run."""


def repeat(dataset, root, kind, count):
    """Write `count` images of a VOC data set, over and over, in the format `kind`."""
    if root.exists():
        return root
    originals = dataset.split("all")
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        sample = originals[number % len(originals)]
        (root / f"images/{number}.jpg").symlink_to(sample.image)
        rows = [(label, x1, y1, x2 - x1, y2 - y1) for label, (x1, y1, x2, y2) in labelled_boxes(sample)]
        if kind == "voc":
            (root / f"labels/{number}.xml").symlink_to(dataset.path / f"Annotations/{sample.image.stem}.xml")
        elif kind == "yolo":
            width, height = sample.width, sample.height
            lines = (
                f"{label - 1} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n"
                for label, x, y, w, h in rows
            )
            (root / f"labels/{number}.txt").write_text("".join(lines))
        else:
            images.append({"id": number, "file_name": f"{number}.jpg"})
            annotations += [{"image_id": number, "category_id": label, "bbox": box} for label, *box in rows]
    if kind == "yolo":
        (root / "data.yaml").write_text(f"train: images\nnames: {dataset.class_names}")
    elif kind == "coco":
        categories = [{"id": label, "name": name} for label, name in enumerate(dataset.class_names, 1)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "labels/instances.json").write_text(json.dumps(document))
    return root


def labelled_boxes(sample):
    return zip(sample.labels.tolist(), sample.boxes.tolist(), strict=True)


def time_command(title, *arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "ssd_detector", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    print(f"| `ssd {arguments[0]}` | {title} | {time.perf_counter() - start:.2f} s | {usage.ru_maxrss / 1024:.0f} MB |")


def main(options, scratch):
    shared = Path(os.environ["SSD_TEST_DATA"]).resolve()
    bccd = load_dataset(shared / "bccd")
    folder = options.folder or scratch
    if "check" in options.commands:
        time_command("364 images, VOC", "check", bccd.path)
        for kind in ("voc", "coco", "yolo"):
            time_command(f"50,000 images, {kind.upper()}", "check", repeat(bccd, folder / kind, kind, 50_000))
    for command, sizes in (("val", (72, 720)), ("analyze", (72, 720)), ("priors", (364, 3640))):
        for size in sizes if command in options.commands else ():
            weights = [] if command == "priors" else [options.weights]
            out = [] if command == "val" else ["--out", scratch / "out"]
            data = repeat(bccd, folder / str(size), "voc", size)
            time_command(f"{size:,} images", command, *weights, data, "--split", "all", *out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(tyro.cli(Options), Path(temporary))
