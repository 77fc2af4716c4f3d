"""Augmented batches. Each depends only on the seed and its step, so a resumed or distributed run sees the same ones."""

import math
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from ssd_detector.data.augmentation import CROWD, Augmentation, Source
from ssd_detector.data.pixels import stack_channels_last
from ssd_detector.errors import UserError
from ssd_detector.training.crops import Crop
from ssd_detector.training.distributed import ProcessGroup
from ssd_detector.training.pictures import PictureCache

_CACHE_BYTES = 3 << 29  # decoded pictures, over all of a process's workers
_MOSAIC_SHARE = 0.5  # of the examples
# A run ends on single pictures and whole objects, like those that the model will be given. Cut objects are good
# practice until then, but they would overrule what the labels say of objects at a picture's own edge.
_MOSAIC_UNTIL = 0.7
_BACKGROUND_WORTH = 0.05  # beside an average picture's


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] bytes
    boxes: Tensor  # [B, G, 4] in input pixels, padded with zeros
    labels: Tensor  # [B, G]
    crowds: Tensor  # [B, R, 4], likewise

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))


class Batches(Dataset):
    """This process's share of every step's batch. An epoch's last batch is filled up from its start."""

    _pictures: PictureCache

    def __init__(
        self,
        crops: Sequence[Crop],
        augmentation: Augmentation,
        batch_size: int,
        seed: int,
        group: ProcessGroup,
        epochs: int = 0,
    ) -> None:
        self.crops, self.augmentation, self.batch_size, self.seed = crops, augmentation, batch_size, seed
        self.share = range(group.rank, batch_size, group.size)
        self.steps_per_epoch = math.ceil(len(crops) / batch_size)
        has_mosaics = augmentation.style == "mosaic"
        self.mosaic_steps = range(round(_MOSAIC_UNTIL * epochs * self.steps_per_epoch) if has_mosaics else 0)
        self._after_mosaics = replace(augmentation, ignore_cut=has_mosaics)
        self._order = (-1, np.arange(0))
        # AP counts every class alike, so crops are aimed at the objects of rare classes more often.
        self._class_weights = np.bincount(np.concatenate([crop.labels for crop in crops]), minlength=1).clip(1) ** -0.5
        self._class_weights[CROWD] = 0
        # Likewise, a picture teaches more the more and the rarer its objects are. Background keeps a share.
        worth = np.array([self._class_weights[crop.labels].sum() for crop in crops])
        self._odds = np.cumsum(np.sqrt(worth + _BACKGROUND_WORTH * worth.mean()))

    @contextmanager
    def load(self, steps: range, workers: int, device: torch.device) -> Iterator[Iterator[Batch]]:
        """Give the batches of these steps on the device. One loader spans all epochs, so it never runs dry."""
        with TemporaryDirectory(prefix="ssd-tiles-") as folder, closing(self._load(steps, workers, device)) as batches:
            room = _CACHE_BYTES // max(workers, 1)
            self._pictures = PictureCache(self.crops, self.augmentation.useful_size, room, Path(folder))
            yield batches

    def _load(self, steps: range, workers: int, device: torch.device) -> Generator[Batch, None, None]:
        for batch in DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            # Workers that are not forked run the caller's script again, and most scripts have no guard against that.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),  # or the loader would draw on the caller's random numbers
        ):
            if isinstance(batch, str):
                raise UserError(batch)
            yield batch.to(device)

    def __getitem__(self, step: int) -> Batch | str:
        try:
            images, *targets = zip(*(self._example(step, slot) for slot in self.share), strict=True)
        except (UserError, OSError) as error:  # raised in a worker, it would arrive wrapped in a traceback
            return str(error)
        return Batch(stack_channels_last(images), *(pad_sequence([*parts], batch_first=True) for parts in targets))

    def _example(self, step: int, slot: int) -> tuple[Tensor, ...]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, self._epoch_order(np.random.default_rng((self.seed, 0, epoch))))
        index = int(self._order[1][(position * self.batch_size + slot) % len(self.crops)])
        rng = np.random.default_rng((self.seed, 1, step, slot))
        if step not in self.mosaic_steps:
            image, boxes, labels = self._after_mosaics(self._source(index), rng)
        elif rng.random() < _MOSAIC_SHARE:
            indices = [index, *self._drawn(rng.random(3))]
            image, boxes, labels = self.augmentation.mosaic([self._source(index) for index in indices], rng)
        else:
            image, boxes, labels = self.augmentation(self._source(index), rng)
        is_object = labels != CROWD
        return image, *map(torch.from_numpy, (boxes[is_object], labels[is_object], boxes[~is_object]))

    def _epoch_order(self, rng: np.random.Generator) -> NDArray[np.intp]:
        """Each picture once or, with mosaics, as nearly in proportion to its odds as whole numbers allow."""
        order = rng.permutation(len(self.crops))
        return self._drawn((order + rng.random()) / len(order)) if self.augmentation.style == "mosaic" else order

    def _drawn(self, shares: NDArray[np.floating]) -> NDArray[np.intp]:
        return np.searchsorted(self._odds, shares * self._odds[-1])

    def _source(self, index: int) -> Source:
        crop = self.crops[index]
        return Source(self._pictures[index], crop.boxes, crop.labels, self._class_weights[crop.labels])
