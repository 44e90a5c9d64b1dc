"""Demonstrations: states and actions, step by step, in episodes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array


@dataclass(frozen=True, eq=False)
class Demos:
    state: Array  # [T, D], held as float32
    action: Array  # [T, A], likewise
    episode_ends: Array  # [E], one past each episode's last step
    rate_hz: float | None = None

    def __post_init__(self) -> None:
        for name in ("state", "action"):
            values = getattr(self, name)
            if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or not values.size:
                raise InputError(
                    f"{name} must be real numbers of shape [steps, size], "
                    f"not {values.dtype} {list(values.shape)}."
                )
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(values.reshape(len(values), -1), np.float32)
            if not (sound := np.isfinite(values).all(axis=1)).all():
                raise InputError(f"{name} is NaN or infinite at step {sound.argmin()}. Remove it.")
            object.__setattr__(self, name, values)
        steps, ends = len(self.state), self.episode_ends.ravel()
        if len(self.action) != steps:
            raise InputError(
                f"state has {steps} steps and action {len(self.action)}; they must agree."
            )
        is_whole = ends.dtype.kind in "fiu" and ends.size and (ends == np.floor(ends)).all()
        if not is_whole or ends[-1] != steps or (np.diff(ends.astype(int), prepend=0) < 1).any():
            raise InputError(
                "episode_ends must be whole numbers that rise, each one past an episode's last "
                f"step, and end at the number of steps, {steps}."
            )
        object.__setattr__(self, "episode_ends", ends.astype(np.int64))

    def __len__(self) -> int:
        return len(self.state)

    def chunks(self, rows: Array, horizon: int) -> Array:
        """The actions [B, H, A] from each of `rows` on. At an episode's end, the last repeats."""
        last = self.episode_ends[np.searchsorted(self.episode_ends, rows, side="right")] - 1
        return self.action[np.minimum(rows[:, None] + np.arange(horizon), last[:, None])]

    def anchored_dimensions(self) -> tuple[int, ...]:
        """Action dimensions that follow the state's of the same index, as position targets do."""
        shared = min(self.state.shape[1], self.action.shape[1])
        action = self.action[:, :shared].astype(np.float64)
        offset = action - self.state[:, :shared]
        return tuple(np.flatnonzero(offset.std(axis=0) < action.std(axis=0) / 2).tolist())

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for values in (self.state, self.action, self.episode_ends):
            digest.update(values.data)
        return digest.hexdigest()
