import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ssd_ext
from ssd_detector import Dataset, Detector, UserError, analyze, build_model, report_priors, validate
from ssd_detector.analysis.diagnosis import diagnose
from ssd_detector.cli import main
from ssd_detector.data import check, load_dataset
from ssd_detector.inference.validation import detect_samples
from ssd_detector.metrics.classes import match_classes
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import save_weights
from ssd_detector.tools.analysis.close_ups import draw_worst
from ssd_detector.tools.analysis.coverage import cover_by_cells, cover_by_iou, summarise
from ssd_detector.training.losses import MIN_SIZE, TOP_K
from tests.data.writers import BOX, coco_file, coco_record, picture, voc_object, voc_pair
from tests.evaluation.cases import found, sample

AWKWARD = "$\\猫$ [b]"  # neither mathematics nor markup
CHARTS = ("thresholds", "confusion", "detections", "false_positives", "size_and_shape")


def untrained(names):
    torch.manual_seed(0)
    return SSD(standard_spec("mobilenet-small", names, input_size=(64, 64)))


class Scripted(Detector):
    """Finds the test box in every picture, as each of the given labels."""

    def __init__(self, names, labels):
        super().__init__(untrained(names))
        self.labels = torch.tensor(labels, dtype=torch.int64)

    def run(self, pixels, sizes):
        boxes = torch.tensor(BOX).float().expand(len(self.labels), 4)
        return [{"boxes": boxes, "scores": torch.full_like(boxes[:, 0], 0.5), "labels": self.labels} for _ in pixels]


@pytest.fixture
def data(tmp_path):
    """Five pictures of a dog, and one with two larger objects of another class."""
    names = {10 * number: f"{number}.jpg" for number in range(6)}
    for name in names.values():
        picture(tmp_path / "data" / name)
    records = [coco_record(id_, 7) for id_ in list(names)[:5]]
    records += [coco_record(50, 3, bbox=box) for box in ([0, 0, 100, 50], [20, 10, 60, 35])]
    records = [r | {"id": n, "iscrowd": 0, "area": r["bbox"][2] * r["bbox"][3]} for n, r in enumerate(records, 1)]
    categories = [{"id": 3, "name": AWKWARD}, {"id": 7, "name": "dog"}]
    return coco_file(tmp_path / "data/val.json", names, records, categories)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_weights(untrained(["dog", AWKWARD]), path)
    return str(path)


def test_classes_are_matched_by_name(data, capsys):
    scores = validate(Scripted(["bird", "cow", "Dog"], [1, 3]), data, batch_size=4)
    assert {name: (result.detections, result.ap) for name, result in scores.classes.items()} == {
        AWKWARD: (0, 0),
        "dog": (6, 1),
    }
    assert f"no class for {AWKWARD}" in capsys.readouterr().err
    with pytest.raises(UserError, match="no name in common"):
        validate(Scripted(["bird", "cow"], [1]), data)


def test_a_model_without_names_is_matched_by_position(data):
    assert validate(Scripted(["class_1", "class_2"], [2]), data).classes["dog"].ap == 1


def test_voc_and_coco_spellings_meet_and_exact_names_come_first():
    assert match_classes(["dining table", "tv", "zebra"], ["tvmonitor", "diningtable"]).tolist() == [0, 2, 1, 0]
    assert match_classes(["a", "A"], ["A"]).tolist() == [0, 0, 1]


