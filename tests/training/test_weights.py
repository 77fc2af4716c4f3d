import json
import zlib

import pytest
import torch
from safetensors.torch import save_file

from ssd_detector import UserError
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import pyramid_spec, standard_spec
from ssd_detector.model.weights import load_weights, save_weights
from ssd_detector.training.initial_model import retarget

VERSION_1 = {
    "format_version": 1,
    "architecture": "mobilenet",
    "class_names": ["café", "猫"],
    "input_size": [64, 96],
    "sources": [0],
    "priors": {"shapes": [[[10, 20], [30, 30]]], "steps": None, "clip": "none"},
    "preprocessing": {"mean": [1, 2, 3], "std": [4, 5, 6], "antialias": False},
    "atrous": True,
}


@pytest.fixture
def model():
    return SSD(standard_spec("mobilenet", ["cat", "dog", "owl"], input_size=(64, 96), sources=[0], aspect_ratios=[]))


def write_version(path, version, **changes):
    layers = SSD(standard_spec("mobilenet", ["a", "b"], sources=[0])).state_dict()
    heads = {"score_heads.0": 6, "offset_heads.0": 8}
    layers |= {f"{name}.weight": torch.zeros(size, 192, 3, 3) for name, size in heads.items()}
    layers |= {f"{name}.bias": torch.zeros(size) for name, size in heads.items()}
    save_file(layers, path, {"ssd_detector": json.dumps(VERSION_1 | {"format_version": version} | changes)})


def test_round_trip(model, tmp_path):
    save_weights(model, tmp_path / "model.safetensors")
    loaded = load_weights(tmp_path / "model.safetensors")
    assert loaded.spec == model.spec
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_version_1_metadata_opens(tmp_path):
    write_version(tmp_path / "old.safetensors", 1)
    model = load_weights(tmp_path / "old.safetensors")
    assert model.spec.class_names == ("café", "猫")
    assert model.priors[0].tolist() == [-1, -6, 9, 14]
    assert model.std.flatten().tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("architecture", "checksum"),
    [("mobilenet", 2696801423), ("mobilenet-small", 1596229), ("ssd300", 1177469943), ("ssd512", 1698202866)],
)
def test_version_1_tensor_names_and_shapes(architecture, checksum):
    """If this fails, saved files no longer open: raise the format version and convert the old one."""
    state = SSD(standard_spec(architecture, ["a"])).state_dict()
    assert (
        zlib.crc32(json.dumps({name: value.shape for name, value in state.items()}, sort_keys=True).encode())
        == checksum
    )


def test_faulty_files_are_named(model, tmp_path):
    write_version(tmp_path / "newer.safetensors", 3)
    save_weights(model, tmp_path / "cut.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "cut.safetensors").read_bytes()[:5000])
    for name, cause in [
        ("newer.safetensors", "version 3"),
        ("cut.safetensors", "truncated"),
        ("no", "no such"),
        ("", "best"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_weights(tmp_path / name)


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "ssd-resnet"},
        {"input_size": [10**6, 10**6]},
        {"class_names": ["a"] * 60_000},
        {"class_names": [1, None]},
        {"sources": [10**9]},
        {"sources": []},
        {"priors": {"shapes": [[[10, 20]] * 100_000]}},
        {"priors": {"shapes": [[[float("nan"), 20], [30, 30]]]}},
        {"priors": {"shapes": [[[10, 20], [30, 30]]], "steps": []}, "tile": 1},
        {"preprocessing": {"std": [0, 0, 0]}},
        {"architecture": "pyramid", "width": 10**6},
        {"architecture": "pyramid", "width": 64, "timm_model": "hf-hub:someone/something"},
        {"provenance": 7},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_absurd_metadata_is_refused(changes, tmp_path):
    write_version(tmp_path / "absurd.safetensors", 2, **changes)
    with pytest.raises(UserError, match=r"absurd.safetensors does not hold the weights of a model"):
        load_weights(tmp_path / "absurd.safetensors")


def test_weights_that_are_not_finite_are_refused(model, tmp_path):
    model.offset_heads[0].bias.data[0] = float("inf")
    save_weights(model, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"offset_heads.0.bias holds NaN or infinity"):
        load_weights(tmp_path / "model.safetensors")


def test_other_classes_replace_only_the_score_heads(model):
    before, after = model.state_dict(), retarget(model, ["x", "y", "z"]).state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["score_heads.0.weight"]


def test_a_pyramid_keeps_the_scores_of_known_classes():
    model, images = SSD(pyramid_spec(["cat", "dog", "owl"], (64, 64))).eval(), torch.rand(2, 3, 64, 64) * 255
    torch.testing.assert_close(retarget(model, ["Owl", "cat"]).eval()(images)[0], model(images)[0][..., [2, 0]])


def test_known_classes_keep_their_scores_in_any_order(model):
    images = torch.rand(2, 3, 64, 96) * 255
    torch.testing.assert_close(retarget(model, ["Owl", "cat"])(images)[0], model(images)[0][..., [0, 3, 1]])


def test_fine_tuning_at_a_new_input_size(model):
    larger = retarget(model, model.spec.class_names, (128, 192))
    assert larger.grids == [(16, 24)]
    assert larger.spec.priors.shapes[0][0] == (21, 21)
    assert larger.spec.priors.shapes[0][-1] == pytest.approx((157, 157), abs=2)  # the whole input
