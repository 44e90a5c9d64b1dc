"""Normalisation, with each upstream's treatment of a dimension that never varied."""

import hashlib
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from vlatune.errors import InputError


def checked_statistic(values: Any) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float32)
    if not tensor.numel() or not tensor.isfinite().all():
        raise InputError("Its statistics are empty, NaN or infinite. Compute them again.")
    return torch.atleast_1d(tensor).clone()


class Normalizer(nn.Module):
    """normalised = (value − offset) / unit − shift, by dimension [D] or also by row [H, D]."""

    offset: Tensor
    unit: Tensor
    shift: Tensor

    def __init__(
        self, mode: str, offset: Tensor, unit: Tensor, shift: Tensor, clip: bool = False
    ) -> None:
        super().__init__()
        self.mode, self.clip = mode, clip
        for name, values in {"offset": offset, "unit": unit, "shift": shift}.items():
            self.register_buffer(name, values)

    @classmethod
    def standard(cls, mean: Tensor, std: Tensor, mode: str = "mean and std") -> Self:
        return cls(mode, mean, std, torch.zeros_like(mean))

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls.standard(torch.zeros(size), torch.ones(size), "not normalised")

    @classmethod
    def between(cls, mode: str, low: Tensor, width: Tensor, clip: bool = False) -> Self:
        """From −1 at `low` to 1 at `low + width`. With no width, 0 stands for `low`."""
        return cls(mode, low, width / 2, (width != 0).float(), clip)

    @property
    def size(self) -> int:
        return self.offset.shape[-1]

    def normalise(self, values: Tensor) -> Tensor:
        scaled = (values - self.offset) / self.unit.where(self.unit != 0, math.inf) - self.shift
        return scaled.clamp(-1, 1) if self.clip else scaled

    def unnormalize(self, scaled: Tensor) -> Tensor:
        scaled = scaled.clamp(-1, 1) if self.clip else scaled
        return (scaled + self.shift) * self.unit + self.offset

    def __str__(self) -> str:
        digest = hashlib.sha256(torch.stack([self.offset, self.unit]).cpu().numpy().tobytes())
        return f"{self.mode}{', clipped' * self.clip} ({digest.hexdigest()[:8]})"
