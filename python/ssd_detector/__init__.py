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
    from ssd_detector.model.weights import load_weights as load_weights
    from ssd_detector.model.weights import save_weights as save_weights
    from ssd_detector.tools.analysis.mistakes import analyze as analyze
    from ssd_detector.tools.analysis.priors import report_priors as report_priors
    from ssd_detector.tools.demo import demo as demo
    from ssd_detector.tools.export import export as export
    from ssd_detector.training.initial_model import build_model as build_model
    from ssd_detector.training.loop import train as train
    from ssd_detector.training.losses import detection_losses as detection_losses

# Imported on first use, because most of these modules import torch.
_MODULES = {
    "Dataset": "data",
    "Detector": "inference.detector",
    "analyze": "tools.analysis.mistakes",
    "build_model": "training.initial_model",
    "check": "data",
    "demo": "tools.demo",
    "detection_losses": "training.losses",
    "export": "tools.export",
    "load_weights": "model.weights",
    "predict": "inference.prediction",
    "predict_stream": "inference.prediction",
    "report_priors": "tools.analysis.priors",
    "save_weights": "model.weights",
    "train": "training.loop",
    "validate": "inference.validation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