def test_val_prints_what_pycocotools_makes_of_its_exported_results(weights, data, tmp_path, capsys):
    results = tmp_path / "new/results.json"
    assert main(["val", weights, str(data), "--json", "--score-threshold", "0", "--coco-json", str(results)]) == 0
    report = json.loads(capsys.readouterr().out)
    truth = COCO(data)
    evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert report["ap50"] > 0
    assert [report[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(evaluation.stats[:3])


def test_results_never_replace_annotations(data):
    with pytest.raises(UserError, match="does not hold COCO results"):
        validate(Scripted(["dog"], [1]), data, coco_json=data)


def test_val_prints_a_row_for_each_class_even_without_detections(weights, data, capsys):
    assert main(["val", weights, str(data), "--score-threshold", "1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["dog", "5", "0", *["0.000"] * 7, "-"] in rows
    assert ["all", "7", "0", *["0.000"] * 7, "-"] in rows


def written(folder):
    for path in folder.glob("*.*g"):
        with Image.open(path) as image:
            assert image.convert("L").getextrema()[0] < 128
    return {path.name for path in folder.iterdir()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_analyze_writes_its_report_and_pictures(weights, data, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["analyze", weights, str(data), "--out", str(out), "--similar", f"dog,{AWKWARD}"]) == 0
    assert written(out) == {"analysis.json", "worst.jpg", *(f"{name}.png" for name in CHARTS)}
    report = json.loads((out / "analysis.json").read_text())
    assert (report["objects"], list(report["similar"].values())) == (7, [["dog", AWKWARD]])
    row = ["all", "7", str(report["correct"]), *map(str, report["false_positives"].values())]
    assert row in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.filterwarnings("error::UserWarning")
def test_analyze_copes_with_nothing_to_show(tmp_path):
    voc_pair(tmp_path / "val", "a", voc_object(extra="<difficult>1</difficult>"))
    assert analyze(Scripted(["cat"], []), tmp_path, out=tmp_path / "out")["objects"] == 0
    assert len(written(tmp_path / "out")) == 7


@pytest.mark.parametrize(
    ("call", "name"),
    [(analyze, "analysis.json"), (analyze, "worst.jpg"), (report_priors, "priors.json"), (report_priors, "shapes.png")],
)
def test_a_users_file_is_never_replaced(call, name, weights, data, tmp_path):
    mine = tmp_path / "out" / name
    mine.parent.mkdir()
    mine.write_text('{"mine": 1}') if name.endswith(".json") else picture(mine)
    before = mine.read_bytes()
    with pytest.raises(UserError, match=f"{name} exists"):
        call(weights=weights, data=data, out=mine.parent)
    assert (list(mine.parent.iterdir()), mine.read_bytes()) == ([mine], before)


def test_reports_inside_the_data_stay_out_of_it_and_take_any_file_name(weights, tmp_path, capsys):
    voc_pair(tmp_path, "a", voc_object("dog"))
    for path in list(tmp_path.glob("a.*")):
        path.rename(path.with_stem(os.fsdecode(b"caf\xe9\x1b[2J")))
    before = check(tmp_path).to_dict()
    for command in (["analyze", weights], ["priors", "--weights", weights], ["priors", "--weights", weights]):
        assert main([*command, str(tmp_path), "--split", "all", "--out", str(tmp_path)]) == 0
    after = check(tmp_path).to_dict()
    assert (after["splits"], after["problems"]) == (before["splits"], before["problems"])
    assert "\x1b" not in "".join(capsys.readouterr())
    assert Path(json.loads((tmp_path / "analysis.json").read_text())["worst_misses"][0]["image"]).exists()


def test_analyze_takes_data_sets_and_a_choice_of_classes(data, tmp_path):
    voc_pair(tmp_path / "more/val", "a", voc_object("dog"), voc_object("cat"))
    report = analyze(Scripted(["dog"], [1]), [load_dataset(data), tmp_path / "more"], classes=["dog"], at=0.4)
    assert report["confusion"] == {"dog": {"found_as": {"dog": 6}, "missed": 0, "false_alarms": 1}}


def test_a_picture_that_cannot_be_drawn_leaves_the_others(tmp_path, capsys):
    Image.new("RGB", (60_000, 2), "blue").save(tmp_path / "strip.png")
    samples = [sample([(0, 0, 50_000, 2)], size=(60_000, 2), image=tmp_path / name) for name in ("gone", "strip.png")]
    samples.append(sample([(0, 0, 9, 2)], size=(60_000, 2), image=tmp_path / "strip.png"))
    draw_worst(diagnose(samples, [found([])] * 3, ["a"]), {"a": "a"}, tmp_path / "worst.png")
    assert (0, 0, 255) in {colour for _, colour in Image.open(tmp_path / "worst.png").getcolors(1 << 20)}
    assert "gone: cannot read" in capsys.readouterr().err


def test_coverage_worked_out_on_paper():
    priors = torch.tensor([[0, 0, 20, 20], [0, 0, 20, 40], [0, 0, 20, 50], [100, 100, 200, 200.0]])
    boxes = [torch.tensor([[0, 0, 20, 20], [100, 100, 110, 110.0]]), torch.zeros(0, 4), priors[3:]]
    labels = torch.tensor([1, 1, 2]).numpy()
    report = summarise(cover_by_iou(priors, boxes, 0.5), torch.cat(boxes), labels, ["a", "b"])
    # The first box meets three priors at IoU 1, 0.5 and 0.4. The second has only the prior that it is forced on.
    assert report["classes"]["a"]["sizes"] == {
        "<16": {"boxes": 1, "covered": 0, "best_iou": pytest.approx(0.01), "positives": 1},
        "16-32": {"boxes": 1, "covered": 1, "best_iou": 1, "positives": 2},
    }
    assert (report["covered"], report["positives"], list(report["classes"]["b"]["sizes"])) == (2 / 3, 4 / 3, ["64-128"])
    assert cover_by_iou(priors, boxes, 0.4)["positives"][0] == 3


def test_a_pyramids_positives_are_those_that_training_can_pick():
    torch.manual_seed(0)
    priors = build_model(["a"], backbone="random", input_size=(72, 100)).priors
    corners = torch.randint(0, 50, (60, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(1, 23, (60, 2))], 1)
    points, perfect = (priors[:, :2] + priors[:, 2:]) / 2, boxes[:, None].expand(-1, len(priors), 4)
    inputs = torch.ones(60, len(priors), 1), perfect, points, boxes[:, None], torch.zeros(60, 1).long()
    picked, unwidened = (
        (ssd_ext.match_aligned(*inputs, top_k=TOP_K, min_size=size)[0] >= 0).sum(1) for size in (MIN_SIZE, 0)
    )
    columns = cover_by_cells(priors, boxes, (72, 100))
    assert columns["positives"].tolist() == picked.tolist()
    assert unwidened[columns["covered"]].min() > 0
    assert 0 < columns["covered"].mean() < 1


def test_a_larger_input_or_tiles_cover_what_a_pyramid_misses(tmp_path):
    picture(tmp_path / "a.jpg", (640, 640))
    boxes = [[x, y, x + 16, y + 16] for x in range(5, 600, 67) for y in range(5, 600, 59)]
    data = Dataset.from_boxes([tmp_path / "a.jpg"], [boxes], [["dot"] * len(boxes)], split="train")
    own, fitted = report_priors(data, input_size=128, out=tmp_path / "out")["priors"].values()
    assert own["covered"] < 0.5 < 0.95 <= fitted["covered"]
    assert 320 < fitted["input_size"][0] <= 384  # a box is one cell wide at 320
    assert written(tmp_path / "out") == {"priors.json", "coverage.png", "shapes.png", "matches.jpg"}
    assert report_priors(data, input_size=128, tile=160)["priors"]["standard"]["covered"] > 0.8


def test_fitted_priors_cover_boxes_that_the_standard_ones_miss(tmp_path):
    poles = [voc_object(corners=(x, 6, x + 3, 45)) for x in range(1, 90, 5)]
    for stem in "abcd":
        voc_pair(tmp_path, stem, *poles)
    layouts = report_priors(tmp_path, split="all", model="mobilenet", input_size=(150, 400))["priors"]
    assert layouts["standard"]["covered"] < 0.5 < layouts["fitted"]["covered"]
    assert layouts["standard"]["count"] == layouts["fitted"]["count"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_priors_writes_its_report_and_pictures(weights, data, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["priors", str(data), "--weights", weights, "--image", "5", "--out", str(out)]) == 0
    assert written(out) == {"priors.json", "coverage.png", "shapes.png", "matches.jpg"}
    trained = json.loads((out / "priors.json").read_text())["priors"]["trained"]
    assert (trained["boxes"], trained["count"]) == (7, len(untrained(["a"]).priors))
    assert AWKWARD in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image": "9.jpg"}, "not an image of val"),
        ({"threshold": 50}, "got 50"),
        ({"weights": "any", "model": "ssd300"}, "bring their own"),
        ({"split": "test"}, "no split 'test'"),
    ],
)
def test_priors_refuses_mistakes(data, options, cause):
    with pytest.raises(UserError, match=cause):
        report_priors(data, **options)


def test_a_large_jpeg_gives_boxes_in_its_full_size(weights, tmp_path):
    picture(tmp_path / "a.jpg", (1200, 600))
    (result,) = detect_samples(
        Detector(weights, score_threshold=0), [sample([], size=(1200, 600), image=tmp_path / "a.jpg")]
    )
    assert result["boxes"].max(0)[2:] == pytest.approx([1200, 600], rel=0.05)  # it is decoded at 300x150
