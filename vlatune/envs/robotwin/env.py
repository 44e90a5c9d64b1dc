"""The RoboTwin 2.0 environment, which evaluates as RoboTwin's own evaluation script does."""

import contextlib
import json
import os
import pickle
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from vlatune.arrays import Array
from vlatune.envs.base import Environment, EnvSpec, Episode, Start, Step
from vlatune.errors import InputError

SCENE_SEEDS_PER_RUN_SEED = 100_000
BROKEN_INSTALL_ERRORS = ("ModuleNotFoundError", "ImportError", "FileNotFoundError")


class RoboTwinInstall(NamedTuple):
    """Everything that a worker needs in order to start the user's installation of RoboTwin."""

    checkout: Path
    python: str  # the path of RoboTwin's interpreter
    python_path: str  # the user's own PYTHONPATH, since a worker runs with a different one
    config_file: Path  # a .yml file in the checkout's task_config folder
    instructions: str  # the templates that instructions are drawn from: "seen" or "unseen"
    step_limits: Mapping[str, int]  # the maximum number of steps per episode, by task
    verdict_cache: Path  # the folder that keeps the results of `vet` for later runs


class RoboTwin(Environment):
    """Runs RoboTwin's tasks in a subprocess (bridge.py).

    An action [14] is six joint targets and a gripper target for the left arm, then for the right.
    The state is the last action. The reward is 1 on success, and otherwise 0.
    """

    def __init__(self, spec: EnvSpec, install: RoboTwinInstall) -> None:
        self.spec = spec
        self._install = install
        bridge = Path(__file__).with_name("bridge.py")
        self._process = subprocess.Popen(
            [install.python, str(bridge), str(install.config_file)],
            cwd=install.checkout,  # RoboTwin finds its assets relative to this folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": install.python_path},
        )

    def vet(self, task: str, seed: int, number: int) -> Start | str:
        """Return candidate scene `number` as a start, or the reason to refuse it.

        A scene is accepted if RoboTwin's scripted expert solves it. That is slow, so verdicts are
        cached on disk. `seed` is the run's seed, and `number` counts the candidates tried with it.
        """
        scene_seed = _scene_seed(seed, number)
        cache_file = self._install.verdict_cache / task / f"{scene_seed}.json"
        try:
            verdict = json.loads(cache_file.read_bytes())
        except (OSError, ValueError):
            verdict = self._call("vet", task, scene_seed, self._install.instructions)
            _cache_verdict(cache_file, verdict)
        return verdict.get("refusal") or Start(number, **verdict)

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        """Build the scene of an episode whose start `vet` has accepted."""
        start = episode.vetted
        if start is None:
            raise InputError("A RoboTwin episode needs `vetted=env.vet(task, seed, number)`.")
        scene_seed = _scene_seed(episode.seed, start.number)
        self._steps_left = self._install.step_limits[episode.task]
        reply = self._call(
            "reset", episode.task, scene_seed, start.prompt, start.notes, list(cameras)
        )
        return self._reply_to_step(reply)._replace(prompt=start.prompt)

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        """Apply one action [14]. The episode fails when it reaches its task's step limit."""
        self._steps_left -= 1
        return self._reply_to_step(self._call("step", action.tolist(), list(cameras)))

    def close(self) -> None:
        """Kill the subprocess, and wait for it to exit."""
        self._process.kill()
        self._process.communicate()

    def _reply_to_step(self, reply: Any) -> Step:
        """Convert bridge.py's `RawObservation` to a `Step`."""
        state, is_solved, frames = reply
        images = {
            name: np.frombuffer(pixels, np.uint8).reshape(shape)
            for name, (pixels, shape) in frames.items()
        }
        return Step(
            state=np.array(state),
            reward=float(is_solved),
            success=is_solved,
            failure=not is_solved and self._steps_left == 0,
            images=images,
        )

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `RoboTwinServer` in the subprocess, and return its result."""
        requests = cast(IO[bytes], self._process.stdin)
        replies = cast(IO[bytes], self._process.stdout)
        try:
            pickle.dump((method, *arguments), requests, protocol=4)
            requests.flush()
            reply = pickle.load(replies)
        except (OSError, EOFError):
            status = self._process.wait()
            raise RuntimeError(f"RoboTwin's interpreter ended with status {status}") from None
        if not isinstance(reply, str):
            return reply
        # A string is the description of an exception.
        if reply.startswith(BROKEN_INSTALL_ERRORS):
            raise InputError(
                f"RoboTwin does not run in {self._install.checkout} with {self._install.python}: "
                f"{reply}. Check --python, and that the assets are downloaded."
            )
        raise RuntimeError(f"RoboTwin failed with {reply}")


def _cache_verdict(file: Path, verdict: Mapping[str, str]) -> None:
    """Save a verdict for later runs, unless it came from an exception, whose cause may be fixed."""
    if "raised" in verdict.get("refusal", ""):
        return
    with contextlib.suppress(OSError):  # the cache is optional: the run's store has the verdict too
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(verdict))


def _scene_seed(run_seed: int, number: int) -> int:
    """Return RoboTwin's seed for candidate scene `number` of a run with `--seed run_seed`."""
    return (SCENE_SEEDS_PER_RUN_SEED * (1 + run_seed) + number) % 2**32
