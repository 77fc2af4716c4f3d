"""An SSD detector and its trainer, on the ops of ``ssd_ext``. Every ``ssd`` command is also a call here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ssd_detector.errors import UserError as UserError

if TYPE_CHECKING:
    from ssd_detector.data import Dataset as Dataset
    from ssd_detector.data import check as check
    from ssd_detector.inference.detector import Detector as Detector
    from ssd_detector.inference.prediction import predict as predict
    from ssd_detector.inference.prediction import predict_stream as predict_stream
    from ssd_detector.inference.validation import validate as validate
    from ssd_detector.tools.analysis.mistakes import analyze as analyze
    from ssd_detector.tools.analysis.priors import report_priors as report_priors
    from ssd_detector.tools.demo import demo as demo
    from ssd_detector.tools.export import export as export
    from ssd_detector.training.loop import train as train

# Imported on first use, because most of these modules import torch.
_MODULES = {
    "Dataset": "data",
    "Detector": "inference.detector",
    "analyze": "tools.analysis.mistakes",
    "check": "data",
    "demo": "tools.demo",
    "export": "tools.export",
    "predict": "inference.prediction",
    "predict_stream": "inference.prediction",
    "report_priors": "tools.analysis.priors",
    "train": "training.loop",
    "validate": "inference.validation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
