"""Checks on what goes into a policy and on what a user's own code returns.

B is the number of observations, and K the number of chunks to sample for each.
"""

from numbers import Integral

import numpy as np
import torch

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.observation import Observation
from vlatune.spec import PolicySpec

MAX_SAMPLES = 10_000


def check_observation(spec: PolicySpec, obs: Observation) -> None:
    """Raise InputError unless `obs` has the state size, history and cameras that `spec` states."""
    if not isinstance(obs, Observation):
        raise InputError(f"obs must be a vlatune.Observation, not {type(obs).__name__}.")
    state_dim = obs.state.shape[1]
    if spec.state_dim not in (None, state_dim):
        raise InputError(f"The policy takes a state of {spec.state_dim} numbers, not {state_dim}.")
    if spec.past_actions and obs.past_actions is not None:
        expected_shape = (len(obs), spec.past_actions, spec.action_dim)
        if obs.past_actions.shape != expected_shape:
            raise InputError(f"past_actions must have the shape {list(expected_shape)}.")
    if spec.history and len(obs.past) not in (0, spec.history):
        raise InputError(f"The policy takes {spec.history} `past` observations, or none.")
    for camera in spec.cameras:
        if camera not in obs.images:
            raise InputError(
                f"The policy needs the camera {camera!r}; "
                f"the observation has {', '.join(obs.images) or 'none'}."
            )


def noise_for(
    spec: PolicySpec, batch_size: int, noise: Array | torch.Tensor | None, samples: int | None
) -> Array:
    """Return the caller's noise, or else new noise, as float32 [B, K, *noise_shape]."""
    if samples is None:
        shape: tuple[int, ...] = (batch_size, *spec.noise_shape)
    elif isinstance(samples, Integral) and 1 <= samples <= MAX_SAMPLES:
        shape = (batch_size, samples, *spec.noise_shape)
    else:
        raise InputError(f"samples must be from 1 to {MAX_SAMPLES}, not {samples!r}.")

    if noise is None:
        draws = torch.randn(shape).numpy()
    else:
        draws = _to_float32(noise)
        if draws.shape != shape:
            raise InputError(f"noise must have the shape {list(shape)}, not {list(draws.shape)}.")
        if not np.isfinite(draws).all():
            raise InputError("noise holds NaN or infinity.")
    return draws if samples else draws[:, None]


def checked_tensor(method: str, result: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return what `method` returned as float32, or raise InputError if its shape is wrong.

    A wrong shape could otherwise broadcast into wrong actions without anyone noticing.
    """
    if not isinstance(result, torch.Tensor) or result.shape != shape:
        actual = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise InputError(f"{method} must return a tensor of shape {list(shape)}, not {actual}.")
    return result.float()


def checked_prediction(result: Array | torch.Tensor, shape: tuple[int, ...]) -> Array:
    """Return what `predict` returned as float32, or raise InputError if its shape is wrong."""
    is_array = isinstance(result, np.ndarray | torch.Tensor)
    if not is_array or tuple(result.shape) != shape:
        actual = list(result.shape) if is_array else type(result).__name__
        raise InputError(
            f"predict must return an array or a tensor of shape {list(shape)}, not {actual}."
        )
    return _to_float32(result)


def _to_float32(values: Array | torch.Tensor) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float32).numpy()
    return np.asarray(values, np.float32)
