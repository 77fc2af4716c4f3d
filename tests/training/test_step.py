import math

import pytest
import torch

import ssd_ext
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import pyramid_spec, standard_spec
from ssd_detector.training.batches import Batch
from ssd_detector.training.distributed import ProcessGroup
from ssd_detector.training.losses import detection_losses
from ssd_detector.training.muon import orthogonalise
from ssd_detector.training.recipes import fill_in
from ssd_detector.training.settings import Settings
from ssd_detector.training.step import Trainer
from tests.training.tiny import crops_of

CLASSIC = standard_spec("mobilenet", ["a", "b", "c"], input_size=(64, 64), sources=[0])
PYRAMID = pyramid_spec(["a", "b", "c"], (64, 64))
both_models = pytest.mark.parametrize("spec", [CLASSIC, PYRAMID], ids=["classic", "pyramid"])


def trainer(spec=CLASSIC, device="cpu", **settings):
    torch.manual_seed(0)
    asked = Settings(**{"backbone": "random", "precision": "float32"} | settings)
    filled = fill_in(asked, spec, crops_of([[0, 0, 50, 50]], count=100))
    return Trainer(SSD(spec), filled, 1000, torch.device(device), ProcessGroup())


def one_box_batch():
    images = torch.randint(0, 256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[[10.0, 10, 40, 40]], [[0, 0, 0, 0]]])
    return Batch(images, boxes, torch.tensor([[1], [0]]), torch.zeros(2, 0, 4))


@both_models
def test_background_pictures_teach(spec):
    batch = one_box_batch()._replace(boxes=torch.zeros(2, 0, 4), labels=torch.zeros(2, 0, dtype=torch.int64))
    subject = trainer(spec)
    losses = torch.stack([subject.step(batch, step) for step in range(100, 106)])
    assert 0 < losses[-1, 0] < losses[0, 0] / 2
    assert not losses[:, 1].any()


@both_models
def test_a_crowd_is_neither_object_nor_background(spec):
    model, batch = SSD(spec), one_box_batch()
    logits, offsets = (output.detach().requires_grad_() for output in model(batch.images))
    everywhere = torch.tensor([[[-500.0, -500, 500, 500]]] * 2)
    for crowds, teaches in ((None, True), (everywhere, False)):
        loss = detection_losses(model, logits, offsets, batch.boxes, batch.labels, crowds).classification
        with_object, without = torch.autograd.grad(loss, logits)[0]
        assert with_object.any()
        assert without.any() == teaches


def test_a_pyramids_losses_worked_out_on_paper():
    """Only cell 9 predicts a box that meets the object: its left half, so IoU, GIoU and quality are all 1/2."""
    model = SSD(PYRAMID)
    boxes, predicted = torch.tensor([[[0.0, 0, 32, 16]]]), torch.tensor([100.0, 100, 110, 110]).repeat(85, 1)
    predicted[9] = torch.tensor([0.0, 0, 16, 16])
    logits = torch.full((1, 85, 3), -30.0)
    logits[0, 9, 1] = torch.logit(torch.tensor(0.9))
    losses = detection_losses(model, logits, ssd_ext.encode(predicted, model.priors)[None], boxes, torch.tensor([[2]]))
    entropy = -(math.log(0.9) + math.log(0.1)) / 2
    assert [float(loss) for loss in losses] == pytest.approx([0.4 * entropy, 0.5 * 0.5, 0.5], rel=1e-4)


def test_more_negatives_add_to_the_classification_loss_alone():
    few, many = (trainer(negative_ratio=ratio, min_negatives=0).step(one_box_batch(), 0) for ratio in (0, 50))
    assert many[0] > 1.05 * few[0]
    assert many[1] == few[1]


@both_models
def test_the_localization_weight_scales_what_the_offset_heads_learn(spec, monkeypatch):
    monkeypatch.setattr("ssd_detector.training.step._MAX_GRADIENT_NORM", math.inf)
    changes = []
    for weight in (1, 3):
        subject = trainer(spec, localization_weight=weight, optimizer="sgd")
        subject.step(one_box_batch(), 100)
        changes.append(subject.model.offset_heads[0].bias.detach())
    assert changes[0].any()
    torch.testing.assert_close(changes[1], 3 * changes[0], rtol=1e-4, atol=1e-9)


def test_sgd_starts_from_zero_momentum_when_float16_skips_the_first_step():
    subject = trainer(optimizer="sgd", precision="float16")
    subject.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        subject.step(one_box_batch(), 0)
    finally:
        torch.use_deterministic_algorithms(False)
    momenta = [value for name, value in subject.optimizer_state().items() if name.endswith("momentum_buffer")]
    assert subject.scaler.get_scale() == 2.0**99
    assert len(momenta) == len(subject.parameters)
    assert not any(momentum.any() for momentum in momenta)


def test_the_papers_rates():
    subject = trainer(recipe="voc0712")
    assert [subject.rate(step) for step in (0, 660, 670, 840)] == pytest.approx([2e-5, 1e-3, 1e-4, 1e-5])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@both_models
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_step_does_not_wait_for_the_gpu(spec, precision):
    subject = trainer(spec, "cuda:0", precision=precision)
    batch = one_box_batch().to(subject.device)
    subject.step(batch, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = subject.step(batch, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.parametrize("shape", [(16, 72), (72, 16)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = u.T @ orthogonalise(u * torch.logspace(0, -1.5, 16) @ v) @ v.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < values.diag().min() < values.diag().max() < 1.25
    assert not orthogonalise(torch.zeros(shape)).any()


def test_muon_stands_still_when_float16_skips_the_first_step():
    subject = trainer(PYRAMID, precision="float16", weight_decay=0)
    subject.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    before = subject.model.pyramid.blend[0].conv.weight.clone()
    subject.step(one_box_batch(), 0)
    assert torch.equal(subject.model.pyramid.blend[0].conv.weight, before)
