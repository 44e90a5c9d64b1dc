"""Diffusion Policy (Chi et al., 2023): denoising diffusion over the chunk, sampled by DDIM."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import MAX_N, SolverConfig
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW, ActionHead, Context
from vlatune.models.small.network import MlpShape

LEVELS = MAX_N  # of noise
# Predicting v, and not the noise, keeps a few steps usable. Standardised actions have no bounds.
SETTINGS: dict[str, Any] = {"prediction_type": "v_prediction", "clip_sample": False}
SCHEDULE: Any = DDIMScheduler(LEVELS, beta_schedule="squaredcos_cap_v2", **SETTINGS)


class Policy(ActionHead):
    N = 10
    FIXED: ClassVar = {
        "solver": "DDIM is its own solver, and N counts its steps",
        "rtc": RTC_NEEDS_FLOW,
    }

    def __init__(self, shape: MlpShape) -> None:
        self.assemble(shape, inputs=shape.chunk_size, times=1, outputs=shape.chunk_size)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        noise, level = torch.randn_like(chunk), torch.randint(LEVELS, (len(chunk),))
        predicted = self._predict(context, SCHEDULE.add_noise(chunk, noise, level), level)
        return F.mse_loss(predicted, SCHEDULE.get_velocity(chunk, noise, level))

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        (scheduler, levels), x = _respaced(solver_config.N), noise
        for step in reversed(range(solver_config.N)):
            predicted = self._predict(context, x, x.new_full(x.shape[:1], levels[step]))
            x = scheduler.step(predicted, step, x).prev_sample
        return x

    def _predict(self, context: Context, x: Tensor, level: Tensor) -> Tensor:
        return self.head(context.encoded, x.flatten(1), level / LEVELS).view_as(x)


@functools.cache
def _respaced(N: int) -> tuple[Any, list[int]]:
    """A schedule of only N levels. diffusers' own skipping is off unless N divides LEVELS."""
    levels = np.arange(1, N + 1) * LEVELS // N - 1
    kept = SCHEDULE.alphas_cumprod.double().numpy()[levels]
    betas = np.minimum(1 - kept / np.append(1, kept[:-1]), 1 - 1e-6)
    scheduler: Any = DDIMScheduler(N, trained_betas=betas, **SETTINGS)
    scheduler.set_timesteps(N)
    return scheduler, levels.tolist()
