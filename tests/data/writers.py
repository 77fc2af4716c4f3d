"""Write small data sets as labelling tools do."""

import json

from PIL import Image

from ssd_detector.data import load_dataset

WIDTH, HEIGHT = 100, 50
BOX = [10, 5, 50, 25]
YOLO_ROW = "0 0.3 0.3 0.4 0.4\n"  # the same box


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path, size=(WIDTH, HEIGHT), *, orientation=None, kind=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation is not None:
        exif[0x0112] = orientation
    Image.effect_noise(size, 60).convert("RGB").save(path, kind, exif=exif)
    return path


def voc_object(name="cat", corners=(11, 6, 50, 25), extra=""):
    tags = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object>{extra}<name>{name}</name><bndbox>{tags}</bndbox></object>"


def voc_size(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


def voc_file(path, *elements):
    return write(path, f"<annotation>\n{''.join(elements)}\n</annotation>\n")


def voc_pair(folder, stem, *elements):
    picture(folder / f"{stem}.jpg")
    return voc_file(folder / f"{stem}.xml", *elements)


def coco_record(image_id=1, category_id=1, **fields):
    return {"id": 0, "image_id": image_id, "category_id": category_id, "bbox": [10, 5, 40, 20]} | fields


def coco_file(path, file_names, annotations=None, categories=None):
    """``file_names`` is a list, numbered from 1, or a dict by id. By default each image has one cat."""
    by_id = file_names if isinstance(file_names, dict) else dict(enumerate(file_names, 1))
    document = {
        "images": [{"id": id_, "file_name": name, "width": WIDTH, "height": HEIGHT} for id_, name in by_id.items()],
        "annotations": [coco_record(id_) for id_ in by_id] if annotations is None else annotations,
        "categories": categories or [{"id": 1, "name": "cat"}],
    }
    return write(path, json.dumps(document, ensure_ascii=False, indent=1))


def yolo_pair(root, pattern, stem, rows=YOLO_ROW):
    """``pattern`` is the folder, with {} for "images" or "labels"."""
    picture(root / pattern.format("images") / f"{stem}.jpg")
    return write(root / pattern.format("labels") / f"{stem}.txt", rows)


def objects(dataset, split="all"):
    """Each image's stem, with a class name and corners for each of its boxes."""
    return {
        sample.image.stem: [
            (dataset.class_names[label - 1], [round(value, 3) for value in box])
            for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
        ]
        for sample in dataset.split(split)
    }


def read_cleanly(path):
    dataset = load_dataset(path)
    assert dataset.problems == []
    return dataset


def images_by_split(dataset, root):
    return {name: [s.image.relative_to(root).as_posix() for s in own] for name, own in dataset.splits.items()}
