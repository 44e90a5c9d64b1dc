"""Any Gymnasium environment with continuous actions."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlatune.envs.base import Environment, Episode, Step
from vlatune.errors import InputError
from vlatune.spec import Array

SUCCESS_KEYS = ("is_success", "success")


class GymEnvironment(Environment):
    """Give it a `spec` and `make`. The other methods have defaults that suit most environments."""

    env: Any = None
    _task: str | None = None

    @abstractmethod
    def make(self, task: str) -> Any:
        """The `gymnasium.Env` for `task`."""

    def state(self, observation: Any) -> Array:
        """Flattened, less any pictures. A dictionary's parts come in its space's order."""
        if not isinstance(observation, Mapping):
            return np.empty(0) if np.ndim(observation) == 3 else np.ravel(observation)
        space = self.env.observation_space
        keys = space.keys() if space.keys() == observation.keys() else sorted(observation)
        return np.concatenate([self.state(observation[key]) for key in keys])

    def image(self, observation: Any, camera: str) -> Array:
        """The observation's entry of that name, or else what `render` draws."""
        is_entry = isinstance(observation, Mapping) and camera in observation
        frame = observation[camera] if is_entry else self.env.render()
        if frame is None:
            raise InputError(f'For the camera {camera!r}, make it with render_mode="rgb_array".')
        return frame

    def succeeded(self, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool | None:
        """Whether this step solves the task; None if it does not say."""
        return next((bool(info[key]) for key in SUCCESS_KEYS if key in info), None)

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        if episode.task != self._task:
            self.close()
            self.env, self._task = self.make(episode.task), episode.task
            space, size = self.env.action_space, self.spec.action_dim
            if space.shape != (size,) or space.dtype.kind != "f":
                raise InputError(
                    f"{type(self).__name__}'s actions must be a Box of action_dim={size} real "
                    f"numbers, not {space}."
                )
        self._steps, self._was_judged = 0, False
        return self._seen(self.env.reset(seed=episode.start)[0], cameras)

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action.copy())
        success = self.succeeded(reward, terminated, info)
        self._steps += 1
        self._was_judged |= success is not None
        ended = bool(terminated or truncated)
        if (ended or self._steps == self.spec.max_steps) and not self._was_judged:
            raise InputError(
                f"{type(self).__name__}'s `info` never had is_success or success, so every episode "
                "would fail. Define `succeeded(self, reward, terminated, info)`."
            )
        return self._seen(observation, cameras)._replace(
            reward=float(reward), success=bool(success), failure=ended and not success
        )

    def close(self) -> None:
        if self.env is not None:
            self.env.close()
            self.env = self._task = None

    def _seen(self, observation: Any, cameras: Sequence[str]) -> Step:
        images = {camera: self.image(observation, camera) for camera in cameras}
        return Step(np.array(self.state(observation)), images=images)
