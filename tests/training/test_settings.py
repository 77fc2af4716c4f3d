import pytest

from ssd_detector import UserError
from ssd_detector.model.spec import pyramid_spec
from ssd_detector.training.initial_model import initial_spec
from ssd_detector.training.input_size import choose_crop_size, choose_input_size, describe_input
from ssd_detector.training.recipes import choose_architecture, directional_class, fill_in, training_split
from ssd_detector.training.settings import Settings
from tests.training.tiny import crops_of


@pytest.mark.parametrize(
    "wrong", [{"epochs": 0}, {"learning_rate": float("nan")}, {"zoom_out": 0.5}, {"optimizer": "lion"}]
)
def test_wrong_settings_quote_their_value(wrong):
    with pytest.raises(UserError, match=str(*wrong.values())):
        Settings(**wrong).check()


@pytest.mark.parametrize(
    ("given", "model"),
    [
        ({}, "pyramid"),
        ({"input_size": (512,), "backbone": "random", "augmentation": "paper"}, "pyramid"),
        ({"priors": "fit"}, "mobilenet"),
        ({"aspect_ratios": ()}, "mobilenet"),
        ({"negative_ratio": 3.0}, "mobilenet"),
        ({"recipe": "voc07"}, "ssd300"),
        ({"recipe": "coco", "model": "ssd512"}, "ssd512"),
    ],
)
def test_settings_of_the_classic_models_choose_one(given, model):
    assert choose_architecture(Settings(**given)) == model


@pytest.mark.parametrize("given", [{"model": "pyramid", "sources": (0,)}, {"model": "ssd300", "width": 96}])
def test_a_setting_that_the_model_lacks_is_refused(given):
    with pytest.raises(UserError, match=f"--{list(given)[1]} is not a setting of the {given['model']} model"):
        choose_architecture(Settings(**given))


def test_a_paper_recipe_means_its_model_priors_split_and_schedule():
    asked, crops = Settings(recipe="voc0712"), crops_of([[0, 0, 50, 50]]) * 16_551
    spec = initial_spec(asked, ["a"], crops)
    settings = fill_in(asked, spec, crops)
    assert (spec.architecture, spec.priors.shapes[0][0]) == ("ssd300", (30, 30))
    assert (settings.optimizer, settings.batch_size, settings.epochs, settings.priors) == ("sgd", 32, 232, "voc")
    years = ["train", "val", "trainval", "test", "2007_trainval", "2012_trainval"]
    assert training_split(asked, years) == "trainval"
    assert training_split(asked, ["train", "val"]) == "train+val"
    assert training_split(Settings(recipe="voc07"), years) == "2007_trainval"
    assert training_split(Settings(recipe="coco"), ["train", "val"]) is None


@pytest.mark.parametrize("name", ["turn_left", "KeepRight", "Left hand", "lung_L", "向左转", "rechts abbiegen", "ccw"])
def test_classes_with_a_direction_are_not_mirrored(name):
    spec, crops = pyramid_spec(["stop", name], (64, 64)), crops_of([[0, 0, 50, 50]])
    assert fill_in(Settings(), spec, crops).mirror is False
    assert fill_in(Settings(mirror=True), spec, crops).mirror is True


def test_characters_are_not_mirrored_but_ordinary_and_numbered_classes_are():
    assert directional_class(list("bdpq")) == "b"
    assert directional_class(list("0123456789")) == "0"
    assert directional_class(["traffic light", "upright piano", "bright star", "car", "0", "1", "2", "3"]) is None


def square(side):
    return [[0, 0, side, side]]


def test_the_input_follows_the_boxes_and_the_pictures_shape():
    def size(side, picture=(1600, 900), on_gpu=False):
        return choose_input_size(crops_of(square(side), picture), on_gpu=on_gpu)

    assert size(600) == (224, 384)
    assert size(600, (900, 1600)) == (384, 224)
    assert size(600)[0] < size(70)[0] < size(10)[0] == size(5)[0] < size(5, on_gpu=True)[0]
    assert size(5, (128, 128)) == (192, 192)


def test_a_rare_class_of_small_objects_counts_as_much_as_a_common_one():
    def size(labels):
        return choose_input_size(crops_of(square(300) * 19 + square(50), (1000, 1000), 20, labels), on_gpu=False)

    assert size([1] * 19 + [2]) > size([1] * 20)


def test_crops_hold_the_larger_objects():
    spec = pyramid_spec(["a"], (480, 640))
    assert [choose_crop_size(spec, crops_of(square(side))) for side in (5, 50, 90)] == [
        (320, 320),
        (416, 416),
        (480, 640),
    ]


def test_boxes_that_are_too_small_to_learn_are_pointed_out():
    spec = pyramid_spec(["a"], (640, 640))
    tiny, fine = (describe_input(spec, crops_of(square(side), (4000, 3000)), None, chosen=True) for side in (20, 200))
    assert "100% of the boxes are under 8 pixels" in tiny[-1]
    assert "--tile" in tiny[-1]
    assert len(fine) == 1


def test_a_run_is_longer_for_more_classes_and_on_a_gpu():
    def epochs(classes, on_gpu=False):
        spec = pyramid_spec([f"class {label}" for label in range(classes)], (512, 512))
        return fill_in(Settings(), spec, crops_of(square(5), count=1000), on_gpu=on_gpu).epochs

    assert epochs(1) < epochs(10) == epochs(80) < epochs(10, on_gpu=True)
