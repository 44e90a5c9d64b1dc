"""The small convolutional encoder that a trained policy has for each camera."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

SIDE = 64  # frames are squeezed to this many pixels each way
CHANNELS = (16, 32, 64, 64)
FEATURES = 64


class ImageEncoders(nn.ModuleList):
    def __init__(self, cameras: Sequence[str]) -> None:
        super().__init__(_eye() for _ in cameras)

    def forward(self, views: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """[B, FEATURES] for each camera of `views`, uint8 [B, cameras, SIDE, SIDE, 3]."""
        pixels = views.to(dtype).permute(1, 0, 4, 2, 3) / 127.5 - 1  # channels stay last in memory
        return [eye(pixels[camera]) for camera, eye in enumerate(self)]


def _eye() -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, *CHANNELS)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU()]
    cells = (SIDE >> len(CHANNELS)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(cells * CHANNELS[-1], FEATURES))
