import numpy as np
import pytest
import torch
from PIL import Image

from ssd_detector import UserError
from ssd_detector.data import Dataset, load_dataset
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.model.spec import pyramid_spec
from ssd_detector.tools.scenes import write_scenes
from ssd_detector.training.batches import Batches
from ssd_detector.training.crops import training_crops
from ssd_detector.training.distributed import ProcessGroup
from tests.training.tiny import crops_of

PLAIN = Augmentation(pyramid_spec(["a", "b", "c"], (64, 64)), "none")


def load(crops, batch_size, steps, group=None, workers=0):
    batches = Batches(crops, PLAIN, batch_size, 0, group or ProcessGroup())
    with batches.load(range(steps), workers, torch.device("cpu")) as loaded:
        return list(loaded)


def test_an_epoch_shows_every_image_and_processes_share_each_batch(scenes):
    crops = training_crops(load_dataset(scenes).split("train"))
    whole = load(crops, 4, 3)
    assert len({image.numpy().tobytes() for batch in whole for image in batch.images}) == len(crops) == 10
    for rank in range(3):
        assert torch.equal(load(crops, 4, 2, ProcessGroup(rank, 3))[1].images, whole[1].images[rank::3])


@pytest.mark.parametrize(("style", "ignoring"), [("mosaic", [False] * 7 + [True] * 3), ("mild", [False] * 10)])
def test_a_run_with_mosaics_ends_by_ignoring_cut_objects(scenes, style, ignoring):
    crops = training_crops(load_dataset(scenes).split("train"))
    augmentation = Augmentation(PLAIN.spec, style, 1, crop_size=(32, 32))
    batches = Batches(crops, augmentation, len(crops), 0, ProcessGroup(), epochs=10)
    with batches.load(range(10), 0, torch.device("cpu")) as loaded:
        assert [bool(batch.crowds.numel()) for batch in loaded] == ignoring


def test_an_image_that_vanishes_is_named_in_one_line(tmp_path):
    samples = load_dataset(write_scenes(tmp_path, {"train": 2, "val": 2})).split("train")
    samples[0].image.unlink()
    with pytest.raises(UserError, match=rf"^[^\n]*{samples[0].image.name}[^\n]*$"):
        load(training_crops(samples), 2, 1, workers=1)


def test_tiles_show_objects_at_full_resolution(tmp_path):
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[200:210, 330:350] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    dataset = Dataset.from_boxes([tmp_path / "a.png"], [[[330, 200, 350, 210]]], [["a"]], split="train")
    tiles = [crop for crop in training_crops(dataset.split("train"), 64)[1:] if len(crop.boxes)]
    (batch,) = load(tiles, len(tiles), 1)
    for image, (box,) in zip(batch.images, batch.boxes, strict=True):
        rows, columns = np.nonzero(image[0].numpy() > 128)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(box.tolist(), abs=1e-3)
    assert (batch.boxes[:, 0, 2] - batch.boxes[:, 0, 0]).max() == pytest.approx(20)


def test_most_empty_tiles_are_left_out():
    whole, *tiles = crops_of([[10, 10, 30, 30]], (4000, 3000), tile=500, count=1)
    assert whole.is_whole
    assert [len(tile.boxes) for tile in tiles] == [1]
    tiles = crops_of([[10, 10, 30, 30]], (4000, 3000), tile=500, count=8)[8:]
    assert [len(tile.boxes) for tile in tiles] == [1] * 8 + [0] * 2
