"""The messages of GR00T's protocol, from N1.6 on.

The state and the actions travel as named groups, such as "x" and "gripper". Each array has the
shape [B, T, ...], where T counts time steps. An observation is either nested, as in
`{"state": {"x": ...}}`, or flat, as in `{"state.x": ...}`, and the reply follows its layout.

A server uses `modality_config`, `read_observation` and `write_actions`. A client uses
`write_observation` and `read_actions`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlatune.actions import LIBERO_ACTIONS
from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.observation import INSTRUCTION_KEYS, Observation, strip_prefix
from vlatune.spec import ModalityGroups, PolicySpec
from vlatune.wire.fields import RequestParser, has_text, read_numbers, require_map

LANGUAGE_KEY = "annotation.human.action.task_description"
# In a flat observation, the instruction may be under any key that starts with one of these.
FLAT_LANGUAGE_PREFIXES = ("annotation.", "language.", *INSTRUCTION_KEYS)
ANY_SIZE = 0  # the size of a state group, if the policy does not state it

POSE_GROUPS = {"x": 1, "y": 1, "z": 1, "roll": 1, "pitch": 1, "yaw": 1}
LIBERO_GROUPS = ModalityGroups(
    state=POSE_GROUPS | {"gripper": 2},
    action=POSE_GROUPS | {"gripper": 1},
    has_libero_gripper=True,
)
# These keys tell a client to decode a map as a ModalityConfig. Later versions of GR00T look for
# the first key, and earlier versions for the second.
MODALITY_CONFIG_MARKERS = {"__ModalityConfig__": True, "__ModalityConfig_class__": True}


def groups_of(policy: PolicySpec) -> ModalityGroups:
    """Return the groups in which a policy's state and actions are sent.

    These are the checkpoint's own groups if it has any, or LIBERO's for a LIBERO policy. Any other
    policy has one group called "state" and one called "action".
    """
    if policy.groups:
        return policy.groups
    has_libero_sizes = policy.state_dim == 8 and policy.action_dim == 7
    if has_libero_sizes and policy.action_meaning in (None, LIBERO_ACTIONS):
        return LIBERO_GROUPS
    return ModalityGroups(
        state={"state": policy.state_dim or ANY_SIZE}, action={"action": policy.action_dim}
    )


def modality_config(policy: PolicySpec, horizon: int) -> dict[str, Any]:
    """Return the reply to "get_modality_config": the keys and time steps of each modality."""
    groups = groups_of(policy)
    keys_by_modality = {
        "video": list(policy.cameras),
        "state": list(groups.state),
        "action": list(groups.action),
        "language": [LANGUAGE_KEY],
    }
    steps_by_modality = {**_observed_steps(policy), "action": list(range(horizon)), "language": [0]}
    config = {}
    for modality, keys in keys_by_modality.items():
        fields = {"delta_indices": steps_by_modality[modality], "modality_keys": keys}
        config[modality] = MODALITY_CONFIG_MARKERS | {"as_json": fields}
    return config


def history_lags(config: Mapping[str, Any]) -> tuple[int, ...]:
    """Return how many steps ago each earlier observation that a server asks for was made."""
    steps = {*config["video"]["delta_indices"], *config["state"]["delta_indices"]}
    return tuple(-step for step in sorted(steps) if step < 0)


def read_observation(message: Mapping[Any, Any], parser: RequestParser) -> tuple[Observation, bool]:
    """Return a client's batch of observations, and whether its layout was flat.

    For a policy with `history_lags`, the arrays must hold the time steps that `modality_config`
    asks for. For any other, only the last time step of each is used.
    """
    state_groups: Mapping[Any, Any]
    videos: Mapping[Any, Any]
    language: list[Any] = []
    is_flat = "state" not in message
    if is_flat:
        state_groups = strip_prefix(message, "state.")
        videos = strip_prefix(message, "video.")
        for prefix in FLAT_LANGUAGE_PREFIXES:
            language.extend(strip_prefix(message, prefix).values())
    else:
        state_groups = require_map(message["state"], "state")
        videos = require_map(message.get("video", {}), "video")
        language.extend(require_map(message.get("language", {}), "language").values())
    policy = parser.policy
    prompts = next(filter(has_text, language), None)

    def observation_at(video_index: int, state_index: int) -> Observation:
        state = _read_state(state_groups, groups_of(policy).state, state_index)
        frames = {name: _frames_at(video, video_index) for name, video in videos.items()}
        return parser.observation(state, frames, prompts)

    obs = observation_at(-1, -1)
    if not policy.history_lags:
        return obs, is_flat
    steps = _observed_steps(policy)
    for camera in policy.cameras:
        name = parser.offered_name(camera, videos)
        _require_time_steps(f"The camera {name!r}", videos[name], 5, steps["video"])
    reads_past_state = len(steps["state"]) > 1
    if reads_past_state:
        for name in groups_of(policy).state:
            _require_time_steps(f"The state's {name!r}", state_groups[name], 3, steps["state"])
    past = [
        observation_at(index, index if reads_past_state else -1)
        for index in range(-1 - policy.history, -1)
    ]
    return dataclasses.replace(obs, past=past), is_flat


def write_actions(actions: Array, groups: ModalityGroups, is_flat: bool) -> dict[str, Array]:
    """Split `actions` [B, H, A] into the named groups of a server's reply."""
    parts = _split_groups(actions, groups.action)
    if groups.has_libero_gripper:
        # LIBERO's -1 (open) is sent as 1, and its +1 (closed) as 0. The client converts them back.
        parts["gripper"] = (1 - parts["gripper"]) / 2
    return {_action_key(name, is_flat): part for name, part in parts.items()}


