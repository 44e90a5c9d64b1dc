"""The small convolutional networks that encode a trained policy's camera images."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

IMAGE_SIZE = 64  # every image is resized to a square with this many pixels per side
CHANNELS = (16, 32, 64, 64)  # the output channels of each convolution
FEATURES_PER_CAMERA = 64


class ImageEncoders(nn.ModuleList):
    """A list of convolutional encoders, one per camera, that share no weights."""

    def __init__(self, cameras: Sequence[str]) -> None:
        super().__init__(_build_encoder() for _ in cameras)

    def forward(self, views: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Encode uint8 images [B, cameras, height, width, 3].

        Returns one tensor [B, FEATURES_PER_CAMERA] per camera.
        """
        # The permutation gives [cameras, B, 3, height, width], and leaves the channels last in
        # memory. The pixel values are scaled to [-1, 1].
        pixels = views.to(dtype).permute(1, 0, 4, 2, 3) / 127.5 - 1
        return [encoder(pixels[camera]) for camera, encoder in enumerate(self)]


def _build_encoder() -> nn.Sequential:
    """Build one camera's encoder: convolutions that each halve the image, then a linear layer."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise((3, *CHANNELS)):
        layers += [
            nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=2, padding=1),
            nn.GroupNorm(num_groups=4, num_channels=out_channels),
            nn.ReLU(),
        ]
    final_side = IMAGE_SIZE // 2 ** len(CHANNELS)
    flattened_size = final_side**2 * CHANNELS[-1]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(flattened_size, FEATURES_PER_CAMERA))
