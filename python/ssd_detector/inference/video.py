"""Read and write video through OpenCV, which is an optional extra."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd_detector.errors import UserError

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"})
_UNKNOWN_FRAME_RATE = 25
_WHOLE = 0.9  # A header's length is an estimate, so only a clear shortfall counts as truncation.


class VideoReader:
    """The upright frames of a file, as ``[3, H, W]`` RGB bytes. A truncated file raises after its last good frame."""

    def __init__(self, path: str) -> None:
        cv2 = _import_opencv(path)
        self._path = path
        # An absolute path, because FFmpeg would take a name such as "concat:a.mp4" for a protocol.
        self._capture = cv2.VideoCapture(os.path.abspath(path), cv2.CAP_FFMPEG)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if rate > 0 else _UNKNOWN_FRAME_RATE

    def __iter__(self) -> Iterator[Tensor]:
        cv2 = _import_opencv(self._path)
        expected = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        frames, seconds = 0, 0.0
        try:
            while (frame := self._capture.read()[1]) is not None:
                frames, seconds = frames + 1, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield torch.from_numpy(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)
        finally:
            self._capture.release()
        if not frames:
            raise UserError(f"{self._path}: cannot read the video (truncated, or an unknown format)")
        if max(frames, seconds * self.frame_rate) + 1 < _WHOLE * expected:  # by time too, for variable frame rates
            raise UserError(f"{self._path}: the video ends after {frames} of {expected:.0f} frames")


class VideoWriter:
    """An MPEG-4 file with frames of one (width, height)."""

    def __init__(self, path: Path, size: tuple[int, int], frame_rate: float) -> None:
        self._cv2 = cv2 = _import_opencv(path)
        self.path = path
        self._writer = cv2.VideoWriter(
            os.path.abspath(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), frame_rate, size
        )
        if not self._writer.isOpened():
            raise UserError(f"cannot write the video {path}")

    def write(self, picture: Image.Image) -> None:
        # Older versions of OpenCV return None whatever happened.
        if self._writer.write(self._cv2.cvtColor(np.asarray(picture), self._cv2.COLOR_RGB2BGR)) is False:
            raise UserError(f"cannot write the video {self.path}")

    def close(self) -> None:
        self._writer.release()


def _import_opencv(path: str | Path) -> Any:
    # We report a bad file in one line; these two would add several of their own.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        import cv2
    except ImportError as error:
        raise UserError(f'{path}: video needs the video extra: pip install "ssd-ext[video]"') from error
    return cv2
