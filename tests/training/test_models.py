import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ssd_detector import UserError
from ssd_detector.model.backbones import LAYOUTS, vgg
from ssd_detector.model.fitting import fit_priors
from ssd_detector.model.layers import SmallMapConv
from ssd_detector.model.network import SSD
from ssd_detector.model.pretrained import pretrained_model
from ssd_detector.model.spec import standard_spec

VOC = [f"class {label}" for label in range(20)]


def with_random_statistics(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1)
            layer.bias.data.normal_(0, 0.1)
    return model.eval()


@pytest.mark.parametrize(
    ("architecture", "grids", "priors"),
    [
        ("ssd300", [38, 19, 10, 5, 3, 1], 8732),
        ("ssd512", [64, 32, 16, 8, 4, 2, 1], 24564),
        ("mobilenet", [38, 19, 10, 5, 3, 2, 1], 8766),
        ("mobilenet-small", [19, 10, 5, 3, 2, 1], 2268),
    ],
)
def test_grids_and_prior_counts(architecture, grids, priors):
    model = SSD(standard_spec(architecture, VOC))
    assert model.grids == [(side, side) for side in grids]
    assert model.priors.shape == (priors, 4)


@pytest.mark.parametrize(("classes", "parameters"), [(20, 26_285_486), (90, 35_641_826)])
def test_ssd300_parameter_count(classes, parameters):
    model = SSD(standard_spec("ssd300", [str(label) for label in range(classes)]))
    assert sum(weight.numel() for weight in model.parameters()) == parameters


def test_voc_priors_worked_out_on_paper():
    priors = SSD(standard_spec("ssd300", VOC, prior_sizes="voc")).priors
    long, short = 30 * math.sqrt(2), 30 / math.sqrt(2)
    torch.testing.assert_close(
        priors[:4, 2:] - priors[:4, :2], torch.tensor([[30, 30], [long, long], [long, short], [short, long]])
    )
    centres = (priors[:, :2] + priors[:, 2:]) / 2
    torch.testing.assert_close(centres[[0, 4, 38 * 4, -1]], torch.tensor([[4.0, 4], [12, 4], [4, 12], [150, 150]]))


@pytest.mark.parametrize("architecture", LAYOUTS)
def test_any_input_size_gives_a_row_per_prior(architecture):
    model = SSD(standard_spec(architecture, ["a", "b"], input_size=(65, 111)))
    logits, offsets = model(torch.zeros(1, 3, 65, 111, dtype=torch.uint8))
    assert logits.shape == (1, len(model.priors), 3)
    assert offsets.shape == (1, len(model.priors), 4)
    centres = (model.priors[:, :2] + model.priors[:, 2:]) / 2
    torch.testing.assert_close(centres.mean(dim=0), torch.tensor([55.5, 32.5]))


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (2, 2)])
def test_bfloat16_gradients_on_maps_smaller_than_the_kernel(size):
    torch.manual_seed(0)
    layer = SmallMapConv(64, 128, 3, 2, 1).bfloat16().to(memory_format=torch.channels_last)
    features = torch.randn(8, 64, *size).bfloat16().to(memory_format=torch.channels_last)
    exact = layer.weight.detach().double().requires_grad_()
    torch.nn.functional.conv2d(features.double(), exact, stride=2, padding=1).sum().backward()
    for _ in range(5):  # unwritten memory is at first often zero
        (gradient,) = torch.autograd.grad(layer(features).sum(), layer.weight)
        torch.testing.assert_close(gradient.double(), exact.grad, atol=0.05, rtol=0.02)


def test_a_larger_input_reaches_smaller_objects_as_ssd512_does():
    squares = [cell[0][0] for cell in standard_spec("mobilenet", VOC, input_size=(512, 512)).priors.shapes]
    assert squares[0] == 21
    assert squares == pytest.approx(LAYOUTS["ssd512"].sizes[:-1], rel=0.12)


def test_conv7_alone_takes_over_every_prior_shape_and_has_no_idle_layer():
    model = SSD(standard_spec("ssd300", ["a"], input_size=(64, 64), sources=[1]))
    assert [len(cell) for cell in model.spec.priors.shapes] == [30]
    sum(output.sum() for output in model(torch.zeros(1, 3, 64, 64))).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_full_fc6_and_fc7_keep_the_prior_count():
    with torch.device("meta"):
        model = SSD(standard_spec("ssd300", VOC, atrous=False))
    assert len(model.priors) == 8732
    assert model.stages[2].fc6.weight.shape == (4096, 512, 7, 7)


@pytest.mark.parametrize(("ratios", "per_cell"), [((2,), [4] * 6), ((), [2] * 6)])
def test_fewer_aspect_ratios(ratios, per_cell):
    assert [len(cell) for cell in standard_spec("ssd300", VOC, aspect_ratios=ratios).priors.shapes] == per_cell


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_size": (8, 300)}, "8x300"),
        ({"sources": [9]}, r"\[9\]"),
        ({"sources": []}, "source maps"),
        ({"aspect_ratios": [0.5]}, "0.5"),
        ({"atrous": False}, "not mobilenet"),
    ],
)
def test_impossible_specs_are_named(options, message):
    with pytest.raises(UserError, match=message):
        standard_spec("mobilenet", VOC, **options)


