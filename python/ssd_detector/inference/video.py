"""Read and write video through PyAV, which is an optional extra."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd_detector.atomic import replacing
from ssd_detector.data.images import DRAWN_COMMENT
from ssd_detector.errors import UserError

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
_UNKNOWN_RATE = Fraction(25)
_SLACK = Fraction(3, 2)  # frames by which times may be off; the last frame's length is often a guess
_MATROSKA_FRAMING = 128  # bytes; more than lie between two packets of a sound file
_BT601 = 6  # the colour matrix that PyAV converts with; players guess another for large frames unless told
_TICK = Fraction(1, 90_000)  # the usual clock of MPEG video


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds since the first frame
    rate: Fraction  # the video's frames a second, on average


def read_video(path: str) -> Iterator[tuple[Frame, Tensor]]:
    """Give every frame that can be decoded, as upright ``[3, H, W]`` RGB bytes.

    Raises:
        UserError: after the last frame, if any are missing or damaged.
    """
    av = _import_av(path)
    try:
        with _open(av, path) as container:
            yield from _decode(av, container, path)
    except av.FFmpegError as error:
        raise UserError(f"{path}: cannot read the video ({error.strerror})") from error


def _decode(av: Any, container: Any, path: str) -> Iterator[tuple[Frame, Tensor]]:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise UserError(f"{path}: holds no video that can be decoded")
    rate = _fraction(stream.average_rate or stream.guessed_rate or _UNKNOWN_RATE)
    losses = _Losses(rate)
    start, time = None, -1 / rate
    for packet in container.demux():
        losses.see_packet(packet)
        if packet.stream is not stream:
            continue
        try:
            frames = packet.decode()
        except av.FFmpegError:
            losses.undecodable += 1
            continue
        for frame in frames:
            previous, time = time, time + 1 / rate
            if frame.pts is not None:
                start = frame.pts * stream.time_base - time if start is None else start
                time = frame.pts * stream.time_base - start
            yield Frame(losses.decoded + losses.undecodable, float(time), rate), _upright_pixels(frame)
            losses.see_frame(frame, time - previous)
    if reason := losses.reason(container, stream):
        raise UserError(f"{path}: {reason}")


def _fraction(ratio: Any) -> Fraction:
    """PyAV 19 has a type of its own for ratios."""
    return Fraction(ratio.numerator, ratio.denominator)


@dataclass
class _Losses:
    """The signs that frames are missing. FFmpeg passes over most damage, and ends a cut-off file like a whole one."""

    rate: Fraction
    decoded: int = 0
    undecodable: int = 0
    flagged: bool = False
    start_time: Fraction = Fraction(0)  # below 0 if a decoder has to be primed
    end_time: Fraction = Fraction(0)  # of any stream, since the sound may be longer than the video
    end_byte: int = 0
    skips_bytes: bool = False
    skips_time: bool = False

    def see_packet(self, packet: Any) -> None:
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self.start_time = min(self.start_time, stamp * packet.time_base)
            self.end_time = max(self.end_time, (stamp + (packet.duration or 0)) * packet.time_base)
        if packet.pos is not None:
            self.skips_bytes |= 0 < self.end_byte < packet.pos - _MATROSKA_FRAMING
            self.end_byte = max(self.end_byte, packet.pos) + packet.size
        self.flagged |= packet.is_corrupt

    def see_frame(self, frame: Any, step: Fraction) -> None:
        self.decoded += 1
        self.flagged |= frame.is_corrupt
        self.skips_time |= step > _SLACK / self.rate

    def reason(self, container: Any, stream: Any) -> str | None:
        kind = container.format.name
        # FFmpeg shortens the duration of a cut-off AVI file to fit, but not its count of frames.
        stated = stream.frames * stream.time_base if kind == "avi" else Fraction(container.duration or 0, 10**6)
        if kind.startswith("matroska"):  # its duration counts the sound's priming too
            stated += self.start_time
        if not self.decoded:
            return "cannot read the video (no frame can be decoded)"
        if self.end_time + _SLACK / self.rate < stated:
            return f"the video is cut off or damaged: it has {float(self.end_time):.2f} of {float(stated):.2f} seconds"
        if self.undecodable:
            return f"{self.undecodable} damaged frame(s) were left out"
        # Matroska has no count of frames, and is read on from the next cluster after damage.
        if self.flagged or (kind.startswith("matroska") and self.skips_bytes and self.skips_time):
            return "the video is damaged, so some frames are missing or garbled"
        return None


def _upright_pixels(frame: Any) -> Tensor:
    """Turn and mirror a frame as players do, by the matrix that phones record."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3)  # x, y goes to ax + cy, bx + dy
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


class VideoWriter:
    """H.264 in MP4, which browsers play. The file appears on :meth:`close`, and not at all after an ``OSError``."""

    def __init__(self, path: Path, size: tuple[int, int], first: Frame) -> None:
        self._av = _import_av(path)
        self._last_tick = -1
        with ExitStack() as stack:
            partial = stack.enter_context(replacing(path))
            options = {"movflags": "faststart"}  # the index comes first, so that playing need not wait for the download
            self._container = self._av.open(os.path.abspath(partial), "w", format="mp4", options=options)
            stack.enter_context(self._container)
            self._container.metadata["comment"] = DRAWN_COMMENT
            rate = first.rate.limit_denominator(1001)
            self._stream = self._container.add_stream("libx264", rate, options={"preset": "superfast"})
            codec = self._stream.codec_context
            codec.pix_fmt, codec.time_base, codec.colorspace = "yuv420p", _TICK, _BT601
            codec.width, codec.height = (side + side % 2 for side in size)  # as 4:2:0 colour requires
            self._cleanup = stack.pop_all()

    def write(self, picture: Image.Image, frame: Frame) -> None:
        encoded = self._av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        self._last_tick = max(round(frame.time / _TICK), self._last_tick + 1)
        encoded.pts, encoded.time_base = self._last_tick, _TICK
        self._encode(encoded)

    def close(self) -> None:
        self._encode(None)
        self._cleanup.close()

    def _encode(self, frame: Any) -> None:
        with self._cleanup:
            try:
                self._container.mux(self._stream.encode(frame))
            except self._av.FFmpegError as error:
                raise OSError(error.errno, error.strerror) from error
            self._cleanup = self._cleanup.pop_all()


def is_our_video(path: Path) -> bool:
    av = _import_av(path)
    try:
        with _open(av, path) as container:
            return container.metadata.get("comment") == DRAWN_COMMENT
    except av.FFmpegError:
        return False


def _open(av: Any, path: str | Path) -> Any:
    # Tags are often not UTF-8. PyAV 19 always tolerates that, and no longer takes the option.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    # An absolute path, because FFmpeg would take a name such as "concat:a.mp4" for a protocol.
    return av.open(os.path.abspath(path), **lenient)


def _import_av(path: str | Path) -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError(f'{path}: video needs the video extra: pip install "ssd-ext[video]"') from error
    return av
