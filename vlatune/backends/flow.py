"""The one sampler behind every flow-matching policy."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.base import Backend, Chunks
from vlatune.errors import InputError
from vlatune.flow.solvers import Depth, integrate
from vlatune.spec import Array, Observation


class FlowBackend(Backend):
    """A policy given by `encode`, `velocity` and, if its units differ, `decode`."""

    @abstractmethod
    def encode(self, obs: Observation) -> Any:
        """The context of each observation: a tensor or a tuple of tensors, batch first."""

    @abstractmethod
    def velocity(self, context: Any, x: Tensor, t: Tensor) -> Tensor:
        """dx/dt at x [B, *noise_shape] and t [B], which runs from 1 (noise) to 0 (actions)."""

    def velocity_at(self, context: Any, x: Tensor, t: float) -> Tensor:
        """`velocity` at one time for all rows. A network that caches by time overrides this."""
        return self.velocity(context, x, x.new_full(x.shape[:1], t))

    def decode(self, context: Any, x: Tensor) -> Tensor:
        """The finished x as actions [B, H, A] in the robot's units."""
        return x[:, : self.spec.horizon, : self.spec.action_dim]

    @torch.inference_mode()
    def draw_chunks(self, obs: Observation, depths: Sequence[Depth], noise: Array) -> Chunks:
        batch, K = noise.shape[:2]
        shape = (batch, K, self.spec.horizon, self.spec.action_dim)
        chunks = Chunks(np.empty(shape, np.float32), np.empty(shape, np.float32))
        context = self.encode(obs)  # once, whatever the depths and the number of samples
        for depth in dict.fromkeys(depths):
            rows = [row for row in range(batch) if depths[row] == depth]
            own = context
            if K > 1 or len(rows) < batch:
                own = self.select_context(context, rows, K)
            x = torch.tensor(noise[rows], device=self.device).flatten(0, 1)
            for out, part in zip(chunks, self._solve(own, x, depth), strict=True):
                out[rows] = part.reshape(len(rows), *shape[1:])
        return chunks

    def select_context(self, context: Any, rows: list[int], K: int) -> Any:
        """The context of `rows`, each repeated K times in a row."""
        if isinstance(context, Tensor):
            return context[rows].repeat_interleave(K, dim=0)
        if context is None:
            return None
        if not isinstance(context, tuple | list):
            raise InputError(
                f"encode must return a tensor or a tuple of tensors, not {type(context).__name__}."
            )
        parts = [self.select_context(part, rows, K) for part in context]
        return getattr(context, "_make", tuple)(parts)  # a named tuple keeps its names

    def _solve(self, context: Any, x: Tensor, depth: Depth) -> Chunks:
        def velocity(x: Tensor, t: float) -> Tensor:
            return _checked("velocity", self.velocity_at(context, x, t), x.shape)

        x = integrate(velocity, x, depth)
        real = x[:, : self.spec.horizon, : self.spec.action_dim]
        normalised = real.cpu().numpy().copy()  # decode may work in place
        actions = _checked("decode", self.decode(context, x), real.shape)
        return Chunks(actions.cpu().numpy(), normalised)


def _checked(method: str, result: Tensor, shape: torch.Size) -> Tensor:
    """`result` as float32. Any other shape could broadcast into wrong actions, unnoticed."""
    if not isinstance(result, Tensor) or result.shape != shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{method} must return a tensor of shape {list(shape)}, not {found}.")
    return result.float()
