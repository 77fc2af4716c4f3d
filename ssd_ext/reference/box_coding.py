"""The twins of ``encode`` and ``decode``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ssd_ext.reference.boxes import centre_and_size
from ssd_ext.reference.tensors import real_type

MAX_LOG_GROWTH = math.log(1000 / 16)


def encode(boxes: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Twin of :func:`ssd_ext.encode`."""
    real = real_type(boxes, priors)
    centre, size = centre_and_size(boxes.to(real))
    prior_centre, prior_size = centre_and_size(priors.detach().to(real))
    shift = (centre - prior_centre) / (variances[0] * prior_size)
    return torch.cat([shift, torch.log(size / prior_size) / variances[1]], -1)


def decode(offsets: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Twin of :func:`ssd_ext.decode`."""
    real = real_type(offsets, priors)
    offsets = offsets.to(real)
    prior_centre, prior_size = centre_and_size(priors.detach().to(real))
    centre = offsets[..., :2] * variances[0] * prior_size + prior_centre
    size = torch.exp((offsets[..., 2:] * variances[1]).clamp(max=MAX_LOG_GROWTH)) * prior_size
    return torch.cat([centre - 0.5 * size, centre + 0.5 * size], -1)
