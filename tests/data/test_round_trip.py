"""A random data set, written in any layout under awkward names and among stray files, is read back as it was."""

import json
from random import Random

import pytest

from ssd_detector.data import check
from tests.data.test_layouts import PICTURE, build, contents, xml
from tests.data.writers import HEIGHT, WIDTH, voc_object, voc_size

AWKWARD = ["masks", "labelled_cats", "train", "test", "images", "labels", "annotations", "my data", "données", "v1.2"]
STEMS = ["1", "2", "007", "a b", "IMG_1", "x.y", "été", "图", "classes", "val", "mask"]
CLASSES = ["cat", "no", "007", "train", "traffic light", "猫"]
FOLDERS = {"train": ["train", "Training", "train2017", "TrainSet"], "val": ["val", "valid", "Validation", "val2017"]}
# Where a split's pictures and its labels go.
PLACES = [
    ("{}", "{}"),
    ("images/{}", "labels/{}"),
    ("{}/images", "{}/labels"),
    ("{}/JPEGImages", "{}/Annotations"),
    ("{}_images", "{}_labels"),
]


def as_voc(splits, names):
    files = {}
    for labels, pictures in splits.values():
        for path, (within, objects) in pictures.items():
            elements = [voc_object(name, (x1 + 1, y1 + 1, x2, y2)) for name, (x1, y1, x2, y2) in objects]
            recorded = f"<filename>{path.rpartition('/')[2]}</filename>"
            files[f"{labels}/{within}.xml"] = xml(recorded, voc_size(WIDTH, HEIGHT), *elements)
    return files


def as_coco(splits, names):
    files = {}
    for labels, pictures in splits.values():
        images, records = [], []
        for id_, (path, (within, objects)) in enumerate(pictures.items()):
            images.append({"id": id_, "file_name": f"{within}{path[-4:]}", "width": WIDTH, "height": HEIGHT})
            for name, (x1, y1, x2, y2) in objects:
                records.append({"image_id": id_, "category_id": names.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]})
        categories = [{"id": id_, "name": name} for id_, name in enumerate(names)]
        files[f"{labels}/coco.json"] = json.dumps({"images": images, "annotations": records, "categories": categories})
    return files


def as_darknet(splits, names):
    files = {"obj.names": "\n".join(names)}
    for labels, pictures in splits.values():
        for within, objects in pictures.values():
            files[f"{labels}/{within}.txt"] = "".join(
                f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
                f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
                for name, (x1, y1, x2, y2) in objects
            )
    return files


def as_yaml(splits, names):
    files = as_darknet(splits, names)
    del files["obj.names"]
    lists = {f"{split}.txt": "\n".join(f"/home/me/set/{path}" for path in own) for split, (_, own) in splits.items()}
    return files | lists | {"data.yaml": json.dumps({"names": names} | {split: f"{split}.txt" for split in splits})}


def random_objects(random, names):
    corners = [(random.randrange(50), random.randrange(25)) for _ in range(random.randrange(4))]
    boxes = {(x, y, x + random.randint(2, 50), y + random.randint(2, 25)) for x, y in corners}
    return sorted((random.choice(names), list(box)) for box in sorted(boxes))


def random_splits(random, names):
    """By split, its label folder, and each picture's path with its name within the split and its objects."""
    places, suffix = random.choice(PLACES), random.choice([".jpg", ".png"])
    subfolders = random.choice([[""], [f"{name}/" for name in random.sample(AWKWARD, 2)]])
    splits = {}
    for split, spellings in FOLDERS.items():
        spelling = random.choice(spellings)
        images, labels = (place.format(spelling) for place in places)
        inner = [folder + stem for folder in subfolders for stem in random.sample(STEMS, 3)]
        splits[split] = labels, {f"{images}/{own}{suffix}": (own, random_objects(random, names)) for own in inner}
    return splits


def random_strays(random, pictures):
    first = random.choice(pictures)
    stem = first.rpartition("/")[2][:-4]
    strays = {
        "README.txt": "Pictures of cats.",
        "settings.json": '{"tabSize": 2}',
        "project.xml": "<project/>",
        "runs/train/args.yaml": "epochs: 3",
        f"SegmentationClass/{stem}.png": PICTURE,
        f"previews/{stem}.jpg": PICTURE,
        f"__MACOSX/{first}": "junk",
        f"{first[:-4]}.detections.jpg": PICTURE,
        f"../neighbour/images/{stem}.jpg": PICTURE,
        f"../neighbour/labels/{stem}.txt": "0 0.5 0.5 0.1 0.1",
    }
    return {name: own for name, own in strays.items() if random.random() < 0.5}


@pytest.mark.parametrize("writer", [as_voc, as_coco, as_darknet, as_yaml])
def test_what_is_read_is_what_was_written_or_else_an_error(tmp_path, writer):
    rounds, stopped = 20, 0
    for seed in range(rounds):
        random = Random(seed)
        root = tmp_path / str(seed) / random.choice(AWKWARD) / random.choice(AWKWARD)
        names = random.sample(CLASSES, 3)
        splits = random_splits(random, names)
        pictures = [path for _, own in splits.values() for path in own]
        strays = random_strays(random, pictures)
        written = dict.fromkeys(pictures, PICTURE) | writer(splits, names)
        dataset = check(build(root, strays | written))
        if dataset.errors:
            stopped += 1
            continue
        expected = {
            split: {path: own for path, (_, own) in pictures.items()} for split, (_, pictures) in splits.items()
        }
        assert {split: contents(dataset, split, root) for split in dataset.splits} == expected, seed
        visible = {str(root / name) for name in strays if not name.startswith(("..", "__"))}
        assert dataset.left_out.keys() == visible, seed
        assert dataset.files >= {str(root / name) for name in written}, seed
    assert stopped <= rounds / 10
