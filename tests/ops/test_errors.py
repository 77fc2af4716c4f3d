"""Every refusal quotes the value at fault."""

import re

import pytest
import torch

import ssd_ext
from ssd_ext.checks import MAX_BOXES, MAX_COLUMNS
from tests.ops.calls import OPS, sample
from tests.ops.cases import INF, NAN

TENSOR_PLACES = [
    (name, place) for name in OPS for place, arg in enumerate(sample(name)) if isinstance(arg, torch.Tensor)
]
every_tensor = pytest.mark.parametrize(("name", "place"), TENSOR_PLACES)


def assert_quotes(text, name, *args, **options):
    with pytest.raises((ValueError, TypeError), match=re.escape(text)):
        getattr(ssd_ext, name)(*args, **options)


def replaced(args, place, value):
    return *args[:place], value, *args[place + 1 :]


@every_tensor
def test_a_wrong_shape(device, name, place):
    args = sample(name, device)
    good = args[place]
    for bad in [good.new_zeros(()), good[..., None], *([good[..., :3]] if good.shape[-1] == 4 else [])]:
        assert_quotes(str(list(bad.shape)), name, *replaced(args, place, bad))


@pytest.mark.parametrize(("name", "place"), [pair for pair in TENSOR_PLACES if pair[0] not in ("box_iou", "match")])
def test_lengths_that_disagree(device, name, place):
    args = sample(name, device)
    bad = args[place][:, :-1] if name in ("encode", "decode") and place == 0 else args[place][:-1]
    assert_quotes(str(bad.shape[-2] if name in ("encode", "decode") else len(bad)), name, *replaced(args, place, bad))


@every_tensor
def test_a_wrong_type(device, name, place):
    args = sample(name, device)
    swapped = torch.int32 if args[place].is_floating_point() else torch.float32
    # box_iou converts integers, and torchvision's batched_nms takes float ids.
    for dtype in (
        [torch.complex64] if name == "box_iou" or (name, place) == ("batched_nms", 2) else [swapped, torch.complex64]
    ):
        assert_quotes(str(dtype), name, *replaced(args, place, args[place].to(dtype)))


@every_tensor
def test_not_a_tensor(name, place):
    args = sample(name)
    assert_quotes("ndarray", name, *replaced(args, place, args[place].numpy()))


@every_tensor
def test_devices_that_disagree(device, name, place):
    args = sample(name, device)
    other = "meta" if device.type == "cpu" else "cpu"
    assert_quotes(other, name, *replaced(args, place, args[place].to(other)))


BAD_OPTIONS = {
    "match": {"threshold": [1.5, -0.25, NAN], "ignore_threshold": [0.75, -0.25, NAN], "force": ["hungarian", True]},
    "encode decode multibox_loss detect": {"variances": [(0.1,), (0.1, 0.1, 0.2, 0.2), (0.0, 0.2), (0.1, NAN), 0.125]},
    "mine_hard_negatives multibox_loss": {"ratio": [-2, NAN, INF], "min_negatives": [-4, 2.5]},
    "multiclass_nms detect": {
        "score_threshold": [NAN],
        "iou_threshold": [45, -0.25, NAN],
        "top_k": [-1, 2.5],
        "max_detections": [-1, 2.5, None, 2**40],
    },
    "detect": {"activation": ["relu", None], "image_size": [300, (3, 300, 300), (-300, 300), (NAN, 300)]},
}


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        (name, option, value)
        for names, options in BAD_OPTIONS.items()
        for name in names.split()
        for option, values in options.items()
        for value in values
    ],
    ids=str,
)
def test_a_wrong_option(name, option, value):
    for text in (option, str(value)):
        assert_quotes(text, name, *sample(name), **{option: value})


@pytest.mark.parametrize("name", ["nms", "batched_nms"])
@pytest.mark.parametrize("threshold", [45, -0.25, NAN])
def test_a_wrong_iou_threshold(name, threshold):
    assert_quotes(str(threshold), name, *sample(name)[:-1], threshold)


@pytest.mark.parametrize("name", ["multibox_loss", "detect"])
def test_a_transposed_head_gets_a_hint(name):
    logits, offsets, *rest = sample(name)
    assert_quotes("pass logits.mT,", name, logits.mT, offsets, *rest)
    assert_quotes("pass offsets.mT,", name, logits, offsets.mT, *rest)
    assert_quotes("pass logits.mT and offsets.mT", name, logits.mT, offsets.mT, *rest)


def test_wrong_tensor_options():
    assert_quotes("[2, 2]", "detect", *sample("detect"), image_size=torch.ones(2, 2))
    args = sample("multibox_loss")
    assert_quotes("[3, 5]", "multibox_loss", *args, matches=torch.zeros(3, 5, dtype=torch.int64))
    assert_quotes("torch.float32", "multibox_loss", *args, matches=torch.zeros(3, 333))


def test_wrong_items_in_lists():
    *head, boxes, labels = sample("multibox_loss")
    boxes, labels = list(boxes), list(labels)
    assert_quotes("[7, 5]", "match", head[2], [*boxes, torch.zeros(7, 5)])
    assert_quotes("torch.int64", "match", head[2], [*boxes, boxes[0].long()])
    assert_quotes("meta", "match", head[2], [*boxes, boxes[0].to("meta")])
    assert_quotes("list", "match", head[2], [boxes[0].tolist()])
    assert_quotes("2", "multibox_loss", *head, boxes, labels[:2])
    assert_quotes("[8]", "multibox_loss", *head, boxes, [labels[0][:8], torch.ones(10, dtype=torch.int64), labels[2]])
    assert_quotes("torch.float32", "multibox_loss", *head, boxes, [*labels[:2], labels[2].float()])


def phantom(*shape, dtype=torch.float32):
    """A tensor of any size that takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def test_sizes_past_the_limits():
    many, wide = MAX_BOXES + 1, MAX_COLUMNS + 1
    boxes, batch, ids = phantom(many, 4), phantom(1, many, 4), phantom(many, dtype=torch.int64)
    for name, *args in [
        ("box_iou", boxes, phantom(1, 4)),
        ("match", boxes, phantom(1, 1, 4)),
        ("match", phantom(1, 4), batch),
        ("match", phantom(1, 4), [boxes]),
        ("encode", batch, boxes),
        ("decode", batch, boxes),
        ("mine_hard_negatives", phantom(1, many), ids[None]),
        ("multibox_loss", phantom(1, many, 2), batch, boxes, phantom(1, 1, 4), ids[None, :1]),
        ("nms", boxes, phantom(many), 0.5),
        ("batched_nms", boxes, phantom(many), ids, 0.5),
        ("multiclass_nms", batch, phantom(1, many, 1)),
        ("detect", phantom(1, many, 2), batch, boxes),
    ]:
        assert_quotes(str(many), name, *args)
    assert_quotes(str(wide), "multiclass_nms", phantom(1, 1, 4), phantom(1, 1, wide))
    assert_quotes(str(2**35), "multiclass_nms", phantom(1, 2**20, 4), phantom(1, 2**20, 2**15))


def test_the_widest_head_is_accepted(kernels):
    scores = torch.zeros(1, 2, MAX_COLUMNS)
    scores[0, 1, -1] = 1
    found = kernels.multiclass_nms(torch.ones(1, 2, 4), scores, max_detections=2)
    assert (found.indices.tolist(), found.labels.tolist()) == ([[1, -1]], [[MAX_COLUMNS - 1, -1]])
