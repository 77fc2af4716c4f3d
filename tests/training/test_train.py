import csv
import json
import shutil

import pytest
import torch
from torchvision.models.detection import ssd300_vgg16

from ssd_detector import UserError, demo, train, validate
from ssd_detector.data import load_dataset
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.scenes import write_scenes
from tests.training.tiny import PYRAMID, TINY, assert_same_weights


def test_run_folder(finished, scenes):
    assert {file.name for file in finished.folder.iterdir()} == {
        *("settings.json", "metrics.csv", "loss.png", "precision_recall.png", "batch.jpg"),
        *("last.safetensors", "best.safetensors", "state.safetensors"),
    }
    record = json.loads((finished.folder / "settings.json").read_text())
    assert (record["format_version"], record["settings"]["optimizer"]) == (2, "adamw")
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


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_failed_overwrite_leaves_the_run_whole(finished, scenes, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    with pytest.raises(UserError, match="not finite"):
        train(scenes, folder, overwrite=True, **TINY | {"learning_rate": 1e30})
    with pytest.raises(UserError, match=r"would delete .*best.safetensors"):
        train(scenes, folder, overwrite=True, weights=folder / "best.safetensors")
    assert contents(folder) == contents(finished.folder)


@pytest.mark.parametrize("name", ["settings.json", "metrics.csv", "best.safetensors"])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_files_that_are_no_run_are_left_alone(name, option, scenes, tmp_path):
    (tmp_path / name).write_text('{"tabSize": 2}')
    with pytest.raises(UserError, match=f"holds {name}, but no run"):
        train(scenes, tmp_path, **TINY | {option: True})
    assert contents(tmp_path) == {name: b'{"tabSize": 2}'}


def test_a_live_run_keeps_others_out_and_reports_each_epoch(scenes, tmp_path):
    rows = []

    def intrude(row):
        rows.append(row)
        with pytest.raises(UserError, match="another run"):
            train(scenes, tmp_path, overwrite=True, **TINY)

    assert train(scenes, tmp_path, on_epoch=intrude, **TINY | {"epochs": 2}).history == rows


def test_the_weights_record_their_epoch_score_and_pictures(finished, scenes):
    provenance, samples = load_weights(finished.best).provenance, load_dataset(scenes).split("train")
    assert (provenance.epoch, provenance.ap) == (finished.best_row["epoch"], finished.best_row["ap"])
    assert provenance.trained_on == {sample.fingerprint() for sample in samples}
    assert provenance.most_objects == max(len(sample.boxes) for sample in samples)


def test_training_on_a_dataset_built_in_python(scenes, tmp_path):
    run = train(load_dataset(scenes).filter(classes=["disc"]), tmp_path, **PYRAMID | {"epochs": 1})
    assert load_weights(run.last).spec.class_names == ("disc",)
    with pytest.raises(UserError, match="pass it again"):
        train(out=tmp_path, resume=True)


def test_training_on_tiles_is_recorded_in_the_weights(scenes, tmp_path, capsys):
    assert load_weights(train(scenes, tmp_path, tile=128, **TINY | {"epochs": 1}).last).spec.tile == 128
    assert "tiles of 128 pixels" in capsys.readouterr().err


def test_without_validation_images_the_last_weights_are_the_best(scenes, tmp_path):
    run = train(scenes, tmp_path, train_split="train+val", **TINY | {"epochs": 2})
    assert "ap" not in run.history[-1]
    assert_same_weights(run.best, run.last)


def test_validation_images_are_trained_on_only_when_both_splits_say_so(scenes, tmp_path, capsys):
    run = train(scenes, tmp_path / "all", train_split="all", val_split="val", **TINY | {"epochs": 1})
    assert load_weights(run.last).provenance.trained_on == {
        s.fingerprint() for s in load_dataset(scenes).split("train")
    }
    assert "also trained on" not in capsys.readouterr().err
    train(scenes, tmp_path / "same", train_split="val", val_split="val", **TINY | {"epochs": 1})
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


@pytest.mark.slow
def test_a_short_demo_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ssd-demo").mkdir()
    result = demo(epochs=3, scenes=256)
    assert result.picture.resolve() == (tmp_path / "ssd-demo-2" / "detections.jpg").resolve()
    assert result.picture.is_file()
    assert result.scores.ap50 > 0.15
    assert len(result.timings) == 3
