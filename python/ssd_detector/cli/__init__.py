"""The ``ssd`` command. Imports only what the chosen subcommand needs."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from ssd_detector.cli.process import out_of_memory, tune_process
from ssd_detector.errors import UserError, printable

COMMANDS = {
    "demo": "train and score a detector on generated scenes, with no data or network",
    "check": "report a data set's splits, classes and problems",
    "train": "train a detector",
    "val": "score a detector on labelled pictures",
    "predict": "detect objects in pictures and video",
    "analyze": "show why a detector misses",
    "priors": "show how a model's priors cover a data set, and fit them",
    "export": "write a detector as one ONNX file",
}
_EXTRA = ("huggingface_hub", "lxml", "matplotlib", "PIL", "rich", "safetensors", "tyro", "yaml")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand and give its exit status. A user's mistake becomes one line on stderr."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # class and file names need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(name, rest)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"ssd: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:  # a command may raise it again with advice on how to go on
        print("; ".join(["ssd: interrupted", *map(printable, interrupt.args)]), file=sys.stderr)
        return 130


def _dispatch(name: str, arguments: list[str]) -> int:
    if not all(find_spec(module) for module in _EXTRA):
        raise UserError('this command needs the detector extra: pip install "ssd-ext[detector]"')
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<9}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: ssd COMMAND [ARGUMENTS]\n\n{listing}\n\n`ssd COMMAND --help` lists a command's options.")
        return 0
    if name == "--version":
        print(import_module("importlib.metadata").version("ssd-ext"))
        return 0
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}; choose from {', '.join(COMMANDS)}")

    tune_process()
    from ssd_detector.cli.parsing import parse

    command = import_module(f"ssd_detector.cli.{name}")
    options = parse(command.Options, f"ssd {name}", arguments)
    try:
        return command.run(options)
    except Exception as error:
        if advice := out_of_memory(error, options):
            raise UserError(advice) from error
        raise
