"""The denoising diffusion head, after Diffusion Policy (Chi et al., 2023).

Shapes: B observations, H actions per chunk, A action dimensions. N is the number of denoising
steps, and v is the diffusion "velocity", a mix of the noise and the chunk.
"""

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

NOISE_LEVELS = MAX_N  # the number of diffusion timesteps in training
SCHEDULER_OPTIONS: dict[str, Any] = {
    # Predicting v, and not the noise, keeps sampling usable with only a few steps.
    "prediction_type": "v_prediction",
    # Standardized actions have no bounds to clip to.
    "clip_sample": False,
}
TRAINING_SCHEDULER: Any = DDIMScheduler(
    NOISE_LEVELS, beta_schedule="squaredcos_cap_v2", **SCHEDULER_OPTIONS
)


class DiffusionHead(ActionHead):
    """Learns to denoise a chunk on a cosine noise schedule, and samples with DDIM."""

    N = 10
    UNSUPPORTED_KNOBS: ClassVar = {
        "solver": "DDIM is its own solver, and N counts its steps",
        "rtc": RTC_NEEDS_FLOW,
    }

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(
            shape, input_size=shape.chunk_size, time_count=1, output_size=shape.chunk_size
        )

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Return the mean squared error of the v-prediction, at a random noise level per chunk."""
        noise = torch.randn_like(chunk)
        level = torch.randint(NOISE_LEVELS, (len(chunk),))
        noisy_chunk = TRAINING_SCHEDULER.add_noise(chunk, noise, level)
        predicted = self._predict_v(context, noisy_chunk, level)
        return F.mse_loss(predicted, TRAINING_SCHEDULER.get_velocity(chunk, noise, level))

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """Turn `noise` into a chunk in N DDIM steps."""
        scheduler, levels = _sampling_scheduler(solver_config.N)
        x = noise
        for step in reversed(range(solver_config.N)):
            level = x.new_full(x.shape[:1], levels[step])
            predicted = self._predict_v(context, x, level)
            x = scheduler.step(predicted, step, x).prev_sample
        return x

    def _predict_v(self, context: Context, x: Tensor, level: Tensor) -> Tensor:
        """Predict v for the noisy chunks `x` [B, H, A], whose noise levels are `level` [B]."""
        return self.predict_chunk(context.encoded, x, level / NOISE_LEVELS)


@functools.cache
def _sampling_scheduler(N: int) -> tuple[Any, list[int]]:
    """Return a DDIM scheduler with N steps, and the training noise level of each step.

    The scheduler is built from N evenly spaced levels of the training schedule, because
    diffusers' own way of skipping levels is inaccurate unless N divides NOISE_LEVELS.
    """
    levels = np.arange(1, N + 1) * NOISE_LEVELS // N - 1
    alphas_cumprod = TRAINING_SCHEDULER.alphas_cumprod.double().numpy()[levels]
    previous_alphas_cumprod = np.append(1, alphas_cumprod[:-1])
    betas = np.minimum(1 - alphas_cumprod / previous_alphas_cumprod, 1 - 1e-6)
    scheduler: Any = DDIMScheduler(N, trained_betas=betas, **SCHEDULER_OPTIONS)
    scheduler.set_timesteps(N)
    return scheduler, levels.tolist()
