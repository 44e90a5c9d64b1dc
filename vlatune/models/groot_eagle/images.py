"""The image transforms that only GR00T N1.5 and N1.6 use.

A transform turns one camera's frames for B observations, uint8 [B, height, width, 3], into images
[B, 3, height, width] on `device`. models/transforms/images.py has those of the other models.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.arrays import Array
from vlatune.models.transforms.images import resize_bytes, to_device

N15_IMAGE_SIDE = 224  # in pixels


@dataclass(frozen=True)
class CropAndStretch:
    """N1.5's transform in NVIDIA's code: crop about the center, and resize to a square."""

    side: int  # in pixels
    fraction: float  # the part of each side that the crop keeps

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        images = to_device(frames, device).float() / 255
        height = int(images.shape[2] * self.fraction)
        width = int(images.shape[3] * self.fraction)
        images = _crop_center(images, height, width)
        images = F.interpolate(images, (self.side, self.side), mode="bilinear", antialias=True)
        return (images * 255).to(torch.uint8)  # NVIDIA rounds down


@dataclass(frozen=True)
class Stretch:
    """N1.5's transform in lerobot: resize the whole frame to a square."""

    side: int  # in pixels

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        return resize_bytes(to_device(frames, device), (self.side, self.side), "bicubic")


def resize_with_pillow(images: Tensor, height: int, width: int) -> Array:
    """Resize uint8 images [B, 3, height, width] on the host, to frames [B, height, width, 3].

    torch's bicubic resize differs from Pillow's in the last bit of some pixels.
    """
    from PIL import Image

    frames = images.permute(0, 2, 3, 1).numpy()
    bicubic = Image.Resampling.BICUBIC
    resized = [Image.fromarray(frame).resize((width, height), bicubic) for frame in frames]
    return np.stack([np.asarray(image) for image in resized])


def _crop_center(images: Tensor, height: int, width: int) -> Tensor:
    """Return the middle of images [B, 3, ...], at least one pixel, placed as torchvision does."""
    height = max(height, 1)
    width = max(width, 1)
    top = round((images.shape[2] - height) / 2)
    left = round((images.shape[3] - width) / 2)
    return images[:, :, top : top + height, left : left + width]
