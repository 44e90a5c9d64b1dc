"""Any Gymnasium environment with continuous actions."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vlatune.envs.base import Environment, Episode, Step
from vlatune.errors import InputError
from vlatune.spec import INSTRUCTION_KEYS, Array

SUCCESS_KEYS = ("is_success", "success")


class GymEnvironment(Environment):
    """Give it a `spec` and `make`. The other methods have defaults that suit most environments."""

    env: Any = None
    beginning: tuple[Any, Any] = (None, {})  # what the latest reset gave: observation and info
    nested_cameras: frozenset[str] = frozenset()  # those that are not simply an observation's key
    _task: str | None = None
    _rendered_camera: str | None = None

    @abstractmethod
    def make(self, task: str) -> Any:
        """The `gymnasium.Env` for `task`."""

    def state(self, observation: Any) -> Array:
        """Flattened, less any pictures and text. A dictionary's parts come in its space's order."""
        if not isinstance(observation, Mapping):
            values = np.asarray(observation)
            is_state = values.ndim != 3 and values.dtype.kind not in "US"
            return values.ravel() if is_state else np.empty(0)
        space = self.env.observation_space
        keys = space.keys() if space.keys() == observation.keys() else sorted(observation)
        return np.concatenate([self.state(observation[key]) for key in keys])

    def image(self, observation: Any, camera: str) -> Array:
        """The observation's picture of that name, at any depth, or else what `render` draws."""
        is_entry = isinstance(observation, Mapping) and camera in observation
        if is_entry and not isinstance(observation[camera], Mapping):
            return observation[camera]
        pictures = dict(_pictures(observation))
        places = [place for place in pictures if _is_named(place, camera)]
        if len(places) == 1:
            self.nested_cameras |= {camera}
            return pictures[places[0]]
        fix = "Name its cameras so in the spec, or define `image(self, observation, camera)`."
        offered = ", ".join("/".join(place) for place in pictures) or "none"
        cameras = self.spec.cameras
        spare = [place for place in pictures if not any(_is_named(place, c) for c in cameras)]
        is_misnamed = len(pictures) > 1 and bool(spare)
        if places or is_misnamed or any(len(place) > 1 for place in pictures):
            count = "several pictures" if places else "no picture"
            raise InputError(
                f"{type(self).__name__}'s observation has {count} for the camera {camera!r}: it "
                f"has {offered}. {fix}"
            )
        if self._rendered_camera not in (None, camera):
            raise InputError(
                f"The cameras {self._rendered_camera!r} and {camera!r} would both get render()'s "
                f"one picture, since {type(self).__name__}'s observation has neither: it has "
                f"{offered}. {fix}"
            )
        self._rendered_camera = camera
        if (frame := self.env.render()) is None:
            raise InputError(f'For the camera {camera!r}, make it with render_mode="rgb_array".')
        return frame

    def instruction(self, observation: Any, info: Mapping[str, Any]) -> str | None:
        """The episode's, from what `reset` gave or from an attribute of the environment."""
        tables = [table for table in (observation, info) if isinstance(table, Mapping)]
        for key in INSTRUCTION_KEYS:
            for text in (*(table.get(key) for table in tables), _attribute(self.env, key)):
                least_words = 2 if key == "task" else 1  # a single word there is only a name
                if isinstance(text, str) and len(text.split()) >= least_words:
                    return str(text)
        return None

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
        observation, info = self.beginning = self.env.reset(seed=episode.start)
        return self._seen(observation, cameras)._replace(prompt=self.instruction(observation, info))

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


def _pictures(part: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Each colour picture in a dictionary, with the keys that lead to it."""
    if isinstance(part, Mapping):
        for key, inner in part.items():
            yield from _pictures(inner, (*place, str(key)))
    elif place and np.ndim(part) == 3 and 3 in np.shape(part)[::2]:  # a later check wants H, W, 3
        yield place, part


def _is_named(place: Sequence[str], camera: str) -> bool:
    """As `front` and `pixels/front` both name pixels.front, and `front` names front_image."""
    path = re.sub(r"_(image|rgb)$", "", "/".join(place).replace(".", "/"))
    return any(f"/{camera.replace('.', '/')}/" in f"/{name}/" for name in (path, "/".join(place)))


def _attribute(env: Any, name: str) -> Any:
    """Of the environment or of any that it wraps. Gymnasium's wrappers do not pass them on."""
    while env is not None:
        if (value := getattr(env, name, None)) is not None:
            return value
        env = vars(env).get("env")
    return None
