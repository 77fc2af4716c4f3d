import numpy as np
import pytest
import torch
from PIL import Image

from ssd_detector import Detector, UserError
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec

PIXELS = np.random.default_rng(0).integers(0, 256, (50, 200, 3), np.uint8)


@pytest.fixture
def model():
    """Finds class 2 in the first shape of every cell, with equal scores, so the first prior comes first."""
    model = SSD(standard_spec("mobilenet", ["a", "b"], input_size=(64, 96), sources=[0]))
    for head in (*model.score_heads, *model.offset_heads):
        head.weight.data.zero_()
    model.score_heads[0].bias.data[2] = 20
    return model


def test_boxes_are_in_pixels_of_each_picture(model):
    wide, tall = Detector(model, max_detections=1)([PIXELS, PIXELS.transpose(1, 0, 2)])
    first = torch.tensor([0, 0, 14.5, 14.5])  # 21 pixels around (4, 4), clipped
    assert wide["labels"].tolist() == [2]
    torch.testing.assert_close(wide["boxes"][0], first * torch.tensor([200 / 96, 50 / 64] * 2))
    torch.testing.assert_close(tall["boxes"][0], first * torch.tensor([50 / 96, 200 / 64] * 2))


@pytest.mark.parametrize(("limit", "count"), [(None, 40 * 40), (10**9, 40 * 40), (1500, 1500)])
def test_a_dense_scene_is_cut_only_on_request(limit, count):
    model = SSD(standard_spec("mobilenet", ["a", "b"], input_size=(320, 320), sources=[0]))
    for head in (*model.score_heads, *model.offset_heads):
        head.weight.data.zero_()
    model.score_heads[0].bias.data[2] = 20
    (found,) = Detector(model, iou_threshold=0.9, max_detections=limit)([PIXELS])
    assert len(found["boxes"]) == count


def test_every_kind_of_picture_gives_the_same_pixels(model):
    detector, tensor = Detector(model), torch.from_numpy(PIXELS).permute(2, 0, 1).contiguous()
    expected = detector.preprocess(PIXELS)[0].float()
    for picture in (
        Image.fromarray(PIXELS),
        Image.fromarray(PIXELS).convert("RGBA"),
        tensor,
        tensor / 255,
        PIXELS / 255,
    ):
        torch.testing.assert_close(detector.preprocess(picture)[0].float(), expected, atol=1.01, rtol=0)
    assert detector([]) == []


@pytest.mark.parametrize("picture", ["photo.jpg", PIXELS[..., 0], PIXELS.astype(np.int32), PIXELS * 1.0, PIXELS[:0]])
def test_a_wrong_picture_is_refused(model, picture):
    with pytest.raises(UserError, match="a picture"):
        Detector(model)([picture])


@pytest.mark.parametrize(
    "options", [{"device": "toaster"}, {"device": "cuda:99"}, {"score_threshold": 50}, {"top_k": 0}]
)
def test_wrong_options_quote_their_value(model, options):
    with pytest.raises(UserError, match=str(*options.values())):
        Detector(model, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graph_replay_equals_eager_on_new_pictures(finished):
    eager, replayed = (Detector(finished.last, cuda_graph=graph, score_threshold=0) for graph in (False, True))
    for pictures in ([PIXELS], [PIXELS[::-1]], [PIXELS, 255 - PIXELS], [255 - PIXELS]):
        torch.testing.assert_close(replayed(pictures), eager(pictures))
