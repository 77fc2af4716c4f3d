import subprocess
import sys

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

from ssd_detector.data.images import has_drawn_comment
from ssd_detector.drawing import fonts
from ssd_detector.drawing.boxes import class_colour, draw_detections, render_text
from ssd_detector.drawing.figures import figure_at
from ssd_detector.drawing.sheets import contact_sheet, labelled_tile, save_picture
from ssd_detector.errors import printable

BOX = np.array([[40.0, 40, 120, 100]])
ONE = np.array([1])


def two_letter_font(path):
    """A font with a bar for 猫 and a taller one for 狗, and nothing else."""
    glyphs = {}
    for name, height in ((".notdef", 100), ("cat", 400), ("dog", 800)):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        for point in ((0, height), (800, height), (800, 0)):
            pen.lineTo(point)
        pen.closePath()
        glyphs[name] = pen.glyph()
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord("猫"): "cat", ord("狗"): "dog"})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Two Letters", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


@pytest.fixture(scope="module")
def font(tmp_path_factory):
    return two_letter_font(tmp_path_factory.mktemp("fonts") / "two.ttf")


@pytest.fixture(params=[True, False], ids=["with a font", "without"])
def installed(request, monkeypatch, font):
    monkeypatch.setattr(fonts, "_system_fonts", lambda: [font] * request.param)
    fonts.font_for.cache_clear()
    yield request.param
    fonts.font_for.cache_clear()
    render_text.cache_clear()


@pytest.mark.filterwarnings("error")
def test_chinese_names_can_be_told_apart(installed, tmp_path):
    names, pictures, charts = ["猫", "狗"], set(), set()
    captions = [fonts.class_caption(name, label) for label, name in enumerate(names, 1)]
    assert captions == (names if installed else ["class 1", "class 2"])
    for label, caption in enumerate(captions, 1):
        pictures.add(draw_detections(Image.new("RGB", (160, 120)), BOX, ONE * label, names, colour=(99,) * 3).tobytes())
        with figure_at(tmp_path / "chart.png", 2, 1) as figure:
            figure.subplots().set_yticks([0], [f"$\\a$ {caption}"])
        charts.add((tmp_path / "chart.png").read_bytes())
    assert len(pictures) == len(charts) == 2


def test_users_text_becomes_one_harmless_line():
    assert printable("a\x1b[2J\n\x9b\u202e\udce9 é猫\u3000") == "a\\x1b[2J\\n\\x9b\\u202e\\xe9 é猫\u3000"
    assert fonts.legible("IMG_2277_jpeg.rf.86c72d6192da48d941ffa957f4780665.jpg", 22) == "IMG_2277_jpeg.…665.jpg"


@pytest.mark.parametrize("ground", [class_colour(1), (255, 255, 255), (0, 0, 0)])
def test_a_line_shows_on_any_ground(ground):
    drawn = draw_detections(Image.new("RGB", (160, 120), ground), BOX, ONE, ["a"], captions=False)
    assert np.ptp(np.asarray(drawn.convert("L"))[70, 30:50]) > 100


def test_captions_leave_a_crowd_visible_and_name_each_class():
    corners = np.array([(x, y) for x in range(0, 600, 20) for y in range(0, 400, 20)])
    boxes, labels = np.hstack([corners, corners + 16]), 1 + (np.arange(len(corners)) == 300)
    bare, captioned = (
        np.asarray(draw_detections(Image.new("RGB", (600, 400)), boxes, labels, ["fish", "ray"], captions=captions))
        for captions in (False, True)
    )
    changed = (bare != captioned).any(2)
    assert changed.mean() < 0.01
    assert {class_colour(1), class_colour(2)} <= set(map(tuple, captioned[changed].tolist()))


def test_a_sheet_takes_pictures_of_any_shape(tmp_path):
    sizes = [(1600, 1200), (30, 70_000), (9, 9)]
    tiles = [labelled_tile(Image.new("L", size), BOX * size[0] / 160, ONE, ["a"], side=160) for size in sizes]
    assert [tile.size for tile in tiles] == [(160, 120), (1, 160), (160, 160)]
    assert tiles[0].getpixel((40, 70)) == class_colour(1)
    sheet = contact_sheet(tiles, ["a" * 300, ["two", "lines"], "caf\udce9\n.jpg"], columns=2)
    for name in ("sheet.jpg", "sheet.PNG"):
        sheet.save(tmp_path / name)
        assert not has_drawn_comment(tmp_path / name)
        save_picture(sheet, tmp_path / name)
        assert has_drawn_comment(tmp_path / name)


def test_sheets_and_metrics_import_neither_torch_nor_matplotlib():
    script = (
        "import sys, ssd_detector.drawing.sheets, ssd_detector.metrics; print({'torch', 'matplotlib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
