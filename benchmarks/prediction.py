"""Time prediction's commands: `python -m benchmarks.prediction WEIGHTS DATA`, for a model that was trained on DATA.

Each feature runs on a usual input and on one ten times its size, both made from DATA's validation pictures. A time is
of a whole process, start-up included. `--accuracy` instead compares AP50 across resizing, tiles and runtimes.
"""

import itertools
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from benchmarks.data_commands import time_command
from ssd_detector import Detector, export, validate
from ssd_detector.data import Dataset, load_split
from ssd_detector.data.images import load_image
from ssd_detector.data.pixels import as_pixels, stretch
from ssd_detector.inference.options import SCORING_THRESHOLD
from ssd_detector.inference.validation import for_scoring
from ssd_detector.inference.video import Frame, VideoWriter
from ssd_detector.metrics import score_detections


@dataclass(frozen=True)
class Options:
    weights: tyro.conf.Positional[Path]
    data: tyro.conf.Positional[Path]
    count: int = 100
    """Pictures or frames in the usual input. A twentieth as many mosaics are tiled."""
    accuracy: bool = False


def mosaics(samples, class_names, folder, side):
    """A data set of `side` x `side` pictures at a time, packed in rows at their own sizes."""
    folder.mkdir()
    paths, boxes, names = [], [], []
    for start in range(0, len(samples), side * side):
        group, places, top = samples[start : start + side * side], [], 0
        for row in (group[first : first + side] for first in range(0, len(group), side)):
            places += [(left, top) for left in itertools.accumulate((sample.width for sample in row[:-1]), initial=0)]
            top += max(sample.height for sample in row)
        placed = list(zip(group, places, strict=True))
        canvas = Image.new("RGB", (max(left + sample.width for sample, (left, _) in placed), top), "grey")
        for sample, place in placed:
            canvas.paste(load_image(sample.image), place)
        paths.append(folder / f"{start}.jpg")
        canvas.save(paths[-1], quality=95)
        boxes.append(np.concatenate([sample.boxes + place * 2 for sample, place in placed]))
        names.append([class_names[label - 1] for sample in group for label in sample.labels])
    return Dataset.from_boxes(paths, boxes, names, class_names=class_names, split="val")


def linked_data_set(samples, class_names, folder):
    """The samples in YOLO's layout. They may repeat."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number, sample in enumerate(samples):
        (folder / f"images/{number}{sample.image.suffix}").symlink_to(sample.image.resolve())
        first, second = np.split(sample.boxes / ([sample.width, sample.height] * 2), 2, axis=1)
        rows = np.column_stack([sample.labels - 1, (first + second) / 2, second - first])
        np.savetxt(folder / f"labels/{number}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    (folder / "data.yaml").write_text(f"train: images\nnames: {class_names}")
    return folder


def pan(sample, path, count):
    """A 1920x1080 video that pans across one picture."""
    scene, rate = load_image(sample.image).resize((2560, 1440)), Fraction(30)
    writer = VideoWriter(path, (1920, 1080), Frame(0, 0, rate))
    for number in range(count):
        left = abs(4 * number % 1280 - 640)
        writer.write(scene.crop((left, 180, left + 1920, 1260)), Frame(number, float(number / rate), rate))
    writer.close()
    return path


def time_features(options, dataset, tile, folder):
    weights, exported, names = options.weights, folder / "model.onnx", dataset.class_names
    time_command("", "export", weights, "--out", exported, "--score-threshold", SCORING_THRESHOLD)
    for count in (options.count, 10 * options.count):
        (own := folder / str(count)).mkdir()
        samples = list(itertools.islice(itertools.cycle(dataset.split("all")), count))
        data = linked_data_set(samples, names, own / "data")
        for model in (weights, exported):
            time_command(f"{count:,} pictures, {model.suffix}", "val", model, data, "--split", "all")
        time_command(f"{count:,} pictures", "predict", weights, data)
        for flag in ("--out", "--labels"):
            time_command(f"{count:,} pictures, `{flag}`", "predict", weights, data, flag, own / flag[2:])

        large = mosaics(samples[: 16 * math.ceil(count / 20)], names, own / "mosaics", 4).split("all")
        time_command(f"{len(large)} mosaics of 4x4, `--tile`", "predict", weights, own / "mosaics", "--tile", tile)
        video = pan(samples[0], own / "video.mp4", count)
        time_command(f"{count:,} frames of 1920x1080", "predict", weights, video)
        time_command(f"{count:,} frames of 1920x1080, `--out`", "predict", weights, video, "--out", own / "out")


def openvino_ap50(exported, dataset, precision):
    sys.modules["openvino_telemetry"] = None  # Importing openvino sends a usage report, unless this import fails.
    import openvino
    import torch

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
    model, samples, detections = openvino.Core().compile_model(exported, "CPU", settings), dataset.split("all"), []
    for sample in samples:
        outputs = model(np.asarray(load_image(sample.image))[None])
        detections.append({name: outputs[name][0, : outputs["counts"][0]] for name in ("boxes", "scores", "labels")})
    return score_detections(samples, detections, dataset.class_names).ap50


def aliased_ap50(weights, dataset):
    """Resize without antialiasing, as `cv2.resize` does."""
    samples, detections = dataset.split("all"), []
    detector = for_scoring(Detector(weights), samples)
    for sample in samples:
        pixels = stretch(as_pixels(load_image(sample.image)), detector.spec.input_size, antialias=False)
        detections += detector.run([pixels], [(sample.height, sample.width)])
    return score_detections(samples, detections, dataset.class_names).ap50


def compare_accuracy(options, dataset, tile, folder):
    def report(title, ap50):
        print(f"| {title} | {ap50:.3f} |", flush=True)

    report("The pictures themselves", validate(options.weights, dataset, split="all").ap50)
    report("Resized without antialiasing", aliased_ap50(options.weights, dataset))
    large = mosaics(dataset.split("all"), dataset.class_names, folder / "mosaics", 4)
    for size in (0, tile):
        report(f"Mosaics of 4x4 pictures, `--tile {size}`", validate(options.weights, large, tile=size).ap50)
    exported = export(options.weights, folder / "model.onnx", score_threshold=SCORING_THRESHOLD)
    report("onnxruntime", validate(exported, dataset, split="all").ap50)
    for precision in ("f32", "bf16"):
        report(f"OpenVINO in {precision}", openvino_ap50(exported, dataset, precision))


def main(options):
    dataset = load_split(options.data)
    tile = round(statistics.median(max(sample.width, sample.height) for sample in dataset.split("all")))
    with tempfile.TemporaryDirectory() as folder:
        (compare_accuracy if options.accuracy else time_features)(options, dataset, tile, Path(folder))


if __name__ == "__main__":
    main(tyro.cli(Options))
