"""RoboTwin's own code, run by RoboTwin's own interpreter: `python bridge.py CONFIG` in a checkout.

This file must work on Python 3.10 with no vlatune installed. It answers pickled calls on standard
input with builtins only, since the two sides' NumPy may differ. Every name of RoboTwin's that
vlatune uses is here.
"""

import copy
import importlib
import json
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import yaml

DESCRIPTIONS = 100  # that an instruction is drawn from, as in script/eval_policy.py
Seen = tuple[list[float], bool, dict[str, tuple[bytes, tuple[int, ...]]]]


class RoboTwinServer:
    def __init__(self, config: str) -> None:
        self._settings = _settings(config)
        self._name, self._setups = "", 0
        self._task: Any = None
        self._arm_tag = importlib.import_module("envs.utils").ArmTag
        self._unstable = importlib.import_module("envs.utils.create_actor").UnStableError
        self._clutter = importlib.import_module("envs._base_task").Base_Task.get_cluttered_table
        self._clutter_limits = copy.deepcopy(self._clutter.__defaults__)

    def vet(self, name: str, seed: int) -> dict[str, Any]:
        """`prompt` and `notes` if the scene is stable and the expert solves it; else `refusal`."""
        try:
            self._set_up(name, seed, {})
            facts = self._task.play_once()["info"]
            if not (self._task.plan_success and self._task.check_success()):
                return {"refusal": "the expert did not solve it"}
        except self._unstable:
            return {"refusal": "its objects do not stand still"}
        except Exception as error:
            # RoboTwin skips a seed at any error. These would skip one that is sound.
            if isinstance(error, OSError | ImportError | MemoryError) or "CUDA" in str(error):
                raise
            return {"refusal": f"the expert raised {type(error).__name__}: {error}"}
        # Some tasks judge success by what the expert left on them, such as the arm that it chose.
        notes = {
            key: str(value) if isinstance(value, self._arm_tag) else float(value)
            for key, value in vars(self._task).items()
            if isinstance(value, self._arm_tag | float | np.floating)
        }
        random.seed(seed)  # upstream leaves this generator unseeded
        describe = importlib.import_module("generate_episode_instructions")
        (choices,) = describe.generate_episode_descriptions(name, [facts], DESCRIPTIONS)
        return {"prompt": str(random.choice(choices["unseen"])), "notes": json.dumps(notes)}

    def reset(self, name: str, seed: int, prompt: str, notes: str, cameras: list[str]) -> Seen:
        self._set_up(name, seed, json.loads(notes))
        self._task.set_instruction(instruction=prompt)
        return self._look(cameras)

    def step(self, action: list[float], cameras: list[str]) -> Seen:
        self._task.take_action(np.array(action))
        return self._look(cameras)

    def _set_up(self, name: str, seed: int, notes: dict[str, Any]) -> None:
        if self._task is not None:
            self._task.close_env(clear_cache=self._setups % self._settings["clear_cache_freq"] == 0)
        if name != self._name:  # otherwise kept: it holds the planners, which are slow to warm up
            self._task = getattr(importlib.import_module(f"envs.{name}"), name)()
            self._name = name
        for key, value in notes.items():
            setattr(self._task, key, self._arm_tag(value) if isinstance(value, str) else value)
        # Upstream shifts these defaults in place, so that clutter drifts from episode to episode.
        self._clutter.__defaults__ = copy.deepcopy(self._clutter_limits)
        self._setups += 1
        settings = copy.deepcopy(self._settings)
        self._task.setup_demo(now_ep_num=0, seed=seed, is_test=True, task_name=name, **settings)

    def _look(self, names: list[str]) -> Seen:
        """`get_obs`, for only the cameras in use."""
        task, frames = self._task, {}
        if names:
            task._update_render()
        rig = task.cameras
        fixed = dict(zip(rig.static_camera_name, rig.static_camera_list, strict=True))
        for name in names:
            camera = fixed.get(name) or getattr(rig, name)
            camera.take_picture()
            frame = (camera.get_picture("Color")[..., :3] * 255).clip(0, 255).astype(np.uint8)
            frames[name] = frame.tobytes(), frame.shape
        state = task.robot.get_left_arm_jointState() + task.robot.get_right_arm_jointState()
        return [float(number) for number in state], bool(task.eval_success), frames


def _settings(config: str) -> dict[str, Any]:
    """The arguments that script/eval_policy.py gives a task, for one two-armed robot."""
    settings = _read(f"task_config/{config}.yml")
    (robot,) = settings["embodiment"]
    folder = _read("task_config/_embodiment_config.yml")[robot]["file_path"]
    for side in ("left", "right"):
        settings[f"{side}_robot_file"] = folder
        settings[f"{side}_embodiment_config"] = _read(f"{folder}/config.yml")
    return settings | {
        "task_config": config,
        "dual_arm_embodied": True,
        "eval_mode": True,  # unseen textures, and the step limits
        "render_freq": 0,  # no window
    }


def _read(path: str) -> Any:
    return yaml.safe_load(Path(path).read_bytes())


def main(config: str) -> None:
    sys.path[:1] = [str(Path.cwd()), str(Path("description/utils").absolute())]
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # RoboTwin prints a line at every step
        bridge = None
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            method, *arguments = pickle.load(sys.stdin.buffer)
            try:
                bridge = bridge or RoboTwinServer(config)
                reply = getattr(bridge, method)(*arguments)
            except Exception as error:
                reply = f"{type(error).__name__}: {error}"
            pickle.dump(reply, replies, protocol=4)
            replies.flush()


if __name__ == "__main__":
    main(sys.argv[1])
