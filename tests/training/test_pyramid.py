import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from ssd_detector import UserError, train
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import pyramid_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.initial_model import build_model
from tests.training.tiny import PYRAMID


def test_one_prior_sits_in_each_cell_of_four_levels():
    model = SSD(pyramid_spec(["a", "b"], (65, 111)))
    assert model.grids == [(9, 14), (5, 7), (3, 4), (2, 2)]
    assert model.priors[[0, 1, -1]].tolist() == [[-12, -12, 20, 20], [-4, -12, 28, 20], [-32, -32, 224, 224]]
    for size in ((65, 111), (64, 96)):
        logits, offsets = model(torch.zeros(2, 3, *size, dtype=torch.uint8))
        assert logits.shape == (2, len(model.priors_at(*size)), 2)
        assert offsets.shape == (2, len(model.priors_at(*size)), 4)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "test_mambaout"])
def test_timm_models_of_every_kind_are_backbones(name):
    model = build_model(["a"], backbone=name, backbone_weights="random", input_size=(96, 128))
    model.freeze(3)
    logits, offsets = model(torch.rand(2, 3, 96, 128) * 255)
    assert logits.shape == (2, len(model.priors), 1)
    (logits.sum() + offsets.sum()).backward()
    learning = [weight.grad is not None for weight in model.stages.parameters()]
    assert any(learning[-8:])
    assert learning[0] == (name == "test_vit")  # whose maps are all at stride 16


def test_a_timm_backbone_comes_from_a_file_and_the_model_opens_without_it(scenes, tmp_path):
    classifier, folder = timm.create_model("test_efficientnet"), tmp_path / "backbone"
    folder.mkdir()
    save_file(classifier.state_dict(), folder / "model.safetensors")
    named = build_model(["a"], backbone="test_efficientnet", backbone_weights=folder / "model.safetensors")
    assert torch.equal(named.stages.model.conv_stem.weight, classifier.conv_stem.weight)
    with pytest.raises(UserError, match="--backbone NAME --backbone-weights FILE"):
        build_model(["a"], backbone=folder / "model.safetensors")

    (folder / "config.json").write_text(json.dumps({"architecture": "test_efficientnet", "pretrained_cfg": {}}))
    run = train(scenes, tmp_path / "run", **PYRAMID | {"backbone": folder, "epochs": 1})
    (folder / "model.safetensors").unlink()
    assert torch.equal(load_weights(run.last).stages.model.conv_stem.weight, classifier.conv_stem.weight)
    assert len(train(out=run.folder, resume=True, epochs=2).history) == 2


def test_a_file_that_lacks_layers_is_no_backbone(tmp_path):
    state = timm.create_model("test_efficientnet").state_dict()
    save_file({name: value for name, value in state.items() if "blocks.1" not in name}, tmp_path / "cut.safetensors")
    with pytest.raises(UserError, match="not a whole classifier"):
        build_model(["a"], backbone="test_efficientnet", backbone_weights=tmp_path / "cut.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet_18"}, "neither a file nor a model of timm, which has resnet"),
        ({"backbone": "resnet18.nothing"}, "no such weights"),
        ({"backbone": "resnet18", "model": "ssd300"}, "only --model pyramid"),
        ({"backbone": "missing.pth"}, "missing.pth"),
    ],
)
def test_wrong_backbones_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        build_model(["a"], **settings)


@pytest.mark.slow
def test_a_pyramid_learns_the_scenes_from_nothing(tmp_path):
    data = write_scenes(tmp_path / "scenes", {"train": 400, "val": 40})
    run = train(data, tmp_path / "run", backbone="random", input_size=96, epochs=6, val_every=6, device="cpu")
    assert run.history[-1]["ap50"] > 0.85
