import json
import subprocess
import sys

import pytest

import ssd_detector
from ssd_detector import cli
from tests.training.tiny import TINY, as_arguments


def test_without_the_extra_one_line_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tyro", None)
    assert cli.main(["demo"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        'ssd: this command needs the detector extra: pip install "ssd-ext[detector]"'
    ]


def test_help_does_not_import_torch():
    script = """
import sys
from ssd_detector import cli
for arguments in [["--help"], *([name, "--help"] for name in cli.COMMANDS)]:
    try:
        assert cli.main(arguments) == 0
    except SystemExit as exit:
        assert exit.code == 0
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "--learning-rate" in output


def test_train_prints_json_alone_on_stdout(scenes, tmp_path, capsys):
    assert cli.main(["train", str(scenes), "--out", str(tmp_path), "--json", *as_arguments(TINY | {"epochs": 1})]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["last"]["weights"], result["best"]["epoch"]) == (str(tmp_path / "last.safetensors"), 1)


@pytest.mark.parametrize(
    "arguments",
    [["trian"], ["train", "nowhere", "--out", "run"], ["train", "nowhere", "--out", "run", "--epochs", "0"]],
)
def test_a_mistake_is_one_line_and_writes_nothing(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(arguments) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_every_command_is_a_python_call():
    for name in ("demo", "check", "train", "validate", "predict", "analyze", "report_priors", "export"):
        assert getattr(ssd_detector, name).__name__ == name
