"""An accelerated model stays an ordinary module, and nothing else is changed."""

import copy
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.ssd import SSD

import ssd_ext
from tests.accelerate.models import assert_same, batch, build, infer, train_step

FAMILIES = ["ssd", "retinanet", "fcos", "mask_rcnn"]


class NamedSSD(SSD):
    def describe(self):
        return "mine"


class OwnLossSSD(SSD):
    def compute_loss(self, *arguments):
        return super().compute_loss(*arguments)


def is_accelerated(model):
    part = getattr(model, "roi_heads", model)
    return part.postprocess_detections.__module__.startswith("ssd_ext")


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_changes_only_that_model_in_place(family):
    model, other = build(family), build(family)
    assert ssd_ext.accelerate(model) is model
    assert ssd_ext.accelerate(model) is model
    assert is_accelerated(model)
    assert not is_accelerated(other)
    assert not is_accelerated(build(family))
    assert isinstance(model, type(other))
    assert repr(model) == repr(other)
    assert list(model.state_dict()) == list(other.state_dict())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_copies_are_accelerated_and_independent(family, duplicate):
    model = ssd_ext.accelerate(build(family))
    images, _ = batch()
    expected = infer(model, images)
    twin = duplicate(model)
    getattr(model, "roi_heads", model).detections_per_img = 1
    nn.init.zeros_(model.backbone.fine.weight)
    assert is_accelerated(twin)
    assert_same(infer(twin, images), expected)


def test_pickles_name_things_that_stay_in_place():
    model = ssd_ext.accelerate(build("ssd"))
    rebuild, (overlay, original), _ = model.__reduce_ex__(2)
    assert f"{rebuild.__module__}.{rebuild.__name__}" == "ssd_ext.accelerated.overlay._new_module"
    assert f"{overlay.__module__}.{overlay.__name__}" == "ssd_ext.accelerated.ssd.AcceleratedSSD"
    assert original is SSD


def test_is_freed_without_the_garbage_collector():
    reference = weakref.ref(ssd_ext.accelerate(build("ssd")))
    assert reference() is None


def test_a_subclass_keeps_its_own_methods():
    model = through_pickle(ssd_ext.accelerate(build("ssd", NamedSSD)))
    assert is_accelerated(model)
    assert model.describe() == "mine"


@pytest.mark.parametrize("family", FAMILIES)
def test_distributed_data_parallel(family, tmp_path):
    images, targets = batch()
    expected_losses, expected_gradients = train_step(build(family), images, targets)
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(ssd_ext.accelerate(build(family)))
        for _ in range(2):  # A parameter without a gradient would fail the second step.
            losses, gradients = train_step(model, images, targets)
    finally:
        distributed.destroy_process_group()
    assert_same(losses, expected_losses)
    assert_same(list(gradients.values()), list(expected_gradients.values()))


def test_unknown_model():
    with pytest.raises(TypeError, match="got Sequential"):
        ssd_ext.accelerate(nn.Sequential(build("ssd")))


def test_overridden_in_a_subclass():
    with pytest.raises(TypeError, match=r"OwnLossSSD\.compute_loss, which is overridden"):
        ssd_ext.accelerate(build("ssd", OwnLossSSD))


def test_overridden_on_the_instance_leaves_the_model_whole():
    model = build("mask_rcnn")
    rpn_class = type(model.rpn)
    model.roi_heads.postprocess_detections = lambda *arguments: None
    with pytest.raises(TypeError, match=r"RoIHeads\.postprocess_detections"):
        ssd_ext.accelerate(model)
    assert type(model.rpn) is rpn_class


def test_patched_in_torchvision(monkeypatch):
    monkeypatch.setattr(RoIHeads, "assign_targets_to_proposals", lambda *arguments: None)
    with pytest.raises(TypeError, match="assign_targets_to_proposals"):
        ssd_ext.accelerate(build("mask_rcnn"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("proposal_matcher", type("Atss", (Matcher,), {})(0.5, 0.5), "proposal_matcher, got Atss"),
        ("box_coder", type("Rotated", (BoxCoder,), {})((1, 1, 1, 1)), "box_coder, got Rotated"),
        ("box_coder", BoxCoder((1, 2, 3, 3)), r"got \(1, 2, 3, 3\)"),
        ("box_coder", BoxCoder((1, 1, 1, 1), bbox_xform_clip=2), "bbox_xform_clip, got 2"),
    ],
)
def test_customised_parts_are_refused_before_and_after(name, value, message):
    before, after = build("ssd"), ssd_ext.accelerate(build("ssd"))
    setattr(before, name, value)
    setattr(after, name, value)
    with pytest.raises(TypeError, match=message):
        ssd_ext.accelerate(before)
    with pytest.raises(TypeError, match=message):
        after(*batch())


def test_own_anchor_generator_must_repeat_its_anchors():
    class Shifted(DefaultBoxGenerator):
        shift = 0

        def forward(self, *arguments):
            return [anchors + self.shift * i for i, anchors in enumerate(super().forward(*arguments))]

    model = ssd_ext.accelerate(build("ssd"))
    model.anchor_generator.__class__ = Shifted
    assert_same(model(*batch()), build("ssd")(*batch()))
    model.anchor_generator.shift = 1
    with pytest.raises(TypeError, match="Shifted's differ"):
        model(*batch())


@pytest.mark.parametrize("family", ["ssd", "faster_rcnn"])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused(family):
    with pytest.raises(TypeError, match="TorchScript"):
        torch.jit.script(ssd_ext.accelerate(build(family)))


def test_importing_ssd_ext_does_not_import_torchvision():
    code = "import sys; from ssd_ext import accelerate; sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
