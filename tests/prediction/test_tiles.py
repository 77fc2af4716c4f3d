from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssd_detector import Detector, predict
from ssd_detector.inference import tiles
from ssd_detector.inference.options import DetectionOptions
from ssd_detector.model.weights import load_weights


@given(st.integers(1, 500), st.integers(1, 500), st.integers(32, 300))
def test_tiles_cover_the_picture_and_overlap(height, width, tile):
    whole, *parts = tiles.windows(height, width, tile)
    assert whole == (0, 0, width, height)
    assert bool(parts) == (max(height, width) > tile)
    for axis, length in enumerate((width, height) if parts else ()):
        starts, ends = np.array(sorted({(part[axis], part[axis + 2]) for part in parts})).T
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends - starts == min(tile, length)).all()
        assert (ends[:-1] - starts[1:] >= tiles.OVERLAP * tile - 1).all()


def test_tiles_take_the_shape_of_the_input():
    assert tiles.windows(100, 150, 100, (640, 480)) == [
        (0, 0, 150, 100),
        (0, 0, 75, 100),
        (37, 0, 112, 100),
        (75, 0, 150, 100),
    ]


def seen_in(window, boxes, labels, generator):
    """What a perfect detector finds in a window, with scores that say nothing about which box is whole."""
    origin, end = torch.tensor(window[:2] * 2), torch.tensor(window[2:] * 2)
    visible = boxes.clamp(origin, end) - origin
    found = (visible[:, 2:] - visible[:, :2] > 3).all(1)
    scores = 0.7 + 0.3 * torch.rand(len(boxes), generator=generator)
    return {"boxes": visible[found], "scores": scores[found], "labels": labels[found]}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("whole_picture_helps", [False, True])
def test_an_object_counts_once_however_the_edges_cut_it(seed, whole_picture_helps):
    generator = torch.Generator().manual_seed(seed)
    cells = torch.cartesian_prod(torch.arange(12), torch.arange(4)) * 50.0
    small = torch.cat([cells, cells + 25], 1) + 20 * torch.rand(len(cells), 4, generator=generator)
    large = torch.tensor([[30.0, 220, 570, 260], [130, 270, 350, 440]])  # wider than any tile
    within_large = torch.tensor([[200.0, 300, 230, 330]])
    boxes = torch.cat([small, large, within_large])
    labels = torch.ones(len(boxes), dtype=torch.int64)

    windows = tiles.windows(450, 600, 150)
    detections = [seen_in(window, boxes, labels, generator) for window in windows]
    if not whole_picture_helps:
        detections[0] = {name: part[:0] for name, part in detections[0].items()}
    merged = tiles.merge(detections, windows, DetectionOptions())
    assert len(merged["boxes"]) == len(boxes)
    assert (boxes[:, None] - merged["boxes"]).abs().amax(2).amin(1).max() <= 3
    assert merged["scores"].diff().le(0).all()


def test_a_picture_within_one_tile_is_not_tiled(weights, photo):
    torch.testing.assert_close(Detector(weights, tile=160)([photo()]), Detector(weights)([photo()]))


def test_a_model_trained_on_tiles_uses_them(weights, photo, tmp_path):
    photo(size=(600, 400)).save(path := tmp_path / "a.jpg")
    model = load_weights(weights)
    model.spec = replace(model.spec, tile=200)
    by_default, plain = (predict(model, path, **options)[0]["boxes"] for options in ({}, {"tile": 0}))
    assert torch.equal(by_default, predict(model, path, tile=200)[0]["boxes"])
    assert torch.equal(plain, predict(weights, path)[0]["boxes"])
    assert len(by_default) > len(plain)
    assert len(predict(model, path, max_detections=3)[0]["boxes"]) == 3
    assert predict(model, path, score_threshold=1)[0]["boxes"].shape == (0, 4)
