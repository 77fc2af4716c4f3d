"""Pictures as tensors, resampled alike for training and inference. Unlike the readers, this imports torch."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ssd_detector.data.images import upright_rgb
from ssd_detector.errors import UserError

Picture = Image.Image | np.ndarray | Tensor


def as_pixels(picture: Picture) -> Tensor:
    """Give ``[3, H, W]`` RGB in 0-255: uint8, or float32 if the picture was floating."""
    if isinstance(picture, Image.Image):
        pixels = torch.from_numpy(np.array(upright_rgb(picture))).permute(2, 0, 1)
    elif isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[2] == 3:
        pixels = torch.from_numpy(picture.copy()).permute(2, 0, 1)
    elif isinstance(picture, Tensor) and picture.ndim == 3 and picture.shape[0] == 3:
        pixels = picture
    else:
        got = f"{type(picture).__name__} {list(getattr(picture, 'shape', []))}"
        raise UserError(f"a picture is a PIL image, an [H, W, 3] array or a [3, H, W] tensor, got {got}")
    if not pixels.numel() or not (pixels.is_floating_point() or pixels.dtype == torch.uint8):
        raise UserError(f"a picture needs uint8 or floating pixels, got {pixels.dtype} {list(pixels.shape)}")
    if not pixels.is_floating_point():
        return pixels
    if (peak := float(pixels.max())) > 2:  # leaves room for the overshoot of bicubic resampling
        raise UserError(f"a picture of floating pixels must be in 0-1, got values up to {peak:g}")
    return pixels.float() * 255


def stretch(pixels: Tensor, size: tuple[int, int], *, antialias: bool) -> Tensor:
    """Resample ``[3, H, W]`` bilinearly. Antialiased bytes stay bytes on the CPU, which has a fast kernel for them."""
    if not (antialias and pixels.is_cpu):
        pixels = pixels.float()
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # strides that torch recognises as channels-last
    return functional.interpolate(batch, size, mode="bilinear", antialias=antialias)[0]


def stack_channels_last(pixels: Sequence[Tensor]) -> Tensor:
    """Stack ``[3, H, W]`` pictures in the memory order that convolutions are fastest in."""
    return torch.stack([picture.permute(1, 2, 0) for picture in pixels]).permute(0, 3, 1, 2)


def as_bytes(pixels: Tensor) -> np.ndarray:
    """Give ``[H, W, 3]`` uint8 for ``[3, H, W]`` in 0-255."""
    whole = pixels.round().clamp(0, 255).byte() if pixels.is_floating_point() else pixels
    return whole.permute(1, 2, 0).contiguous().cpu().numpy()
