import json
import os
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import get_type_hints

import pytest
import torch

import ssd_detector
from ssd_detector import cli
from ssd_detector.cli.process import tune_process
from ssd_detector.data import DataOptions
from tests.training.tiny import TINY, as_arguments

# Options whose absence needs no explaining. Any other without a shown default says in words what happens by default.
OFF_UNLESS_GIVEN = {"weights", "out", "coco_json", "labels", "sheet", "tile", *vars(DataOptions())}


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


def flags(options):
    for field in fields(options):
        kind = get_type_hints(options)[field.name]
        yield from flags(kind) if is_dataclass(kind) else [field]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_is_plain_and_gives_real_defaults(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    text = " ".join(re.sub("[│─╭╮╰╯]", " ", capsys.readouterr().out).split(" "))
    assert not re.search(r"\bNone\b|\b(INT|FLOAT|STR)\b|\{\[|``|default:\s+\)", text)
    entries = {
        found[1]: " ".join(found[2].split()) for found in re.finditer(r"(?ms)^  --([\w-]+)(.*?)(?=^  \S|\Z)", text)
    }
    for field in flags(import_module(f"ssd_detector.cli.{command}").Options):
        entry = entries.get(field.name.replace("_", "-"))
        if entry is not None:  # else it is positional
            assert "." in entry.replace("...", "").partition("(default")[0], f"{field.name} has no description"
            assert field.default is not None or field.name in OFF_UNLESS_GIVEN or "default" in entry, field.name


def fail_with(error, command, monkeypatch):
    def run(options):
        raise error() if callable(error) else error

    monkeypatch.setattr(import_module(f"ssd_detector.cli.{command}"), "run", run)
    return cli.main([command, "a", *{"train": ["--out", "run"], "predict": ["b"]}.get(command, [])])


@pytest.mark.parametrize(
    ("command", "error", "line"),
    [
        ("predict", lambda: torch.empty(1 << 58), "out of memory; try a smaller --batch-size"),
        ("check", lambda: bytearray(1 << 60), "out of memory; close other programs"),
        (
            "train",
            torch.OutOfMemoryError("CUDA out of memory.\nTried"),
            "out of GPU memory; try a smaller --batch-size",
        ),
        ("train", RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), "fewer --workers"),
        ("check", FileNotFoundError("no caf\udce9\x1b[2J\n"), "no caf\\xe9\\x1b[2J\\n"),
    ],
)
def test_a_failure_is_one_line_with_its_remedy(command, error, line, monkeypatch, capsys):
    assert fail_with(error, command, monkeypatch) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert line in printed


def test_a_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="shapes differ"):
        fail_with(RuntimeError("shapes differ"), "check", monkeypatch)


def test_an_interrupt_passes_on_the_commands_advice(monkeypatch, capsys):
    assert fail_with(KeyboardInterrupt("go on with --resume"), "train", monkeypatch) == 130
    assert capsys.readouterr().err == "ssd: interrupted; go on with --resume\n"


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "5"}])
def test_threads_spin_briefly_unless_the_user_has_chosen(own, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    tune_process()
    waiting = {name: value for name, value in os.environ.items() if "MP_" in name}
    assert waiting == own if own else int(waiting["GOMP_SPINCOUNT"]) <= 30_000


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
