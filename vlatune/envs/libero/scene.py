"""Simulates one LIBERO task in robosuite, with upstream's physics and pixels but less work.

Upstream renders every camera at every step and repeats MuJoCo's forward pass. This file does
neither. Every private name of LIBERO and robosuite that vlatune uses is here. Their versions are
pinned, and tests/test_libero.py compares the result with the upstream environment.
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

from vlatune.arrays import Array

SUBSTEPS = 25  # physics steps per control step
MAX_PLACEMENT_ATTEMPTS = 100
# The arrays of the MuJoCo model that an episode changes: the poses of the fixtures (such as
# cabinets), and the color of the stove's flame. They are restored at every reset.
MUTABLE_MODEL_ARRAYS = ("body_pos", "body_quat", "site_rgba")


class SceneState(NamedTuple):
    """The sensor readings at one control step."""

    position: Array  # [3], the end effector's position in meters
    quaternion: Array  # [4], the end effector's orientation as w, x, y, z
    fingers: Array  # [2], the finger joints' positions in meters
    frames: list[Array]  # uint8 [H, W, 3] per requested camera, bottom row first as in OpenGL


def import_libero(assets: Path, renderer: str) -> None:
    """Import LIBERO without letting it prompt the user, print advice or write to the home folder.

    `renderer` is a value for MUJOCO_GL, such as "egl".
    """
    os.environ["MUJOCO_GL"] = renderer
    # The software renderer needs no threads of its own, since each core already runs a worker.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    if not re.fullmatch(r"\d+(,\d+)*", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        del os.environ["CUDA_VISIBLE_DEVICES"]  # robosuite reads it as indices, and fails on a UUID
    if "libero.libero" not in sys.modules:
        # If LIBERO finds no config file, it asks questions and writes one under the home folder.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.yaml").write_text("{}")
            os.environ["LIBERO_CONFIG_PATH"] = folder
            import libero.libero
    sys.modules["libero.libero"]._assets_path_cache = str(assets)  # type: ignore[attr-defined]
    logging.disable(logging.WARNING)  # hides robosuite's advice about macro files
    with contextlib.redirect_stderr(None):  # hides Gym's notice that it is unmaintained
        import libero.libero.envs  # noqa: F401
    logging.disable(logging.NOTSET)


class Scene:
    """The MuJoCo simulation of the task in `bddl_file`. Call `import_libero` first.

    Images are rendered as squares with `render_size` pixels per side.
    """

    def __init__(self, bddl_file: Path, render_size: int) -> None:
        import mujoco
        from libero.libero.envs.env_wrapper import ControlEnv
        from robosuite.utils.observables import Observable, sensor

        self._mujoco = mujoco
        self._render_size = render_size
        self._wrapper = ControlEnv(
            str(bddl_file), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False
        )
        self.env = self._wrapper.env  # the robosuite environment
        # Upstream's first reset rebuilds the scene, which adds placement samplers and so moves the
        # fixtures. Rebuilding once here makes every later, soft reset equal to that first one.
        self.env._load_model()
        self.env._initialize_sim()
        self._model = self.env.sim.model._model
        self._data = self.env.sim.data._data

        # Since MuJoCo 3.3.3, textures render much darker than in the training data unless they
        # are marked as linear. They are uploaded only once, so rendering is enabled afterward.
        self._model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
        self.env.has_offscreen_renderer = True

        self._initial_model_arrays = {
            name: getattr(self._model, name).copy() for name in MUTABLE_MODEL_ARRAYS
        }
        # `_update_controller` reuses these buffers. nv is the number of degrees of freedom.
        nv = self._model.nv
        self._linear_jacobian = np.zeros((3, nv))
        self._angular_jacobian = np.zeros((3, nv))
        self._mass_matrix = np.zeros((nv, nv))

        self._cameras: Sequence[str] = ()  # the cameras that `_read_sensors` renders
        self._reset_with_seed(0)
        # robosuite reads its sensors partway through a control step, not after it. To keep that
        # timing, all of its observables are replaced by a single one that calls `_read_sensors`.
        read_all = sensor("all")(lambda _: self._read_sensors())
        self._observable = Observable("all", read_all, sampling_rate=self.env.control_freq)
        self.env._observables = {"all": self._observable}

    def reset(self, seed: int, initial_state: Array | None, cameras: Sequence[str]) -> SceneState:
        """Place the scene by `seed`, load `initial_state` if given, and render `cameras`."""
        self._cameras = cameras if initial_state is None else ()  # render only the final state
        self._reset_with_seed(seed)
        if initial_state is not None:
            self._cameras = cameras
            self._wrapper.set_init_state(initial_state)
        return self._reading

    def step(self, action: Array, cameras: Sequence[str]) -> SceneState:
        """Run one control step, and render `cameras`.

        `action` [7] is a change in the end effector's pose, then the gripper command. Upstream
        runs three forward passes per substep. Here the controller runs between the two halves of
        a single one, which gives the same state.
        """
        mujoco = self._mujoco
        model = self._model
        data = self._data
        self._cameras = cameras
        robot = self.env.robots[0]
        controller = robot.controller
        min_torque, max_torque = robot.torque_limits
        arm_actuators = robot._ref_joint_actuator_indexes
        finger_actuators = robot._ref_joint_gripper_actuator_indexes
        finger_low, finger_high = model.actuator_ctrlrange[finger_actuators].T
        finger_center = 0.5 * (finger_high + finger_low)
        finger_half_range = 0.5 * (finger_high - finger_low)

        for substep in range(SUBSTEPS):
            mujoco.mj_step1(model, data)
            # The flag is false just after a reset, when upstream acts on the pose from before it.
            if controller.new_update:
                self._update_controller(controller, robot.eef_site_id)
            if substep == 0:
                controller.set_goal(action[:6])
            torques = controller.run_controller()
            data.ctrl[arm_actuators] = np.minimum(np.maximum(torques, min_torque), max_torque)
            finger_command = robot.gripper.format_action(action[6:])
            data.ctrl[finger_actuators] = finger_center + finger_half_range * finger_command
            mujoco.mj_step2(model, data)
            self._observable.update(self.env.model_timestep, {})
        self.env._post_process()
        return self._reading

    def is_solved(self) -> bool:
        """Return whether the task's goal holds now."""
        return bool(self.env._check_success())

    def close(self) -> None:
        """Release the simulation and its OpenGL context."""
        self._wrapper.close()

    def _reset_with_seed(self, seed: int) -> None:
        """Undo the last episode and reset robosuite, retrying if the random placement fails."""
        from robosuite.utils.errors import RandomizationError

        np.random.seed(seed)  # LIBERO places its fixtures with NumPy's global generator
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            for name, values in self._initial_model_arrays.items():
                getattr(self._model, name)[:] = values
            gripper = self.env.robots[0].gripper
            gripper.current_action = np.zeros(gripper.dof)
            with contextlib.suppress(RandomizationError):
                self.env.reset()
                return
        raise RuntimeError(
            f"LIBERO could not place its objects in {MAX_PLACEMENT_ATTEMPTS} attempts"
        )

    def _update_controller(self, controller: Any, site_id: int) -> None:
        """Give robosuite's controller the arm's current kinematics and mass matrix.

        This does what the controller's own `update` does, without its forward pass and its lookups
        by name. `site_id` is the MuJoCo site of the end effector.
        """
        data = self._data
        joints = controller.qvel_index
        linear = self._linear_jacobian
        angular = self._angular_jacobian
        self._mujoco.mj_jacSite(self._model, data, linear, angular, site_id)
        self._mujoco.mj_fullM(self._model, self._mass_matrix, data.qM)
        controller.ee_pos = data.site_xpos[site_id].copy()
        controller.ee_ori_mat = data.site_xmat[site_id].reshape(3, 3).copy()
        controller.ee_pos_vel = linear.dot(data.qvel)
        controller.ee_ori_vel = angular.dot(data.qvel)
        controller.joint_pos = data.qpos[controller.qpos_index]
        controller.joint_vel = data.qvel[joints]
        controller.J_pos = linear[:, joints]
        controller.J_ori = angular[:, joints]
        controller.J_full = np.vstack([controller.J_pos, controller.J_ori])
        controller.mass_matrix = self._mass_matrix[joints, :][:, joints]
        controller.new_update = False

    def _read_sensors(self) -> float:
        """Store the readings in `_reading`. Return a dummy value, since robosuite needs one."""
        robot = self.env.robots[0]
        data = self._data
        size = self._render_size
        self._reading = SceneState(
            position=data.site_xpos[robot.eef_site_id].copy(),
            quaternion=data.body(robot.robot_model.eef_name).xquat.copy(),
            fingers=data.qpos[robot._ref_gripper_joint_pos_indexes],
            frames=[self.env.sim.render(size, size, camera_name=name) for name in self._cameras],
        )
        return 0.0
