"""RoboTwin 2.0's tasks as episodes, by the protocol of its script/eval_policy.py."""

import contextlib
import json
import os
import pickle
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from vlatune.envs.base import Environment, EnvSpec, Episode, Start, Step
from vlatune.errors import InputError
from vlatune.spec import Array

SEEDS_APART = 100_000
BROKEN_INSTALL = ("ModuleNotFoundError", "ImportError", "FileNotFoundError")


class Install(NamedTuple):
    checkout: Path
    python: str
    python_path: str  # the user's own PYTHONPATH, which a worker's hides
    config: str
    limits: Mapping[str, int]  # steps, by task
    verdicts: Path  # where the expert's are kept for later runs


class RoboTwin(Environment):
    """The state is the last action: each arm's six joint targets and its gripper."""

    def __init__(self, spec: EnvSpec, install: Install) -> None:
        self.spec, self._install = spec, install
        self._process = subprocess.Popen(
            [install.python, str(Path(__file__).with_name("bridge.py")), install.config],
            cwd=install.checkout,  # RoboTwin finds its assets from there
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": install.python_path},
        )

    def vet(self, task: str, seed: int, number: int) -> Start | str:
        scene = _scene_seed(seed, number)
        kept = self._install.verdicts / task / f"{scene}.json"
        try:
            verdict = json.loads(kept.read_bytes())
        except (OSError, ValueError):
            verdict = self._call("vet", task, scene)
            with contextlib.suppress(OSError):  # the run's store has it anyway
                if "raised" not in verdict.get("refusal", ""):  # the cause may get mended
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_text(json.dumps(verdict))
        return verdict.get("refusal") or Start(number, **verdict)

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        if episode.vetted is None:
            raise InputError("A RoboTwin episode needs `vetted=env.vet(task, seed, number)`.")
        number, prompt, notes = episode.vetted
        scene = _scene_seed(episode.seed, number)
        self._steps_left = self._install.limits[episode.task]
        seen = self._call("reset", episode.task, scene, prompt, notes, list(cameras))
        return self._as_step(*seen)._replace(prompt=prompt)

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        self._steps_left -= 1
        return self._as_step(*self._call("step", action.tolist(), list(cameras)))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _as_step(self, state: list[float], solved: bool, frames: Mapping[str, Any]) -> Step:
        images = {
            name: np.frombuffer(data, np.uint8).reshape(shape)
            for name, (data, shape) in frames.items()
        }
        out_of_time = not solved and not self._steps_left
        return Step(np.array(state), float(solved), solved, out_of_time, images)

    def _call(self, *message: Any) -> Any:
        calls, replies = (
            cast(IO[bytes], end) for end in (self._process.stdin, self._process.stdout)
        )
        try:
            pickle.dump(message, calls, protocol=4)
            calls.flush()
            reply = pickle.load(replies)
        except (OSError, EOFError):
            status = self._process.wait()
            raise RuntimeError(f"RoboTwin's interpreter ended with status {status}") from None
        if isinstance(reply, str) and reply.startswith(BROKEN_INSTALL):
            raise InputError(
                f"RoboTwin does not run in {self._install.checkout} with {self._install.python}: "
                f"{reply}. Check --python, and that the assets are downloaded."
            )
        if isinstance(reply, str):
            raise RuntimeError(f"RoboTwin failed with {reply}")
        return reply


def _scene_seed(seed: int, number: int) -> int:
    return (SEEDS_APART * (1 + seed) + number) % 2**32
