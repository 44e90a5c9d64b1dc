"""Real-time chunking, or RTC (Black et al., 2025): steer a new chunk toward the rest of the old.

This is lerobot's variant. The paper backpropagates the error through the network. lerobot and
vlatune take that Jacobian to be the identity, so guidance costs no extra network evaluation.

A chunk has H actions of A dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlatune.arrays import Array

if TYPE_CHECKING:  # schedulers build RTC targets without loading torch
    from torch import Tensor

MAX_STRENGTH = 10.0

# Maps (velocity dx, point x, flow time t) to the velocity that the solver should follow.
GuidanceFn = Callable[["Tensor", "Tensor", float], "Tensor"]


class RtcTarget(NamedTuple):
    """The actions that a new chunk should stay close to, and how strongly at each step."""

    actions: Array  # [..., H, A], in the robot's units
    weights: Array  # [..., H], from 1 (executed before the new chunk arrives) to 0 (unconstrained)


def make_rtc_target(leftover: Array, delay: int, shape: tuple[int, int]) -> RtcTarget:
    """Build a target of `shape` (H, A) from `leftover` [n, A], the old chunk's next actions.

    The first `delay` actions get weight 1, because they run while the new chunk is computed. Over
    the rest of `leftover` the weight follows the paper's exponential decay, and then it is 0.
    """
    horizon, _ = shape
    actions = np.zeros(shape, np.float32)
    weights = np.zeros(horizon, np.float32)
    overlap = len(leftover)
    if overlap:
        actions[:overlap] = leftover
        actions[overlap:] = leftover[-1]
        committed = min(delay, overlap)
        ramp = np.linspace(1, 0, overlap - committed + 2)[1:-1]  # without the endpoints 1 and 0
        weights[:committed] = 1
        weights[committed:overlap] = ramp * np.expm1(ramp) / (math.e - 1)
    return RtcTarget(actions, weights)


def guided_velocity(
    dx: Tensor, x: Tensor, t: float, N: int, target: Tensor, weights: Tensor
) -> Tensor:
    """Correct the velocity `dx` at `x` and time `t`, so that the flow ends nearer to `target`.

    All four tensors have the same shape. `N` is the number of solver steps.
    """
    strength = min(MAX_STRENGTH, N)  # any stronger, and a step of 1/N would overshoot the target
    if 0 < t < 1:  # the paper's guidance weight, which grows without bound toward either end
        strength = min((t**2 + (1 - t) ** 2) / (t * (1 - t)), strength)
    predicted_chunk = x - t * dx
    return dx - strength * weights * (target - predicted_chunk)
