"""LIBERO's tasks as episodes, by one of its protocols."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlatune.envs.base import Environment, EnvSpec, Episode, Step
from vlatune.envs.libero.protocols import STORED_STARTS, Protocol
from vlatune.envs.libero.scene import Scene, SceneState, import_libero
from vlatune.spec import Array

CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
STAY_OPEN = np.array([0, 0, 0, 0, 0, 0, -1.0])


class Task(NamedTuple):
    suite: str
    bddl_file: Path
    prompt: str
    starts: Array  # [50, size of the simulator's state]


class Libero(Environment):
    """The state is the end effector's position and axis-angle, then the two fingers' positions."""

    def __init__(
        self,
        spec: EnvSpec,
        tasks: Mapping[str, Task],
        protocol: Protocol,
        assets: Path,
        renderer: str,
    ) -> None:
        self.spec, self.tasks, self._protocol = spec, tasks, protocol
        import_libero(assets, renderer)
        self._scenes: dict[str, Scene] = {}  # one at most: two would fight over the GL context

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        protocol, task = self._protocol, self.tasks[episode.task]
        if episode.task not in self._scenes:
            self.close()
            self._scenes[episode.task] = Scene(task.bddl_file, protocol.render_size)
        self.scene = self._scenes[episode.task]
        self._steps_left = protocol.limits[task.suite]

        start = None
        if protocol.stored_starts:
            episode = episode._replace(index=episode.index % STORED_STARTS)
            start = task.starts[episode.index]
        names, settling = [CAMERAS[camera] for camera in cameras], protocol.settling_steps
        seed = (protocol.first_seed + episode.start) % 2**32
        reading = self.scene.reset(seed, start, () if settling else names)
        for count in range(1, settling + 1):
            reading = self.scene.step(STAY_OPEN, names if count == settling else ())
        return Step(_state(reading), images=self._images(reading, cameras), prompt=task.prompt)

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        reading = self.scene.step(
            action.astype(np.float64), [CAMERAS[camera] for camera in cameras]
        )
        solved = self.scene.is_solved()
        self._steps_left -= 1
        out_of_time = not solved and not self._steps_left
        return Step(
            _state(reading), float(solved), solved, out_of_time, self._images(reading, cameras)
        )

    def close(self) -> None:
        while self._scenes:
            self._scenes.popitem()[1].close()

    def _images(self, reading: SceneState, cameras: Sequence[str]) -> dict[str, Array]:
        """Turned by 180°, as in every policy's training data."""
        from PIL import Image

        size = (self._protocol.image_size,) * 2
        turned = (Image.fromarray(frame[::-1, ::-1]) for frame in reading.frames)
        resized = (np.array(image.resize(size, Image.Resampling.BILINEAR)) for image in turned)
        return dict(zip(cameras, resized, strict=True))


def _state(reading: SceneState) -> Array:
    """The quaternion's sign is left as it comes, as in the training data."""
    w = min(max(reading.quaternion[0], -1.0), 1.0)
    sine = math.sqrt(1 - w * w)
    rotation = reading.quaternion[1:] * 2.0 * math.acos(w) / sine if sine else np.zeros(3)
    return np.concatenate([reading.position, rotation, reading.fingers])
