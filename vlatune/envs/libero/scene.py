"""One LIBERO task in robosuite, with the same physics and pixels and none of the idle work.

Every private name of LIBERO and robosuite that vlatune uses is in this file. The versions are
pinned, and tests/test_libero.py compares the result with the stock environment.
"""

import contextlib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlatune.spec import Array

SUBSTEPS = 25
PLACEMENT_ATTEMPTS = 100
CHANGED_BY_EPISODES = ("body_pos", "body_quat", "site_rgba")  # fixtures, and the stove's flame


class SceneState(NamedTuple):
    position: Array
    quaternion: Array  # w, x, y, z
    fingers: Array
    frames: list[Array]  # one for each camera asked for, as OpenGL gives them


def import_libero(assets: Path, renderer: str) -> None:
    """Import it with no question asked, and nothing written to the home folder."""
    os.environ["MUJOCO_GL"] = renderer
    os.environ.setdefault("LP_NUM_THREADS", "0")  # software rendering: each core has its own worker
    if not re.fullmatch(r"\d+(,\d+)*", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        del os.environ["CUDA_VISIBLE_DEVICES"]  # robosuite reads it as indices, and fails on a UUID
    if "libero.libero" not in sys.modules:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.yaml").write_text("{}")
            os.environ["LIBERO_CONFIG_PATH"] = folder
            import libero.libero
    sys.modules["libero.libero"]._assets_path_cache = str(assets)  # type: ignore[attr-defined]
    logging.disable(logging.WARNING)  # robosuite's advice on macro files
    with contextlib.redirect_stderr(None):  # Gym's notice that it is unmaintained
        import libero.libero.envs  # noqa: F401
    logging.disable(logging.NOTSET)


class Scene:
    def __init__(self, bddl_file: Path, size: int) -> None:
        import mujoco
        from libero.libero.envs.env_wrapper import ControlEnv
        from robosuite.utils.observables import Observable, sensor

        self._mujoco, self._size = mujoco, size
        self._control = ControlEnv(
            str(bddl_file), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False
        )
        self.env = env = self._control.env
        # Stock's first reset builds the scene again, which adds samplers and so moves the fixtures.
        # Doing that once here makes every later, soft reset equal to that first one.
        env._load_model()
        env._initialize_sim()
        self._model, self._data = env.sim.model._model, env.sim.data._data
        # From MuJoCo 3.3.3 these textures render much darker than in the training data.
        self._model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
        env.has_offscreen_renderer = True  # only now, since the textures are uploaded once
        self._pristine = {name: getattr(self._model, name).copy() for name in CHANGED_BY_EPISODES}
        self._jacobian = np.zeros((2, 3, self._model.nv))
        self._inertia = np.zeros((self._model.nv,) * 2)

        # robosuite reads its sensors within a step, not after it. One observable keeps its clock.
        self._cameras: Sequence[str] = ()
        self._reset_to(0)
        read = sensor("all")(lambda _: self._read())
        self._clock = Observable("all", read, sampling_rate=env.control_freq)
        env._observables = {"all": self._clock}

    def reset(self, seed: int, start: Array | None, cameras: Sequence[str]) -> SceneState:
        self._cameras = cameras if start is None else ()
        self._reset_to(seed)
        if start is not None:
            self._cameras = cameras
            self._control.set_init_state(start)
        return self._reading

    def step(self, action: Array, cameras: Sequence[str]) -> SceneState:
        """Stock runs three forward passes a substep. The two halves of one give the same state."""
        mujoco, model, data = self._mujoco, self._model, self._data
        robot, self._cameras = self.env.robots[0], cameras
        controller, (low, high) = robot.controller, robot.torque_limits
        arm, hand = robot._ref_joint_actuator_indexes, robot._ref_joint_gripper_actuator_indexes
        shut, wide = model.actuator_ctrlrange[hand].T
        middle, reach = 0.5 * (wide + shut), 0.5 * (wide - shut)
        for substep in range(SUBSTEPS):
            mujoco.mj_step1(model, data)
            if controller.new_update:  # not just after a reset, when stock acts on the older pose
                self._inform(controller, robot.eef_site_id)
            if substep == 0:
                controller.set_goal(action[:6])
            data.ctrl[arm] = np.minimum(np.maximum(controller.run_controller(), low), high)
            data.ctrl[hand] = middle + reach * robot.gripper.format_action(action[6:])
            mujoco.mj_step2(model, data)
            self._clock.update(self.env.model_timestep, {})
        self.env._post_process()
        return self._reading

    def is_solved(self) -> bool:
        return bool(self.env._check_success())

    def close(self) -> None:
        self._control.close()

    def _reset_to(self, seed: int) -> None:
        from robosuite.utils.errors import RandomizationError

        np.random.seed(seed)  # LIBERO places its fixtures from the global generator
        for _ in range(PLACEMENT_ATTEMPTS):
            for name, values in self._pristine.items():
                getattr(self._model, name)[:] = values
            gripper = self.env.robots[0].gripper
            gripper.current_action = np.zeros(gripper.dof)
            with contextlib.suppress(RandomizationError):
                self.env.reset()
                return
        raise RuntimeError(f"LIBERO could not place its objects in {PLACEMENT_ATTEMPTS} attempts")

    def _inform(self, controller: Any, executor: int) -> None:
        """The controller's own `update`, without its forward pass and its look-ups by name."""
        data, joints, (linear, angular) = self._data, controller.qvel_index, self._jacobian
        self._mujoco.mj_jacSite(self._model, data, linear, angular, executor)
        self._mujoco.mj_fullM(self._model, self._inertia, data.qM)
        controller.ee_pos = data.site_xpos[executor].copy()
        controller.ee_ori_mat = data.site_xmat[executor].reshape(3, 3).copy()
        controller.ee_pos_vel, controller.ee_ori_vel = linear.dot(data.qvel), angular.dot(data.qvel)
        controller.joint_pos, controller.joint_vel = (
            data.qpos[controller.qpos_index],
            data.qvel[joints],
        )
        controller.J_pos, controller.J_ori = linear[:, joints], angular[:, joints]
        controller.J_full = np.vstack([controller.J_pos, controller.J_ori])
        controller.mass_matrix = self._inertia[joints, :][:, joints]
        controller.new_update = False

    def _read(self) -> float:
        robot, data = self.env.robots[0], self._data
        self._reading = SceneState(
            data.site_xpos[robot.eef_site_id].copy(),
            data.body(robot.robot_model.eef_name).xquat.copy(),
            data.qpos[robot._ref_gripper_joint_pos_indexes],
            [
                self.env.sim.render(self._size, self._size, camera_name=name)
                for name in self._cameras
            ],
        )
        return 0.0