def write_observation(
    obs: Observation, groups: ModalityGroups, config: Mapping[str, Any], is_flat: bool
) -> dict[str, Any]:
    """Build the observation message for a server whose modality config is `config`.

    `obs.past` holds the steps that `history_lags(config)` names. If it is empty, the present
    observation stands in for them.
    """
    past_by_lag = dict(zip(history_lags(config), obs.past, strict=False))

    def observations_for(modality: str) -> list[Observation]:
        return [past_by_lag.get(-step, obs) for step in config[modality]["delta_indices"]]

    videos = {
        name: np.stack([at_step.images[name] for at_step in observations_for("video")], axis=1)
        for name in obs.images
    }
    states = np.stack([at_step.state for at_step in observations_for("state")], axis=1)
    state_groups = _split_groups(states, groups.state)
    prompts = list(obs.prompt or [""] * len(obs))
    language_key = config["language"]["modality_keys"][0]
    if not is_flat:
        language = {language_key: [[text] for text in prompts]}
        return {"video": videos, "state": state_groups, "language": language}
    message: dict[str, Any] = {f"video.{name}": video for name, video in videos.items()}
    message |= {f"state.{name}": part for name, part in state_groups.items()}
    message[language_key] = prompts
    return message


def read_actions(reply: Mapping[str, Array], groups: ModalityGroups, is_flat: bool) -> Array:
    """Join the named groups of a server's reply into actions [B, H, A]."""
    parts = {name: reply[_action_key(name, is_flat)] for name in groups.action}
    if groups.has_libero_gripper:  # convert to LIBERO's -1 (open) or +1 (closed)
        parts["gripper"] = np.sign(1 - 2 * parts["gripper"])
    return np.concatenate(list(parts.values()), axis=2)


def _observed_steps(policy: PolicySpec) -> dict[str, list[int]]:
    """Return the time steps of the video and of the state that a client must send, ending in 0."""
    steps = [-lag for lag in policy.history_lags] + [0]
    return {"video": steps, "state": steps if policy.reads_past_states else [0]}


def _require_time_steps(description: str, values: Any, ndim: int, steps: Sequence[int]) -> None:
    """Refuse `values` unless it has `ndim` axes, the second with an entry for each of `steps`."""
    if np.ndim(values) != ndim or np.shape(values)[1] != len(steps):
        raise InputError(
            f"{description} must have the shape [B, {len(steps)}, ...], and not "
            f"{list(np.shape(values))}. The policy reads the steps {list(steps)}, where 0 is the "
            "present, as get_modality_config's delta_indices say."
        )


def _read_state(state_groups: Mapping[Any, Any], sizes: Mapping[str, int], index: int) -> Array:
    """Join the time step `index` of each state group [B, T, size] into one state [B, D]."""
    parts = []
    for name, size in sizes.items():
        history = read_numbers(state_groups, name)
        if history.ndim != 3 or not history.size or size not in (ANY_SIZE, history.shape[2]):
            raise InputError(f"The state's {name!r} must have the shape [B, T, {size or 'D'}].")
        parts.append(history[:, index])
    if len({len(part) for part in parts}) > 1:
        raise InputError("The state's groups differ in their batch size.")
    return np.concatenate(parts, axis=1)


def _frames_at(video: Any, index: int) -> Any:
    """Return the time step `index`, counted from the end, of a video [B, T, height, width, 3].

    Any other value is returned unchanged, for `RequestParser` to check.
    """
    if isinstance(video, np.ndarray) and video.ndim == 5 and video.shape[1] >= -index:
        return video[:, index]
    return video


def _action_key(group: str, is_flat: bool) -> str:
    return f"action.{group}" if is_flat else group


def _split_groups(values: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Split the last axis of `values` into named groups of the given sizes."""
    boundaries = np.cumsum(list(sizes.values()))[:-1]
    return dict(zip(sizes, np.split(values, boundaries, axis=-1), strict=True))
