"""Write drawn pictures and video, a few items behind the detector."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ssd_detector.data.images import has_drawn_comment
from ssd_detector.data.walk import DRAWN_MARK
from ssd_detector.drawing.boxes import draw_detections
from ssd_detector.drawing.sheets import save_picture
from ssd_detector.inference.outputs import Names, Result, picture_of, with_failure
from ssd_detector.inference.sources import Item
from ssd_detector.inference.stream import thread_count
from ssd_detector.inference.video import VideoWriter, is_our_video

_JPEG_LIMIT = 65_500  # pixels on a side


class _Job(NamedTuple):
    item: Item
    result: Result
    path: Path = Path()
    drawing: Future[Image.Image] | None = None  # None for a source that could not be read


class Drawings:
    """A folder that receives a drawing of each source. A drawing replaces nothing but an earlier drawing."""

    def __init__(self, folder: Path, class_names: Sequence[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._class_names = class_names
        self._names = Names()
        self._video_path: Path | None = None  # of the frames now being queued
        self._video: VideoWriter | None = None  # of the frames now being finished
        self._failed_video: Path | None = None

    def draw(self, results: Iterator[tuple[Item, Result]]) -> Iterator[Result]:
        """Give each result once it is drawn, with the path as ``drawn``, or with an ``error``."""
        jobs: deque[_Job] = deque()
        try:
            with ThreadPoolExecutor(thread_count()) as pool:
                for item, result in results:
                    jobs.append(_Job(item, result) if item.error else self._start(item, result, pool))
                    if len(jobs) > 2 * thread_count():
                        yield self._finish(jobs.popleft())
                while jobs:
                    yield self._finish(jobs.popleft())
        finally:
            self._close_video()  # A caller who stops early keeps the frames so far.

    def _start(self, item: Item, result: Result, pool: ThreadPoolExecutor) -> _Job:
        if item.frame is None:
            path = self._free_path(item.stem, ".png" if max(item.size or (0,)) > _JPEG_LIMIT else ".jpg")
        else:
            path = self._video_path or self._free_path(item.stem, ".mp4")
            self._video_path = None if item.is_last_frame else path
        return _Job(item, result, path, pool.submit(self._paint, item, result, path))

    def _free_path(self, stem: Path, suffix: str) -> Path:
        def path_of(name: Path) -> Path:
            return self._folder / f"{name}{DRAWN_MARK}{suffix}"

        def is_free(name: Path) -> bool:
            is_ours = is_our_video if suffix == ".mp4" else has_drawn_comment
            return not os.path.isfile(path_of(name)) or is_ours(path_of(name))

        return path_of(self._names.take(stem, is_free))

    def _paint(self, item: Item, result: Result, path: Path) -> Image.Image:
        boxes, labels, scores = result["boxes"], result["labels"], result["scores"]
        drawing = draw_detections(picture_of(item), boxes, labels, self._class_names, scores)
        path.parent.mkdir(parents=True, exist_ok=True)
        if item.frame is None:
            save_picture(drawing, path)
        return drawing

    def _finish(self, job: _Job) -> Result:
        """Runs in order, as a video's frames must."""
        if job.drawing is None or job.path == self._failed_video:
            return job.result
        try:
            drawing = job.drawing.result()
            if job.item.frame is not None:
                self._video = self._video or VideoWriter(job.path, drawing.size, job.item.frame)
                self._video.write(drawing, job.item.frame)
                if job.item.is_last_frame:
                    self._close_video()
        except (OSError, ValueError) as error:
            self._failed_video, self._video = job.path, None  # one report is enough for all of its frames
            return with_failure(job.result, job.path, error)
        return job.result | {"drawn": str(job.path)}

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.close()
