"""openpi's image resize, to the last bit."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.models.transforms.images import Letterbox, pad_to_square, to_device


@dataclass(frozen=True)
class PillowLetterbox:
    """Fits the whole frame in a square with Pillow, as openpi does, and pads it with black.

    torch's resize differs from Pillow's by one level in about one pixel of a thousand, which can
    move an action by 1e-4. A GPU uses torch's all the same, to keep the work off the host.
    """

    side: int  # in pixels

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return Letterbox(self.side, antialias=True)(frames, device)
        from PIL import Image

        ratio = max(frames.shape[1:3]) / self.side
        height = max(int(frames.shape[1] / ratio), 1)
        width = max(int(frames.shape[2] / ratio), 1)
        resized = [
            np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))
            for frame in frames
        ]
        return pad_to_square(to_device(np.stack(resized), device), self.side)
