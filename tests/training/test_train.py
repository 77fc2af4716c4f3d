import csv
import json
import shutil

import pytest
import torch
from torchvision.models.detection import ssd300_vgg16

from ssd_detector import UserError, demo, train, validate
from ssd_detector.data import load_dataset
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.batches import Batch, Batches
from ssd_detector.training.distributed import Team
from ssd_detector.training.settings import Settings, resolve
from ssd_detector.training.step import Learner
from tests.training.tiny import TINY, assert_same_weights

SPEC = standard_spec("mobilenet", ["a", "b", "c"], input_size=(64, 64), sources=[0])
CPU = Team(torch.device("cpu"))


def learner(team=CPU, **settings):
    return Learner(SSD(SPEC), resolve(Settings(backbone="random", **settings), "mobilenet", 100), 1000, team)


def one_box_batch():
    boxes = torch.tensor([[[10.0, 10, 40, 40]], [[0, 0, 0, 0]]])
    return Batch(torch.randint(0, 256, (2, 3, 64, 64), dtype=torch.uint8), boxes, torch.tensor([[1], [0]]))


def test_run_folder(finished, scenes):
    assert {file.name for file in finished.folder.iterdir()} == {
        *("settings.json", "metrics.csv", "loss.png", "precision_recall.png", "batch.jpg"),
        *("last.safetensors", "best.safetensors", "state.safetensors"),
    }
    record = json.loads((finished.folder / "settings.json").read_text())
    assert (record["format_version"], record["settings"]["optimizer"]) == (1, "adamw")
    rows = list(csv.DictReader((finished.folder / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert validate(finished.best, scenes).ap == pytest.approx(max(float(row["ap"]) for row in rows), abs=1e-6)


def test_an_existing_run_is_replaced_only_when_asked(finished, scenes, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        train(scenes, folder, **TINY)
    with pytest.raises(UserError, match="no split"):
        train(scenes, folder, overwrite=True, train_split="typo", **TINY)
    assert_same_weights(folder / "last.safetensors", finished.last)
    assert len(train(scenes, folder, overwrite=True, **TINY | {"epochs": 1}).history) == 1
    assert (folder / "notes.txt").read_text() == "mine"


def test_without_validation_images_the_last_weights_are_the_best(scenes, tmp_path):
    run = train(scenes, tmp_path, train_split="train+val", **TINY | {"epochs": 2})
    assert "ap" not in run.history[-1]
    assert_same_weights(run.best, run.last)


def test_validating_on_training_images_is_pointed_out(scenes, tmp_path, capsys):
    train(scenes, tmp_path, train_split="all", val_split="val", **TINY | {"epochs": 1})
    assert "5 validation images are also trained on" in capsys.readouterr().err


def test_fine_tuning_a_torchvision_checkpoint(scenes, tmp_path):
    foreign = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=3).state_dict()
    torch.save(foreign, tmp_path / "ssd.pth")
    settings = {"input_size": 64, "epochs": 1, "batch_size": 5, "train_split": "val", "device": "cpu"}
    model = load_weights(train(scenes, tmp_path / "run", weights=tmp_path / "ssd.pth", **settings).last)
    assert model.spec.class_names == ("disc", "square", "triangle")
    assert not model.spec.preprocessing.antialias
    assert torch.equal(model.stages[0].conv1_1.weight, foreign["backbone.features.0.weight"])
    torch.testing.assert_close(
        model.offset_heads[0].weight, foreign["head.regression_head.module_list.0.weight"], atol=1e-3, rtol=0
    )


def test_fine_tuning_starts_from_the_weights(finished, scenes, tmp_path):
    run = train(scenes, tmp_path / "a", weights=finished.last, epochs=1, learning_rate=0, device="cpu")
    before, after = (dict(load_weights(path).named_parameters()) for path in (finished.last, run.last))
    torch.testing.assert_close(after, before)
    for clash in ({"model": "ssd300"}, {"priors": "fit"}):
        with pytest.raises(UserError, match=f"--{next(iter(clash))}"):
            train(scenes, tmp_path / "b", weights=finished.last, **clash)


def test_fitted_priors_are_kept_in_the_weights(tmp_path):
    data = write_scenes(tmp_path / "scenes", {"train": 120, "val": 2})
    settings = TINY | {"epochs": 1, "batch_size": 40, "sources": (0,), "aspect_ratios": ()}
    spec = load_weights(train(data, tmp_path / "run", priors="fit", **settings).last).spec
    assert all(64 * 0.1 < side < 64 * 0.6 for shape in spec.priors.shapes[0] for side in shape)


def test_an_epoch_shows_every_image_and_processes_share_each_batch(scenes):
    samples, augmentation = load_dataset(scenes).split("train"), Augmentation(SPEC, "none")
    whole = Batches(samples, augmentation, 4, 0, CPU)
    assert len({image.numpy().tobytes() for step in range(3) for image in whole[step].images}) == len(samples) == 10
    for rank in range(3):
        assert torch.equal(
            Batches(samples, augmentation, 4, 0, Team(CPU.device, rank, 3))[1].images, whole[1].images[rank::3]
        )


def test_an_image_that_vanishes_is_named_in_one_line(tmp_path):
    samples = load_dataset(write_scenes(tmp_path, {"train": 2, "val": 2})).split("train")
    samples[0].image.unlink()
    with pytest.raises(UserError, match=r"^[^\n]*0000.jpg[^\n]*$"):
        next(Batches(samples, Augmentation(SPEC), 2, 0, CPU).load(range(1), 1, CPU.device))


def test_background_pictures_teach():
    batch = Batch(one_box_batch().images, torch.zeros(2, 0, 4), torch.zeros(2, 0, dtype=torch.int64))
    subject = learner()
    losses = torch.stack([subject.step(batch, step) for step in range(100, 106)])
    assert 0 < losses[-1, 0] < losses[0, 0] / 2
    assert not losses[:, 1].any()


def test_the_papers_schedule():
    settings = resolve(Settings(recipe="voc0712"), "ssd300", 16_551)
    assert (settings.optimizer, settings.batch_size, settings.epochs, settings.priors) == ("sgd", 32, 232, "voc")
    subject = learner(recipe="voc0712")
    assert [subject.rate(step) for step in (0, 660, 670, 840)] == pytest.approx([2e-5, 1e-3, 1e-4, 1e-5])


@pytest.mark.parametrize(
    "wrong", [{"epochs": 0}, {"learning_rate": float("nan")}, {"zoom_out": 0.5}, {"optimizer": "lion"}]
)
def test_wrong_settings_quote_their_value(wrong):
    with pytest.raises(UserError, match=str(*wrong.values())):
        Settings(**wrong).check()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_step_does_not_wait_for_the_gpu(precision):
    team = Team(torch.device("cuda", 0))
    subject, batch = learner(team, precision=precision), one_box_batch().to(team.device)
    subject.step(batch, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = subject.step(batch, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.slow
def test_a_short_demo_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ssd-demo").mkdir()
    result = demo(epochs=3, scenes=256)
    assert result.picture.resolve() == (tmp_path / "ssd-demo-2" / "detections.jpg").resolve()
    assert result.picture.is_file()
    assert result.scores.ap50 > 0.15
    assert len(result.timings) == 3