def test_folding_for_inference_equals_batch_normalisation():
    torch.manual_seed(0)
    layer = with_random_statistics(SSD(standard_spec("mobilenet", ["a"]))).stages[0][0]
    images = torch.randn(2, 3, 9, 9)
    expected = layer.activation(layer.norm(layer.conv(images)))
    torch.testing.assert_close(layer(images), expected)
    torch.testing.assert_close(layer.folded()(images), expected)


def test_frozen_layers_keep_weights_and_statistics():
    model = SSD(standard_spec("mobilenet", ["a"], input_size=(64, 64)))
    model.freeze(3)
    model.train()(torch.rand(2, 3, 64, 64) * 255)[0].sum().backward()
    stem, later = model.stages[0][0], model.stages[1][0]
    assert stem.conv.weight.grad is None
    assert not stem.norm.running_mean.any()
    assert later.conv.weight.grad.any()
    assert later.norm.running_mean.any()


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_mobilenet_equals_the_classifier_it_was_loaded_from(library, tmp_path):
    torch.manual_seed(0)
    module = pytest.importorskip(library)
    classifier = module.create_model("mobilenetv2_100") if library == "timm" else module.models.mobilenet_v2()
    torch.save(with_random_statistics(classifier).state_dict(), tmp_path / "classifier.pth")
    model = pretrained_model(standard_spec("mobilenet", ["a"]), str(tmp_path / "classifier.pth"))
    images = torch.randn(1, 3, 70, 70)
    expected = (classifier.forward_features if library == "timm" else classifier.features)(images)
    assert expected.std() > 0.01
    torch.testing.assert_close(model.for_inference().stages(images)[2], expected, atol=1e-3, rtol=1e-3)


def test_fc6_and_fc7_are_subsampled_from_the_classifier():
    stages = SSD(standard_spec("ssd300", ["a"])).stages
    convolutions = [layer for layer in stages[:2].modules() if isinstance(layer, torch.nn.Conv2d)]
    state = {
        f"features.{index}.{key}": torch.full_like(value, index)
        for index, layer in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), convolutions, strict=False)
        for key, value in layer.state_dict().items()
    }
    count = torch.arange(4096.0)
    state["pre_logits.fc1.weight"] = torch.arange(49.0).view(7, 7).expand(4096, 512, 7, 7)
    state["pre_logits.fc2.weight"] = count.view(4096, 1, 1).expand(4096, 4096, 1, 1)
    state["pre_logits.fc1.bias"] = state["pre_logits.fc2.bias"] = count
    vgg.load_classifier(stages, state)
    assert stages[1].conv5_3.weight.unique().tolist() == [28]
    assert stages[1].fc6.weight[5, 7].tolist() == [[0, 3, 6], [21, 24, 27], [42, 45, 48]]
    assert torch.equal(stages[1].fc6.bias, count[::4])
    assert torch.equal(stages[1].fc7.weight[3].flatten(), count[::4])


def test_a_wrong_backbone_file_is_named(tmp_path):
    spec = standard_spec("mobilenet-small", ["a"])
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    (tmp_path / "text.pth").write_text("not weights")
    for name in ("other.safetensors", "text.pth", "missing.pth"):
        with pytest.raises(UserError, match=name):
            pretrained_model(spec, str(tmp_path / name))


def test_a_vgg_file_of_torchvisions_needs_its_pixel_scale(tmp_path):
    spec = standard_spec("ssd300", ["a"], input_size=(64, 64), sources=[0, 1])
    convolutions = [layer for layer in SSD(spec).stages.modules() if isinstance(layer, torch.nn.Conv2d)]
    state = {
        f"features.{index}.{key}": value
        for index, layer in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), convolutions, strict=False)
        for key, value in layer.state_dict().items()
    }
    missing = torch.tensor(math.nan)
    for layer, inputs in (("classifier.0", 512 * 49), ("classifier.3", 4096)):
        state |= {f"{layer}.weight": missing.expand(4096, inputs), f"{layer}.bias": missing.expand(4096)}
    unnamed, published = tmp_path / "vgg.pth", tmp_path / "vgg16_features-amdegroot-88682ab5.pth"
    for path in (unnamed, published):
        torch.save(state, path)
    with pytest.raises(UserError, match="--pixel-scale 0-255"):
        pretrained_model(spec, str(unnamed))
    assert pretrained_model(spec, str(unnamed), "normalised").spec.preprocessing == spec.preprocessing
    for model in (pretrained_model(spec, str(unnamed), "0-255"), pretrained_model(spec, str(published))):
        assert model.std.flatten().tolist() == [1, 1, 1]
        assert model(torch.zeros(1, 3, 64, 64))[0].isfinite().all()


def test_fitted_priors_move_to_the_boxes_and_keep_the_network_size():
    spec = standard_spec("mobilenet", ["pole"])
    poles = np.tile([[6 / 300, 60 / 300]], (200, 1))
    fitted = fit_priors(spec, poles)
    assert fitted == fit_priors(spec, poles)
    assert fitted.priors.shapes[1:] == spec.priors.shapes[1:]
    assert len(set(fitted.priors.shapes[0])) == 4
    np.testing.assert_allclose(fitted.priors.shapes[0], [(6, 60)] * 4, rtol=0.25)


def test_fitting_to_few_boxes_changes_nothing():
    spec = standard_spec("mobilenet", ["a"])
    assert fit_priors(spec, np.empty((0, 2))) == fit_priors(spec, np.full((3, 2), 0.1)) == spec
