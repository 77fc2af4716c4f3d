import numpy as np
import pytest
import torch

from ssd_detector.data.augmentation import CROWD, Augmentation, Source
from ssd_detector.model.spec import Preprocessing, standard_spec

SPEC = standard_spec("mobilenet", ["a"], input_size=(96, 128))
BOX = np.array([[0.1, 0.3, 0.45, 0.8]])
CANVAS = torch.tensor(Preprocessing().mean).round().view(3, 1, 1)


def red_box_on_green():
    pixels = torch.zeros(3, 200, 300, dtype=torch.uint8)
    pixels[1] = 200
    pixels[:, 60:160, 30:135] = torch.tensor([200, 0, 0]).view(3, 1, 1)
    return pixels


def examples(style, zoom_out, boxes=BOX, count=200, labels=None, weights=None, **options):
    augment, pixels = Augmentation(SPEC, style, zoom_out, **options), red_box_on_green()
    labels = np.arange(1, len(boxes) + 1) if labels is None else np.array(labels)
    return [augment(Source(pixels, boxes, labels, weights), np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("style", ["none", "mirror", "mild", "paper"])
def test_boxes_stay_on_their_objects(style):
    kept = [(view, boxes[0]) for view, boxes, _ in examples(style, 3) if len(boxes)]
    assert len(kept) > 150
    for view, box in kept:
        assert (view.shape, view.dtype) == ((3, 96, 128), torch.uint8)
        rows, columns = np.nonzero((view[0].int() - view[1] > 20).numpy())
        np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], box, atol=1.6)


def test_none_only_stretches_and_mirror_flips_about_half():
    np.testing.assert_allclose(examples("none", 1, count=1)[0][1], BOX * (128, 96, 128, 96), rtol=1e-6)
    assert 75 < sum(boxes[0, 0] > 64 for _, boxes, _ in examples("mirror", 1)) < 125


@pytest.mark.parametrize("style", ["mild", "paper"])
def test_canvas_shows_only_when_zooming_out(style):
    with_canvas = [
        sum(bool((view == CANVAS).all(dim=0).any()) for view, _, _ in examples(style, zoom)) for zoom in (1, 4)
    ]
    assert with_canvas[0] == 0
    assert 60 < with_canvas[1] < 190


def test_paper_crops_keep_an_object_and_say_which():
    boxes = np.array([[0.0, 0.0, 0.1, 0.1], [0.5, 0.5, 0.9, 0.9]])
    results = examples("paper", 4, boxes)
    assert {tuple(labels) for _, _, labels in results} == {(1,), (2,), (1, 2)}
    assert all(len(moved) == len(labels) for _, moved, labels in results)


def test_small_crops_keep_the_scale_and_are_aimed_at_objects():
    corner = np.array([[0.0, 0.0, 0.1, 0.1]])
    blind, aimed = (examples("mild", 1, corner, weights=w, crop_size=(32, 32)) for w in (None, np.ones(1)))
    assert {view.shape for view, _, _ in aimed} == {(3, 32, 32)}
    assert sum(len(boxes) for _, boxes, _ in blind) < 10 < 120 < sum(len(boxes) for _, boxes, _ in aimed) < 165
    assert 12.8 < max(boxes[0, 2] - boxes[0, 0] for _, boxes, _ in aimed if len(boxes)) < 12.8 / 0.7 + 1


def test_any_visible_part_of_a_crowd_is_kept():
    boxes = np.array([[0.0, 0.0, 1.0, 1.0]] * 2)
    assert {tuple(labels) for *_, labels in examples("mild", 1, boxes, labels=[1, CROWD], crop_size=(32, 32))} == {
        (CROWD,)
    }


def test_an_object_that_the_window_cuts_can_be_ignored():
    options = {"crop_size": (72, 72), "mirror": False, "weights": np.ones(1)}
    pairs = zip(*(examples("mild", 1, ignore_cut=ignore, **options) for ignore in (False, True)), strict=True)
    ignored = 0
    for (_, boxes, labels), (_, same_boxes, new_labels) in pairs:
        if len(labels):
            np.testing.assert_array_equal(boxes, same_boxes)
        if new_labels.tolist() == [CROWD]:
            ignored += 1
            assert same_boxes.min() == 0 or same_boxes.max() == 72
        else:
            assert new_labels.tolist() == labels.tolist()
    assert 20 < ignored < 120


def test_mirroring_can_be_turned_off():
    assert all(boxes[0, 0] < 64 for _, boxes, _ in examples("mirror", 1, mirror=False))


def test_pictures_are_resized_with_and_without_antialiasing():
    stripes = (torch.arange(640) % 2 * 100 + 60).to(torch.uint8).expand(3, 480, 640)
    augment = Augmentation(SPEC, "mild", 1)
    spreads = [
        augment(Source(stripes, BOX, np.array([1])), np.random.default_rng(seed))[0].float().std() for seed in range(50)
    ]
    assert 10 < sum(spread < 5 for spread in spreads) < 35


def test_background_and_one_pixel_pictures():
    augment = Augmentation(SPEC)
    for seed in range(50):
        view, boxes, _ = augment(
            Source(torch.zeros(3, 1, 1, dtype=torch.uint8), np.empty((0, 4)), np.empty(0, int)),
            np.random.default_rng(seed),
        )
        assert boxes.shape == (0, 4)
        assert not (view == CANVAS).all()


def test_colour_changes_leave_grey_grey_and_the_source_alone():
    grey = torch.full((3, 96, 128), 100, dtype=torch.uint8)
    views = [
        Augmentation(SPEC, "paper", 1)(Source(grey, BOX, np.array([1])), np.random.default_rng(seed))[0]
        for seed in range(100)
    ]
    levels = [view.unique().item() for view in views]
    assert 34 <= min(levels) < 70
    assert 140 < max(levels) <= 198
    assert (grey == 100).all()


def test_a_mosaics_boxes_cover_its_objects_and_nothing_else():
    source, labels = Source(red_box_on_green(), BOX, np.array([1]), np.ones(1)), []
    for seed in range(20):
        view, boxes, own = Augmentation(SPEC, "mosaic", 1.4).mosaic([source] * 4, np.random.default_rng(seed))
        red = (view[0].int() - view[1] > 20).numpy()
        assert all(red[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all() for x1, y1, x2, y2 in boxes.round().astype(int))
        labels += own.tolist()
    assert 60 < sum(labels) <= 80
