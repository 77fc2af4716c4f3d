"""Augmented batches. Each depends only on the seed and its step, so a resumed or distributed run sees the same ones."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from ssd_detector.data import Sample
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.data.images import load_image
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import as_pixels, stack_channels_last, stretch
from ssd_detector.training.distributed import Team

_CACHE_BYTES = 1 << 30  # decoded pictures, over all of a process's workers


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] bytes
    boxes: Tensor  # [B, G, 4] in input pixels, padded with zeros
    labels: Tensor  # [B, G]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))


def training_targets(sample: Sample) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Boxes as fractions of the picture, and labels. Crowd regions are left out; difficult objects are kept."""
    return sample.boxes[~sample.crowd] / np.tile([sample.width, sample.height], 2), sample.labels[~sample.crowd]


class Batches(Dataset):
    """This process's share of every step's batch. An epoch's last batch is filled up from its start."""

    def __init__(
        self, samples: Sequence[Sample], augmentation: Augmentation, batch_size: int, seed: int, team: Team
    ) -> None:
        self.samples, self.augmentation, self.batch_size, self.seed = samples, augmentation, batch_size, seed
        self.share = range(team.rank, batch_size, team.size)
        self.steps_per_epoch = math.ceil(len(samples) / batch_size)
        self._order = (-1, np.arange(0))
        self._cache: dict[int, Tensor] = {}
        self._cache_room = _CACHE_BYTES

    def load(self, steps: range, workers: int, device: torch.device) -> Iterator[Batch]:
        """Give the batches of these steps on the device. One loader spans all epochs, so it never runs dry."""
        self._cache_room //= max(workers, 1)
        pinned = device.type == "cuda"
        # A generator of its own keeps the loader from drawing on the caller's random numbers.
        for batch in DataLoader(
            self, None, sampler=steps, num_workers=workers, pin_memory=pinned, generator=torch.Generator()
        ):
            if isinstance(batch, str):
                raise UserError(batch)
            yield batch.to(device)

    def __getitem__(self, step: int) -> Batch | str:
        try:
            images, boxes, labels = zip(*(self._example(step, slot) for slot in self.share), strict=True)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return str(error)
        return Batch(stack_channels_last(images), pad_sequence([*boxes], True), pad_sequence([*labels], True))

    def _example(self, step: int, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng((self.seed, 0, epoch)).permutation(len(self.samples)))
        index = int(self._order[1][(position * self.batch_size + slot) % len(self.samples)])
        boxes, labels = training_targets(self.samples[index])
        rng = np.random.default_rng((self.seed, 1, step, slot))
        image, moved, kept = self.augmentation(self._pixels(index), boxes, rng)
        return image, torch.from_numpy(moved), torch.from_numpy(labels[kept])

    def _pixels(self, index: int) -> Tensor:
        if index in self._cache:
            return self._cache[index]
        width, height = self.augmentation.useful_size
        picture = load_image(self.samples[index].image, at_least=(width, height))
        pixels = as_pixels(picture)
        if picture.width * picture.height > 2 * width * height:
            pixels = stretch(pixels, (min(picture.height, height), min(picture.width, width)), antialias=True)
        if pixels.numel() <= self._cache_room:
            self._cache[index] = pixels
            self._cache_room -= pixels.numel()
        return pixels
