"""The pixels of training crops, decoded as seldom as memory allows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

from torch import Tensor

from ssd_detector.data.images import load_image
from ssd_detector.data.pixels import as_pixels, stretch
from ssd_detector.training.crops import Crop


class PictureCache:
    """Keeps pixels in memory while there is room.

    A large picture takes far longer to decode than a tile of it, so its first use cuts all its tiles into ``folder``.
    """

    def __init__(self, crops: Sequence[Crop], useful_size: tuple[int, int], room: int, folder: Path) -> None:
        self.crops, self.useful_size, self.room, self.folder = crops, useful_size, room, folder
        self._pixels: dict[int, Tensor] = {}
        self._tiles_of = defaultdict(list)
        for index, crop in enumerate(crops):
            if not crop.is_whole:
                self._tiles_of[crop.sample.image].append(index)

    def __getitem__(self, index: int) -> Tensor:
        """``[3, H, W]`` bytes, shrunk if there are far more than an example can show."""
        if index in self._pixels:
            return self._pixels[index]
        crop, (width, height) = self.crops[index], self.useful_size
        picture = load_image(crop.sample.image if crop.is_whole else self._tile_file(index), at_least=(width, height))
        pixels = as_pixels(picture)
        if picture.width * picture.height > 2 * width * height:
            pixels = stretch(pixels, (min(picture.height, height), min(picture.width, width)), antialias=True)
        if pixels.numel() <= self.room:
            self._pixels[index] = pixels
            self.room -= pixels.numel()
        return pixels

    def _tile_file(self, index: int) -> Path:
        if not (self.folder / f"{index}.jpg").exists():
            source = self.crops[index].sample.image
            picture = load_image(source)
            for tile in self._tiles_of[source]:
                with NamedTemporaryFile(dir=self.folder, delete=False) as file:  # other workers may be reading
                    picture.crop(self.crops[tile].window).save(file, "JPEG", quality=97, subsampling=0)
                Path(file.name).replace(self.folder / f"{tile}.jpg")
        return self.folder / f"{index}.jpg"
