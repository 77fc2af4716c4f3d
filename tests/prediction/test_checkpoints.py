import argparse
import io
import itertools
import json
import os
import shutil
from urllib.error import URLError

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import vgg
from torchvision.models.detection import ssd as torchvision_ssd
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

from ssd_detector import UserError, predict
from ssd_detector.model.weights import load_weights


def stock_ssd300(columns):
    """torchvision's own builder, spared the 120 million parameters of VGG's unused classifier."""
    torch.manual_seed(columns)
    backbone = nn.Module()
    backbone.features = vgg.make_layers(vgg.cfgs["D"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision_ssd, "vgg16", lambda **options: backbone)
        model = torchvision_ssd.ssd300_vgg16(weights_backbone=None, num_classes=columns, detections_per_img=20)
    with torch.no_grad():  # Every parameter gets values of its own, so that a swap would show.
        model.backbone.scale_weight.uniform_(15, 25)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.normal_(std=(1.2 / layer.weight[0].numel()) ** 0.5)
                layer.bias.normal_(std=0.1)
    return model.eval()


def as_ssd_pytorch(model):
    """The state dict of the same network as ssd.pytorch arranges it: flat lists of layers."""
    first, *blocks = model.backbone.extra
    twin = nn.Module()
    twin.vgg = nn.ModuleList([*model.backbone.features, *first[:-1], *first[-1]])
    twin.L2Norm = nn.ParameterDict({"weight": model.backbone.scale_weight})
    twin.extras = nn.ModuleList(layer for block in blocks for layer in block[::2])
    twin.loc, twin.conf = model.head.regression_head.module_list, model.head.classification_head.module_list
    return twin.state_dict()


GRIDS = (38, 19, 10, 5, 3, 1)
VOC_SIZES = (30, 60, 111, 162, 213, 264, 315)


def centres_and_sizes(sizes, steps):
    rows = []
    for level, (grid, step) in enumerate(zip(GRIDS, steps, strict=True)):
        size = sizes[level]
        shapes = [(size, size), ((size * sizes[level + 1]) ** 0.5,) * 2]
        for root in (2**0.5, 3**0.5)[: 2 if level in (1, 2, 3) else 1]:
            shapes += [(size * root, size / root), (size / root, size * root)]
        for y, x, shape in itertools.product(range(grid), range(grid), shapes):
            rows.append([(x + 0.5) * step, (y + 0.5) * step, *shape])
    return torch.tensor(rows)


def ssd_pytorch_priors(sizes):
    return box_convert(centres_and_sizes(sizes, (8, 16, 32, 64, 100, 300)).clamp(0, 300), "cxcywh", "xyxy")


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    model, path = stock_ssd300(91), tmp_path_factory.mktemp("coco") / "ssd300.pth"
    torch.save(model.state_dict(), path)
    yield model, path
    path.unlink()


@pytest.fixture
def path(tmp_path):
    """Checkpoints take 100 MB each, so none is left behind."""
    yield tmp_path / "model.pth"
    shutil.rmtree(tmp_path)


@pytest.fixture
def hub(path, monkeypatch):
    """An empty download cache. Takes the function that stands in for the download."""
    monkeypatch.setenv("TORCH_HOME", str(path.parent))
    return lambda download: monkeypatch.setattr(torch.hub, "download_url_to_file", download)


def assert_agrees(found, model, picture):
    with torch.no_grad():
        expected = model([to_tensor(picture)])[0]
    assert len(expected["boxes"]) == 20
    torch.testing.assert_close(torch.as_tensor(found["labels"]), expected["labels"])
    torch.testing.assert_close(torch.as_tensor(found["scores"]), expected["scores"], rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.as_tensor(found["boxes"]), expected["boxes"], rtol=0, atol=0.05)


def test_coco_gives_torchvisions_detections(ssd, coco, hub, photo, path):
    model, saved = coco
    hub(lambda url, target, *arguments, **options: shutil.copy(saved, target))
    photo(size=(640, 427)).save(picture := path.with_name("photo.png"))
    options = ("--score-threshold", 0.01, "--max-detections", 20, "--device", "cpu")
    status, out, _ = ssd("predict", "coco", picture, "--json", *options)
    (found,) = map(json.loads, out)
    assert status == 0
    assert_agrees(found, model, photo(size=(640, 427)))
    categories = torchvision_ssd.SSD300_VGG16_Weights.COCO_V1.meta["categories"]
    assert found["names"] == [categories[label] for label in found["labels"]]


def test_coco_without_a_network(ssd, hub):
    def offline(*arguments, **options):
        raise URLError("Name or service not known")

    hub(offline)
    status, out, err = ssd("predict", "coco", "photo.jpg")
    assert (status, out, len(err)) == (1, [], 1)
    assert "cannot download the COCO weights (Name or service not known)" in err[0]


def test_coco_with_a_damaged_cache(hub):
    hub(lambda url, target, *arguments, **options: shutil.copy(__file__, target))
    with pytest.raises(UserError, match="is damaged; delete it"):
        load_weights("coco")


def test_ssd_pytorch_voc(photo, path):
    model = stock_ssd300(21)
    torch.save(as_ssd_pytorch(model), path, _use_new_zipfile_serialization=False)
    model.transform.image_mean = [123 / 255, 117 / 255, 104 / 255]
    model.anchor_generator.forward = lambda *arguments: [ssd_pytorch_priors(VOC_SIZES)]
    loaded = load_weights(f"ssd.pytorch:{path}")
    assert loaded.spec.class_names[14] == "person"
    torch.testing.assert_close(loaded.priors, model.anchor_generator()[0], rtol=0, atol=1e-3)
    assert_agrees(predict(loaded, photo(), score_threshold=0.01, max_detections=20, device="cpu")[0], model, photo())


def test_ssd_pytorch_with_other_classes_as_safetensors(path):
    save_file(as_ssd_pytorch(stock_ssd300(3)), path := path.with_suffix(".safetensors"))
    loaded = load_weights(f"ssd.pytorch:{path}")
    assert loaded.spec.class_names == ("class_1", "class_2")
    torch.testing.assert_close(loaded.priors, ssd_pytorch_priors([21, 45, 99, 153, 207, 261, 315]), rtol=0, atol=1e-3)


def test_bubbliiiing_has_the_same_keys_so_the_user_must_say(ssd, photo, path):
    model = stock_ssd300(3)
    torch.save(as_ssd_pytorch(model), path)
    status, _, err = ssd("predict", path, "photo.jpg")
    assert status == 1
    assert err[0].endswith(f"give it as ssd.pytorch:{path} or bubbliiiing:{path}")
    with pytest.raises(UserError, match="but is given as torchvision's"):
        load_weights(f"torchvision:{path}")

    priors = box_convert(centres_and_sizes(VOC_SIZES, [300 / grid for grid in GRIDS]), "cxcywh", "xyxy").clamp(0, 300)
    model.transform.image_mean = [104 / 255, 117 / 255, 123 / 255]
    model.anchor_generator.forward = lambda *arguments: [priors]
    picture, options = photo(size=(300, 300)), {"score_threshold": 0.01, "max_detections": 20, "device": "cpu"}
    assert_agrees(predict(f"bubbliiiing:{path}", picture, **options)[0], model, picture)


def test_inside_a_training_checkpoint(coco, path):
    state = {f"module.{name}": tensor for name, tensor in coco[0].state_dict().items()}
    torch.save({"epoch": 3, "args": argparse.Namespace(lr=0.1), "optimizer": {"state": {}}, "model": state}, path)
    assert torch.equal(load_weights(path).l2_norm.scale, coco[0].backbone.scale_weight)


def test_val_and_fine_tuning(ssd, photo, path):
    model = stock_ssd300(2)
    torch.save(model.state_dict(), path)
    with torch.no_grad():
        x1, y1, x2, y2 = (model([to_tensor(photo())])[0]["boxes"][0] / torch.tensor([160, 120] * 2)).tolist()
    data = path.with_name("data")
    for split in ("train", "val"):
        (data / "images" / split).mkdir(parents=True)
        (data / "labels" / split).mkdir(parents=True)
        photo().save(data / "images" / split / f"{split}.png")
        (data / "labels" / split / f"{split}.txt").write_text(f"0 {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}")
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [thing]")

    status, out, _ = ssd("val", path, data, "--json")
    assert status == 0
    assert json.loads("".join(out))["ap"] == pytest.approx(1)  # the one box is torchvision's best detection

    run = path.with_name("run")
    options = ("--epochs", 1, "--learning-rate", 1e-9, "--input-size", 64)
    assert ssd("train", data, "--out", run, "--weights", path, *options)[0] == 0
    before, after = load_weights(path).state_dict(), load_weights(run / "last.safetensors").state_dict()
    changed = {name.split(".")[0] for name in before if not torch.allclose(before[name], after[name], atol=1e-5)}
    assert changed == {"score_heads"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone.extra.2.0.bias": None}, "has no backbone.extra.2.0.bias"),
        ({"backbone.features.0.weight": torch.ones(64, 1, 3, 3)}, r"has shape \[64, 1, 3, 3\], not \[64, 3, 3, 3\]"),
        ({"backbone.features.0.bias": torch.full([64], torch.nan)}, "features.0.bias holds NaN"),
        ({"backbone.extra.5.0.weight": torch.ones(1)}, "also has backbone.extra.5.0.weight"),
    ],
)
def test_a_similar_network(coco, path, change, message):
    state = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in coco[0].state_dict().items()}
    torch.save({name: tensor for name, tensor in (state | change).items() if tensor is not None}, path)
    with pytest.raises(UserError, match=message):
        load_weights(path)


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


LINEAR = nn.Linear(40, 40)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "is not a PyTorch checkpoint"),
        (saved(LINEAR.state_dict())[:4000], "is truncated"),
        (saved(LINEAR.state_dict(), _use_new_zipfile_serialization=False)[:4000], "is truncated"),
        (saved(LINEAR.state_dict()), "SSD300 checkpoint: its tensors begin with 'weight'"),
        (saved([1, 2]), "holds no state dict"),
        (saved(LINEAR), "holds a pickled torch.nn.modules.linear.Linear"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_one_line_with_the_cause(ssd, path, content, message):
    path.write_bytes(content)
    status, out, err = ssd("predict", path, "photo.jpg")
    assert (status, out, len(err)) == (1, [], 1)
    assert str(path) in err[0]
    assert message in err[0]


def test_a_pickle_is_not_run(path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("made")),)

    torch.save({"model": MakesFolder()}, path)
    with pytest.raises(UserError, match="could run code"):
        load_weights(path)
    assert not path.with_name("made").exists()
