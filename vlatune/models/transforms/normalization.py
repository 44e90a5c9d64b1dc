"""Normalization of states and actions by a data set's statistics."""

import hashlib
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from vlatune.errors import InputError


def checked_statistic(values: Any) -> Tensor:
    """Copy a statistic, such as a mean, to a float32 tensor. Refuse an empty or non-finite one."""
    tensor = torch.as_tensor(values, dtype=torch.float32)
    if not tensor.numel() or not tensor.isfinite().all():
        raise InputError(
            "The checkpoint's statistics are empty, NaN or infinite. Compute them again."
        )
    return torch.atleast_1d(tensor).clone()


class Normalizer(nn.Module):
    """An affine map between raw and normalized values: (value − offset) / unit − shift.

    The three tensors are [D], or [H, D] if each of a chunk's H actions has its own statistics. A
    dimension whose `unit` is 0 never varied in training: it normalizes to −shift, and unnormalizes
    to `offset`. With `clip`, normalized values are limited to [−1, 1] in both directions.

    `mode` describes the statistics in words. Checkpoint hashes include it through `__str__`, so
    neither the modes' spelling nor that text may change.
    """

    offset: Tensor
    unit: Tensor
    shift: Tensor

    def __init__(
        self, mode: str, offset: Tensor, unit: Tensor, shift: Tensor, clip: bool = False
    ) -> None:
        super().__init__()
        self.mode = mode
        self.clip = clip
        self.register_buffer("offset", offset)
        self.register_buffer("unit", unit)
        self.register_buffer("shift", shift)

    @classmethod
    def standard(cls, mean: Tensor, std: Tensor, mode: str = "mean and std") -> Self:
        """Return a normalizer that subtracts `mean` and divides by `std`."""
        return cls(mode, offset=mean, unit=std, shift=torch.zeros_like(mean))

    @classmethod
    def identity(cls, size: int) -> Self:
        """Return a normalizer that leaves `size` dimensions unchanged."""
        return cls.standard(torch.zeros(size), torch.ones(size), "not normalised")

    @classmethod
    def between(cls, mode: str, low: Tensor, width: Tensor, clip: bool = False) -> Self:
        """Return a normalizer that maps `low` to −1 and `low + width` to 1.

        In a dimension whose width is 0, `low` maps to 0.
        """
        return cls(mode, offset=low, unit=width / 2, shift=(width != 0).float(), clip=clip)

    @property
    def size(self) -> int:
        """The number of dimensions, D."""
        return self.offset.shape[-1]

    def normalize(self, values: Tensor) -> Tensor:
        """Convert raw values [..., D] to the model's scale."""
        divisor = self.unit.where(self.unit != 0, math.inf)
        return self._clipped((values - self.offset) / divisor - self.shift)

    def unnormalize(self, normalized: Tensor) -> Tensor:
        """Convert values [..., D] on the model's scale back to raw units."""
        return (self._clipped(normalized) + self.shift) * self.unit + self.offset

    def _clipped(self, normalized: Tensor) -> Tensor:
        return normalized.clamp(-1, 1) if self.clip else normalized

    def __str__(self) -> str:
        statistics = torch.stack([self.offset, self.unit]).cpu().numpy()
        digest = hashlib.sha256(statistics.tobytes()).hexdigest()
        description = f"{self.mode}, clipped" if self.clip else self.mode
        return f"{description} ({digest[:8]})"
