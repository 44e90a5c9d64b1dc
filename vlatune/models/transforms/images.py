"""Resizes camera frames, uint8 [B, height, width, 3], to a model's input [B, 3, height, width].

Values stay on the scale of 0 to 255. A policy is sensitive to the resampling that it was trained
with, so each transform reproduces the method of the library that trains that model.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.arrays import Array
from vlatune.backends.placement import to_tensor
from vlatune.machine import available_cores

MAX_FRAMES_WITHOUT_THREADS = 4
MAX_RESIZE_THREADS = 8


def to_device(frames: Array, device: torch.device) -> Tensor:
    """Copy frames [B, height, width, 3] to `device`, as a tensor [B, 3, height, width]."""
    return to_tensor(frames, device).permute(0, 3, 1, 2)


def resize_bytes(images: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Resize uint8 images [B, 3, height, width] with antialiasing, and return uint8.

    torch can resize uint8 directly only on a CPU. Other devices resize in float32 and then round.
    """
    if images.shape[2:] == size:
        return images
    if images.device.type == "cpu":
        return F.interpolate(images, size, mode=mode, antialias=True)
    resized = F.interpolate(images.float(), size, mode=mode, antialias=True)
    return resized.clamp(0, 255).round().to(torch.uint8)


def thumbnail(frame: Array, side: int) -> Array:
    """Resize one frame to [side, side, 3] for a small policy, without keeping its aspect ratio."""
    return _resize_by_area(frame, side, side)


def pad_to_square(images: Tensor, side: int, fill: float = 0) -> Tensor:
    """Center images [B, 3, height, width] on a square of `side` pixels, black by default."""
    extra_rows = side - images.shape[2]
    extra_columns = side - images.shape[3]
    if not extra_rows and not extra_columns:
        return images
    top = extra_rows // 2
    left = extra_columns // 2
    if fill < 0:
        images = images.float()
    return F.pad(images, (left, extra_columns - left, top, extra_rows - top), value=fill)


@dataclass(frozen=True)
class Letterbox:
    """The image transform of pi0 and pi0.5: fit the whole frame in a square, and pad the rest."""

    side: int  # in pixels
    antialias: bool  # true for openpi, which resizes as Pillow does; false for lerobot
    fill: float = 0.0  # the padding's value: black, except in old releases of lerobot

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        images = to_device(frames, device)
        ratio = max(images.shape[2:]) / self.side
        height = max(int(images.shape[2] / ratio), 1)
        width = max(int(images.shape[3] / ratio), 1)
        if self.antialias:
            images = resize_bytes(images, (height, width), "bilinear")
        elif images.shape[2:] != (height, width):
            images = F.interpolate(images.float(), (height, width), mode="bilinear")
        return pad_to_square(images, self.side, self.fill)


@dataclass(frozen=True)
class CenterCrop:
    """GR00T's image transform: resize, crop about the center, and resize again."""

    target: tuple[int, int]  # the final height and width, unless `by_area`
    edge: int  # the shorter side after the first resize, in pixels
    fraction: float  # the part of each side that the crop keeps
    letterbox: bool  # pad the frame to a square first
    by_area: bool  # NVIDIA's area resize, which keeps the aspect ratio; else lerobot's bicubic

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        if self.letterbox:
            frames = _pad_frames_to_square(frames)
        if self.by_area:
            map_frames = _thread_pool().map if len(frames) > MAX_FRAMES_WITHOUT_THREADS else map
            cropped_frames = list(map_frames(self._crop_by_area, frames))
            return to_device(np.stack(cropped_frames), device)
        images = resize_bytes(to_device(frames, device), (self.edge, self.edge), "bicubic")
        crop = _center_slice(self.edge, round(self.edge * self.fraction))
        return resize_bytes(images[:, :, crop, crop], self.target, "bicubic")

    def _crop_by_area(self, frame: Array) -> Array:
        """Transform one frame with OpenCV, whose fixed-point rounding torch cannot reproduce."""
        frame = _resize_shorter_side(frame, self.edge)
        height, width = frame.shape[:2]
        rows = _center_slice(height, int(height * self.fraction))
        columns = _center_slice(width, int(width * self.fraction))
        return _resize_shorter_side(frame[rows, columns], self.edge)


def _pad_frames_to_square(frames: Array) -> Array:
    """Pad frames [B, height, width, 3] with black to the length of their longer side."""
    images = to_device(frames, torch.device("cpu"))
    return pad_to_square(images, max(frames.shape[1:3])).permute(0, 2, 3, 1).numpy()


def _resize_shorter_side(frame: Array, length: int) -> Array:
    """Resize a frame so that its shorter side has `length` pixels, keeping its aspect ratio."""
    height, width = frame.shape[:2]
    scale = length / min(height, width)
    new_height = round(height * scale)
    new_width = round(width * scale)
    if (new_height, new_width) == (height, width):
        return frame
    return _resize_by_area(frame, new_height, new_width)


def _resize_by_area(frame: Array, height: int, width: int) -> Array:
    """Resize a frame with OpenCV's area interpolation."""
    import cv2

    return cv2.resize(np.ascontiguousarray(frame), (width, height), interpolation=cv2.INTER_AREA)


@functools.cache
def _thread_pool() -> ThreadPoolExecutor:
    """Return the shared threads for resizing. They run in parallel, as OpenCV releases the GIL."""
    return ThreadPoolExecutor(min(available_cores(), MAX_RESIZE_THREADS))


def _center_slice(length: int, crop_length: int) -> slice:
    """Return the slice of the middle `crop_length` pixels, and of at least one."""
    start = (length - crop_length) // 2
    return slice(start, start + max(crop_length, 1))
