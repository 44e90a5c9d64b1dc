"""Real-time chunking (Black et al., 2025): steer a new chunk toward what is left of the old one.

This is lerobot's variant. The paper backpropagates the error through the network; lerobot, and
vlatune, take that Jacobian to be the identity, so guidance costs no evaluation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlatune.spec import Array

if TYPE_CHECKING:  # schedulers make guides without loading torch
    from torch import Tensor

MAX_STRENGTH = 10.0
GuidanceFn = Callable[
    ["Tensor", "Tensor", float], "Tensor"
]  # (dx, x, t) -> dx, guided or as it was


class RtcTarget(NamedTuple):
    actions: Array  # [..., H, A] in the robot's units
    weights: Array  # [..., H], from 1 (will have been executed) to 0 (free)


def make_rtc_target(leftover: Array, delay: int, shape: tuple[int, int]) -> RtcTarget:
    """Full weight during the delay, then the paper's exponential decay over the overlap."""
    rtc_target = RtcTarget(np.zeros(shape, np.float32), np.zeros(shape[0], np.float32))
    if overlap := len(leftover):
        rtc_target.actions[:overlap], rtc_target.actions[overlap:] = leftover, leftover[-1]
        frozen = min(delay, overlap)
        fading = np.linspace(1, 0, overlap - frozen + 2)[1:-1]
        rtc_target.weights[:frozen] = 1
        rtc_target.weights[frozen:overlap] = fading * np.expm1(fading) / (math.e - 1)
    return rtc_target


def guided_velocity(
    dx: Tensor, x: Tensor, t: float, N: int, target: Tensor, weights: Tensor
) -> Tensor:
    """`dx` at `x`, corrected toward `target`. All four tensors have one shape."""
    most = min(MAX_STRENGTH, N)  # any stronger, and a step of 1/N would overshoot the target
    strength = min((t**2 + (1 - t) ** 2) / (t * (1 - t)), most) if 0 < t < 1 else most
    return dx - strength * weights * (target - (x - t * dx))
