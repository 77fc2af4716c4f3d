"""Run a file that ``ssd export`` wrote, in onnxruntime."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssd_detector.data.pixels import as_bytes, stretch
from ssd_detector.errors import UserError
from ssd_detector.hardware import Precision
from ssd_detector.inference.options import DetectionOptions

FIXED_OPTIONS = ("score_threshold", "iou_threshold", "top_k", "max_detections")  # part of the graph
METADATA = ("class_names", "input_size", *FIXED_OPTIONS)  # what every exported file has
OUTPUTS = ("boxes", "scores", "labels", "counts")


class OnnxModel:
    """An exported file, run as it is deployed: with its own resizing and its own thresholds.

    Attributes:
        trained_on: the fingerprints of the pictures that it was trained on.
        defaults: the values of the options that the user leaves open.
        decode_size: the width and height down to which a JPEG may be decoded at a reduced size, if at all.
    """

    dtype = torch.float32
    decode_size = None

    def __init__(self, path: Path, device: str | torch.device | None, precision: Precision) -> None:
        if str(device) not in ("None", "auto", "cpu") or precision not in ("auto", "float32"):
            raise UserError(f"an ONNX file runs on the CPU in float32, so {path} takes no other device or precision")
        self.device = torch.device("cpu")
        self._path = path
        self._session = _open_session(path)
        entries = self._session.get_modelmeta().custom_metadata_map
        try:
            metadata = {name: json.loads(entries[name]) for name in METADATA}
            self.class_names = tuple(map(str, metadata["class_names"]))
            self.trained_on = frozenset(json.loads(entries.get("trained_on", "[]")))
            self.defaults = {name: metadata[name] for name in FIXED_OPTIONS}
            self.defaults["tile"] = json.loads(entries.get("tile", "0"))
            self._antialias = json.loads(entries.get("antialias", "true"))
            self._fixed = DetectionOptions(**self.defaults)
            height, width = metadata["input_size"]
            self.input_size = (int(height), int(width))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} was not written by `ssd export`, or has lost its metadata") from error
        self._resizes = not isinstance(self._session.get_inputs()[0].shape[1], int)  # not after --no-resize

    def check(self, options: DetectionOptions) -> None:
        """Refuse options that the file cannot honour: its detections can be thinned out, but not added to."""
        fixed = self._fixed
        possible = {
            "score_threshold": options.score_threshold >= fixed.score_threshold,
            "iou_threshold": options.iou_threshold == fixed.iou_threshold,
            "top_k": options.top_k == fixed.top_k,
            "max_detections": (options.max_detections or 0) <= (fixed.max_detections or 0),
        }
        for name, is_possible in possible.items():
            if not is_possible:
                raise UserError(
                    f"{self._path} was exported with {name} {getattr(fixed, name)}; "
                    f"export it again for {getattr(options, name)}"
                )

    def resize(self, pixels: Tensor) -> Tensor:
        return pixels if self._resizes else stretch(pixels, self.input_size, antialias=self._antialias)

    def detect(self, pixels: Sequence[Tensor], options: DetectionOptions) -> list[dict[str, Tensor]]:
        """The detections in resized pictures, in their pixels. They run one by one, as their sizes may differ."""
        return [self._detect_one(picture, options) for picture in pixels]

    def _detect_one(self, pixels: Tensor, options: DetectionOptions) -> dict[str, Tensor]:
        outputs = self._session.run(OUTPUTS, {"images": as_bytes(pixels)[None]})
        boxes, scores, labels, _ = (torch.from_numpy(output)[0] for output in outputs)
        count = int((scores[: options.max_detections] > options.score_threshold).sum())
        if count == len(scores) and scores[-1] > DetectionOptions.score_threshold:
            message = f"{self._path} has room for {count} detections in a picture, and leaves likely ones out"
            warnings.warn(f"{message}; export it with a higher max_detections", stacklevel=1)
        return {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count]}


def _open_session(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such ONNX file")
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(f'{path}: ONNX files need the export extra: pip install "ssd-ext[export]"') from error
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # pictures are decoded meanwhile
    settings.log_severity_level = 4  # its errors are raised too
    content = path.read_bytes()
    try:
        return onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no other base
        raise UserError(f"{path} is truncated or damaged, or is not an ONNX file") from error
