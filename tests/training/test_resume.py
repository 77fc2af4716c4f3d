import errno
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

from ssd_detector import UserError, train
from ssd_detector.data import load_dataset
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.step import Trainer
from tests.training.tiny import PYRAMID, TINY, as_arguments, assert_same_weights


@pytest.mark.parametrize("failing_write", [1, 2, 4, 9, 10, 13])
def test_resuming_after_a_full_disk_gives_the_unbroken_run(failing_write, finished, scenes, tmp_path, monkeypatch):
    writes = iter(range(1, 100))

    def fsync(descriptor):
        if next(writes) == failing_write:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        train(scenes, tmp_path, **TINY)
    assert not list(tmp_path.glob(".*"))
    run = train(scenes, tmp_path, resume=True, **TINY)
    assert_same_weights(run.last, finished.last)
    assert_same_weights(run.best, finished.best)
    assert [row["classification_loss"] for row in run.history] == [
        row["classification_loss"] for row in finished.history
    ]


@pytest.mark.slow
def test_resuming_after_a_kill_gives_the_unbroken_run(finished, scenes, tmp_path):
    command = [sys.executable, "-m", "ssd_detector", "train", scenes, "--out", tmp_path, *as_arguments(TINY)]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}) as process:
        while process.poll() is None and not (tmp_path / "metrics.csv").exists():
            time.sleep(0.01)
        while process.poll() is None and (tmp_path / "metrics.csv").read_text().count("\n") < 3:
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    assert_same_weights(train(scenes, tmp_path, resume=True, workers=1).last, finished.last)


def test_a_loss_that_is_not_finite_leaves_the_last_good_weights(finished, scenes, tmp_path, monkeypatch):
    rate = Trainer.rate
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "rate", lambda self, step: float("inf") if step == 4 else rate(self, step))
        with pytest.raises(UserError, match="not finite in epoch 2"):
            train(scenes, tmp_path, **TINY)
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path / "last.safetensors").parameters())
    assert_same_weights(train(scenes, tmp_path, resume=True).last, finished.last)


def test_a_finished_run_can_be_lengthened_but_not_altered(finished, scenes, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    assert_same_weights(train(scenes, folder, resume=True).last, finished.last)
    for change, message in [({"batch_size": 2}, "--batch-size 2"), ({"epochs": 2}, "already finished 3")]:
        with pytest.raises(UserError, match=message):
            train(scenes, folder, resume=True, **change)
    assert len(train(scenes, folder, resume=True, epochs=4).history) == 4


def test_resuming_never_replaces_weights_whose_state_is_gone(finished, scenes, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run", ignore=shutil.ignore_patterns("state*"))
    with pytest.raises(UserError, match=r"without .*state"):
        train(scenes, folder, resume=True)


def interrupt(row):
    raise KeyboardInterrupt


def test_an_interrupted_pyramid_goes_on_from_its_folder_alone(scenes, tmp_path):
    settings = PYRAMID | {"epochs": 2, "classes": ["square", "disc"]}
    with pytest.raises(KeyboardInterrupt, match=r"ssd train --resume --out '.*my run'"):
        train(scenes, tmp_path / "my run", on_epoch=interrupt, **settings)
    resumed = train(tmp_path / "my run", resume=True)
    assert load_weights(resumed.last).spec.class_names == ("square", "disc")
    assert_same_weights(resumed.last, train(scenes, tmp_path / "unbroken", **settings).last)


def test_resuming_takes_the_same_pictures_anywhere_and_no_others(finished, scenes, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    moved = shutil.copytree(load_dataset(scenes).split("train")[0].image.parents[2], tmp_path / "moved")
    assert len(train(moved, folder, resume=True, epochs=4).history) == 4
    first, other = load_dataset(moved).split("train")[0], write_scenes(tmp_path / "other", {"val": 2, "train": 40})
    shutil.copy(load_dataset(other).split("train")[-1].image, first.image)
    with pytest.raises(UserError, match="other images or boxes"):
        train(moved, folder, resume=True, epochs=5)


def test_resuming_notices_a_setting_given_at_its_default(scenes, tmp_path):
    train(scenes, tmp_path, **TINY | {"epochs": 1, "seed": 7})
    with pytest.raises(UserError, match="--seed 0"):
        train(out=tmp_path, resume=True, seed=0)


def test_resuming_keeps_the_saved_device(finished, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run")
    settings = folder / "settings.json"
    settings.write_text(settings.read_text().replace('"cpu"', '"cuda:99"'))
    with pytest.raises(UserError, match="cuda:99"):
        train(out=folder, resume=True)
    assert len(train(out=folder, resume=True, device="cpu", epochs=4).history) == 4
