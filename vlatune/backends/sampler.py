"""A policy that encodes an observation once, and then turns noise into chunks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.backends.base import Backend, Chunks
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.flow.guidance import GuidanceFn, RtcTarget, guided_velocity
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import Array, Observation


class Sampler(Backend):
    @abstractmethod
    def encode(self, obs: Observation) -> Any:
        """The context of each observation: a tensor or a tuple of tensors, batch first."""

    @abstractmethod
    def solve(
        self, context: Any, x: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """From noise x [B, *noise_shape] to a chunk of that shape, in the model's units."""

    def decode(self, context: Any, x: Tensor) -> Tensor:
        """The finished x as actions [B, H, A] in the robot's units."""
        return x[:, : self.spec.horizon, : self.spec.action_dim]

    def normalise(self, context: Any, actions: Tensor) -> Tensor:
        """The inverse of `decode`, on [B, H, A]. Only real-time chunking needs it."""
        return actions

    def unsupported_knobs(self) -> Mapping[str, str]:
        kind = type(self)
        if kind.decode is Sampler.decode or kind.normalise is not Sampler.normalise:
            return self.spec.fixed
        reason = f"{kind.__name__} needs `normalise(context, actions)`, the inverse of its `decode`"
        return {"rtc": reason, **self.spec.fixed}

    @torch.inference_mode()
    def draw_chunks(
        self,
        obs: Observation,
        solver_configs: Sequence[SolverConfig],
        noise: Array,
        rtc_target: RtcTarget | None = None,
    ) -> Chunks:
        batch, K = noise.shape[:2]
        shape = (batch, K, self.spec.horizon, self.spec.action_dim)
        chunks = Chunks(np.empty(shape, np.float32), np.empty(shape, np.float32))
        context = self.encode(obs)  # once, whatever the depths and the number of samples
        pull = rtc_target and self._pull(context, rtc_target)
        for solver_config in dict.fromkeys(solver_configs):
            rows = [row for row in range(batch) if solver_configs[row] == solver_config]
            own = context
            if K > 1 or len(rows) < batch:
                own = self.select_context(context, rows, K)
            own_pull = [self._take(part, rows, K) for part in pull or ()]
            for out, part in zip(
                chunks, self._draw(own, noise[rows], solver_config, own_pull), strict=True
            ):
                out[rows] = part
        return chunks

    @torch.inference_mode()
    def draw_at_each(
        self, obs: Observation, solver_configs: Sequence[SolverConfig], noise: Array
    ) -> list[Chunks]:
        context = self.select_context(self.encode(obs), list(range(len(obs))), noise.shape[1])
        return [self._draw(context, noise, solver_config, []) for solver_config in solver_configs]

    def select_context(self, context: Any, rows: list[int], K: int) -> Any:
        """The context of `rows`, each repeated K times in a row."""
        if isinstance(context, Tensor):
            return self._take(context, rows, K)
        if context is None:
            return None
        if not isinstance(context, tuple | list):
            raise InputError(
                f"encode must return a tensor or a tuple of tensors, not {type(context).__name__}."
            )
        parts = [self.select_context(part, rows, K) for part in context]
        return getattr(context, "_make", tuple)(parts)  # a named tuple keeps its names

    def _take(self, tensor: Tensor, rows: list[int], K: int) -> Tensor:
        return tensor[to_tensor(np.repeat(rows, K), tensor.device)]

    def _pull(self, context: Any, rtc_target: RtcTarget) -> tuple[Tensor, Tensor]:
        """The guide's target and weights, each [B, *noise_shape] in the model's units."""
        actions, weights = map(self._on_device, rtc_target)
        target = checked("normalise", self.normalise(context, actions), actions.shape)
        # A dimension that never varied in training has no finite place in the model's units.
        weights = weights[..., None] * target.isfinite()
        rows, columns = np.subtract(self.spec.noise_shape, actions.shape[1:]).tolist()
        padding = (0, columns, 0, rows)
        return F.pad(target.where(weights > 0, 0), padding), F.pad(weights, padding)

    def _draw(
        self, context: Any, noise: Array, solver_config: SolverConfig, pull: Sequence[Tensor]
    ) -> Chunks:
        def guidance(dx: Tensor, x: Tensor, t: float) -> Tensor:
            return guided_velocity(dx, x, t, solver_config.N, *pull) if pull else dx

        x = self.solve(context, self._on_device(noise).flatten(0, 1), solver_config, guidance)
        real = x[:, : self.spec.horizon, : self.spec.action_dim]
        normalised = real.clone()  # decode may work in place
        actions = checked("decode", self.decode(context, x), real.shape).cpu().numpy()
        shape = (*noise.shape[:2], *real.shape[1:])
        return Chunks(actions.reshape(shape), normalised.cpu().numpy().reshape(shape))

    def _on_device(self, values: Array) -> Tensor:
        """A copy. The host does not wait for it, so it can queue the steps behind the prefix."""
        return to_tensor(values, torch.device(self.device))


def checked(method: str, result: Tensor, shape: torch.Size) -> Tensor:
    """`result` as float32. Any other shape could broadcast into wrong actions, unnoticed."""
    if not isinstance(result, Tensor) or result.shape != shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{method} must return a tensor of shape {list(shape)}, not {found}.")
    return result.float()
