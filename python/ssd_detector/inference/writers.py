"""Write drawn pictures and video in the background."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from torch import Tensor

from ssd_detector.data.images import load_image
from ssd_detector.drawing.boxes import draw_detections
from ssd_detector.inference.sources import DRAWN_MARK, Item
from ssd_detector.inference.video import VideoWriter

_JPEG_QUALITY = 90


class Gallery:
    """A folder that receives a drawing of each item. :meth:`close` waits for them and raises any failure."""

    def __init__(self, folder: Path, class_names: Sequence[str], workers: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._class_names = class_names
        self._painters = ThreadPoolExecutor(workers)
        self._encoder = ThreadPoolExecutor(1)  # one thread keeps a video's frames in order
        self._backlog: deque[Future] = deque()
        self._backlog_limit = 4 * workers
        self._video: VideoWriter | None = None

    def add(self, item: Item, found: dict[str, Tensor]) -> Path:
        """Queue one drawing, and give the path that it will have."""
        path = self._folder / f"{item.drawn_stem}{DRAWN_MARK}.{'jpg' if item.frame is None else 'mp4'}"
        if not item.frame:
            path.parent.mkdir(parents=True, exist_ok=True)
        found = {name: part.clone() for name, part in found.items()}  # the caller may edit its results meanwhile
        if item.frame is None:
            job = self._painters.submit(lambda: self._draw(item, found).save(path, quality=_JPEG_QUALITY))
        else:
            job = self._encoder.submit(self._encode, self._painters.submit(self._draw, item, found), item, path)
        self._backlog.append(job)
        if len(self._backlog) > self._backlog_limit:
            self._backlog.popleft().result()
        return path

    def close(self) -> None:
        self._encoder.shutdown()
        self._painters.shutdown()
        if self._video is not None:
            self._video.close()
        for job in self._backlog:
            job.result()

    def _draw(self, item: Item, found: dict[str, Tensor]) -> Image.Image:
        if item.pixels is None:
            picture = load_image(str(item.name))
        else:
            pixels = item.pixels.round().clamp(0, 255).byte() if item.pixels.is_floating_point() else item.pixels
            picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        return draw_detections(picture, found["boxes"], found["labels"], self._class_names, found["scores"])

    def _encode(self, drawing: Future[Image.Image], item: Item, path: Path) -> None:
        picture = drawing.result()
        if self._video is None or self._video.path != path:
            if self._video is not None:
                self._video.close()
            self._video = VideoWriter(path, picture.size, item.frame_rate)
        self._video.write(picture)
