"""The data configs that NVIDIA ships with GR00T N1.5, by the names that its scripts take.

A data config is a Python class that an N1.5 checkpoint does not record. It chooses the cameras and
the groups of the state and the action, orders them, and says how each group is encoded. A
group is a named part, such as an arm, and its encoding is its "mode".
"""

from collections.abc import Sequence

from vlatune.models.checkpoints.groot_data_config import GrootDataConfig

ARMS_AND_HANDS = ("left_arm", "right_arm", "left_hand", "right_hand")
SO100_GROUPS = ("single_arm", "gripper")
POSE = ("x", "y", "z", "roll", "pitch", "yaw")
AGIBOT_GROUPS = (
    "left_arm_joint_position",
    "right_arm_joint_position",
    "left_effector_position",
    "right_effector_position",
    "head_position",
    "waist_position",
)


def _min_max(*groups: str) -> dict[str, str]:
    """Give each group the mode that maps its range to [−1, 1]."""
    return dict.fromkeys(groups, "min_max")


def _data_config(
    cameras: Sequence[str],
    state: dict[str, str],
    action: dict[str, str],
    libero_gripper: bool = False,
) -> GrootDataConfig:
    """Build a data config from the modes of its groups, which are in the model's order."""
    return GrootDataConfig(
        video_keys=tuple(cameras),
        state_keys=tuple(state),
        action_keys=tuple(action),
        state_modes=state,
        action_modes=action,
        libero_gripper=libero_gripper,
    )


def _fourier_gr1(*groups: str) -> GrootDataConfig:
    """Return a config of the GR-1 humanoid, whose joint angles enter as sines and cosines."""
    return _data_config(["ego_view"], dict.fromkeys(groups, "sin_cos"), _min_max(*groups))


def _bimanual_panda(camera: str, hand_state: str, hand_action: str, mode: str) -> GrootDataConfig:
    """Return a config of two Pandas, whose hands have these groups and this mode of action."""
    state: dict[str, str] = {}
    action: dict[str, str] = {}
    for side in ("right", "left"):
        state[f"{side}_arm_eef_pos"] = "min_max"
        state[f"{side}_arm_eef_quat"] = "rotation_6d"
        state[f"{side}_{hand_state}"] = "min_max"
        action[f"{side}_arm_eef_pos"] = "none"
        action[f"{side}_arm_eef_rot"] = "none"
        action[f"{side}_{hand_action}"] = mode
    return _data_config(["right_wrist_view", "left_wrist_view", camera], state, action)


UPPER_BODY = _min_max(*ARMS_AND_HANDS, "waist", "neck")
POSE_AND_GRIPPER = _min_max(*POSE, "gripper")
STANDARDIZED_POSE_AND_GRIPPER = POSE_AND_GRIPPER | dict.fromkeys(POSE, "mean_std")

DATA_CONFIGS = {
    "so100": _data_config(["webcam"], _min_max(*SO100_GROUPS), _min_max(*SO100_GROUPS)),
    "so100_dualcam": _data_config(
        ["front", "wrist"], _min_max(*SO100_GROUPS), _min_max(*SO100_GROUPS)
    ),
    "fourier_gr1_arms_only": _fourier_gr1(*ARMS_AND_HANDS),
    "fourier_gr1_arms_waist": _fourier_gr1(*ARMS_AND_HANDS, "waist"),
    "fourier_gr1_full_upper_body": _data_config(["front_view"], UPPER_BODY, UPPER_BODY),
    "unitree_g1": _data_config(["rs_view"], _min_max(*ARMS_AND_HANDS), _min_max(*ARMS_AND_HANDS)),
    "unitree_g1_full_body": _data_config(
        cameras=["rs_view"],
        state=_min_max("left_leg", "right_leg", "waist", *ARMS_AND_HANDS),
        action=_min_max(*ARMS_AND_HANDS),
    ),
    "bimanual_panda_gripper": _bimanual_panda(
        camera="front_view", hand_state="gripper_qpos", hand_action="gripper_close", mode="binary"
    ),
    "bimanual_panda_hand": _bimanual_panda(
        camera="ego_view", hand_state="hand", hand_action="hand", mode="min_max"
    ),
    "single_panda_gripper": _data_config(
        cameras=["left_view", "right_view", "wrist_view"],
        state={
            "end_effector_position_relative": "min_max",
            "end_effector_rotation_relative": "rotation_6d",
            "gripper_qpos": "min_max",
            "base_position": "min_max",
            "base_rotation": "rotation_6d",
        },
        action={
            "end_effector_position": "min_max",
            "end_effector_rotation": "min_max",
            "gripper_close": "binary",
            "base_motion": "min_max",
            "control_mode": "binary",
        },
    ),
    "oxe_droid": _data_config(
        cameras=["exterior_image_1", "exterior_image_2", "wrist_image"],
        state={
            "eef_position": "min_max",
            "eef_rotation": "rotation_6d",
            "gripper_position": "min_max",
        },
        action={
            "eef_position_delta": "none",
            "eef_rotation_delta": "axis_angle",
            "gripper_position": "binary",
        },
    ),
    "agibot_genie1": _data_config(
        cameras=["top_head", "hand_left", "hand_right"],
        state=_min_max(*AGIBOT_GROUPS),
        action=_min_max(*AGIBOT_GROUPS, "robot_velocity"),
    ),
    # NVIDIA's scripts take the rest as module:Class, from its examples for LIBERO and SimplerEnv.
    "LiberoDataConfig": _data_config(
        ["image", "wrist_image"], POSE_AND_GRIPPER, POSE_AND_GRIPPER, libero_gripper=True
    ),
    "LiberoDataConfigMeanStd": _data_config(
        cameras=["image", "wrist_image"],
        state=POSE_AND_GRIPPER,
        action=STANDARDIZED_POSE_AND_GRIPPER,
        libero_gripper=True,
    ),
    "FractalDataConfig": _data_config(
        cameras=["image"],
        state=_min_max("x", "y", "z", "rx", "ry", "rz", "rw", "gripper"),
        action=STANDARDIZED_POSE_AND_GRIPPER,
    ),
    "BridgeDataConfig": _data_config(
        ["image_0"], _min_max(*POSE, "pad", "gripper"), POSE_AND_GRIPPER
    ),
}
