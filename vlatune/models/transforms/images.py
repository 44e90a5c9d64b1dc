"""From camera frames, uint8 [B, H, W, 3], to each model's view, [B, 3, h, w] on a 0–255 scale.

A policy is sensitive to the resampling that it was trained with, so each upstream's is kept.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.backends.placement import to_tensor
from vlatune.machine import available_cores
from vlatune.spec import Array

FRAMES_WORTH_THREADS = 4


def to_device(frames: Array, device: torch.device) -> Tensor:
    return to_tensor(frames, device).permute(0, 3, 1, 2)


def resize_bytes(images: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Antialiased, from uint8 to uint8. Only the CPU has that kernel; elsewhere it is rounded."""
    if images.shape[2:] == size:
        return images
    if images.device.type == "cpu":
        return F.interpolate(images, size, mode=mode, antialias=True)
    resized = F.interpolate(images.float(), size, mode=mode, antialias=True)
    return resized.clamp(0, 255).round().to(torch.uint8)


def thumbnail(frame: Array, side: int) -> Array:
    """A small policy's view of one frame: [side, side, 3], squeezed if it was not square."""
    import cv2

    return cv2.resize(np.ascontiguousarray(frame), (side, side), interpolation=cv2.INTER_AREA)


def pad_to_square(images: Tensor, side: int) -> Tensor:
    """Centred, with black."""
    rows, columns = side - images.shape[2], side - images.shape[3]
    if not rows and not columns:
        return images
    return F.pad(images, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


@dataclass(frozen=True)
class Letterbox:
    """pi0's and pi0.5's view: the whole frame, undistorted, in a square."""

    side: int
    antialias: bool  # openpi resizes as Pillow does; lerobot resizes floats and does not smooth

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        images = to_device(frames, device)
        ratio = max(images.shape[2:]) / self.side
        height, width = (max(int(length / ratio), 1) for length in images.shape[2:])
        if self.antialias:
            images = resize_bytes(images, (height, width), "bilinear")
        elif images.shape[2:] != (height, width):
            images = F.interpolate(images.float(), (height, width), mode="bilinear")
        return pad_to_square(images, self.side)


@dataclass(frozen=True)
class CenterCrop:
    """GR00T's view: resized, cropped about the centre, and resized again."""

    target: tuple[int, int]
    edge: int  # after the first resize
    fraction: float  # of each side that is kept
    letterbox: bool
    by_area: bool  # NVIDIA's way, which keeps the aspect ratio, and not lerobot's bicubic

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        if self.by_area:
            each = _threads().map if len(frames) > FRAMES_WORTH_THREADS else map
            return to_device(np.stack(list(each(self._by_area, self._boxed(frames)))), device)
        images = resize_bytes(
            to_device(self._boxed(frames), device), (self.edge, self.edge), "bicubic"
        )
        kept = _middle(self.edge, round(self.edge * self.fraction))
        return resize_bytes(images[:, :, kept, kept], self.target, "bicubic")

    def _boxed(self, frames: Array) -> Array:
        if not self.letterbox:
            return frames
        images = pad_to_square(to_device(frames, torch.device("cpu")), max(frames.shape[1:3]))
        return images.permute(0, 2, 3, 1).numpy()

    def _by_area(self, frame: Array) -> Array:
        """On the host: OpenCV's fixed-point rounding has no equal in torch."""
        import cv2

        def fit(image: Array) -> Array:
            scale = self.edge / min(image.shape[:2])
            size = round(image.shape[1] * scale), round(image.shape[0] * scale)
            if size == image.shape[1::-1]:
                return image
            return cv2.resize(np.ascontiguousarray(image), size, interpolation=cv2.INTER_AREA)

        frame = fit(frame)
        rows, columns = (_middle(length, int(length * self.fraction)) for length in frame.shape[:2])
        return fit(frame[rows, columns])


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """OpenCV resizes outside the GIL."""
    return ThreadPoolExecutor(min(available_cores(), 8))


def _middle(length: int, kept: int) -> slice:
    start = (length - kept) // 2
    return slice(start, start + max(kept, 1))
