"""openpi's messages, and vlatune's addition to them. docs/serving.md describes both."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlatune.control.knobs import MAX_K
from vlatune.control.requests import InferenceRequest
from vlatune.errors import InputError
from vlatune.flow.guidance import RtcTarget
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import Array, Observation, PolicySpec, resolve_camera_alias, strip_prefix
from vlatune.wire.fields import RequestParser, as_dict, instruction_in, numbers

EXTENSION_KEY = "vlatune"  # the key of everything that openpi's protocol does not have
WHOLE_CHUNK = "vlatune_whole_chunk"  # in a stock request, from a sweep that chooses its own s
VERSION = 1
BENCHMARK = re.compile(r"[a-z-]+|libero:\w+")
DROID_STATE = ("observation/joint_position", "observation/gripper_position")
ALOHA_CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")


def read_stock(message: Mapping[Any, Any], reader: RequestParser) -> Observation:
    """One observation, in LIBERO's layout or DROID's or ALOHA's."""
    if "state" in message:
        keys, frames = ["state"], as_dict(message.get("images", {}), "images")
    else:
        is_droid = "observation/state" not in message and DROID_STATE[0] in message
        keys = [*DROID_STATE] if is_droid else ["observation/state"]
        frames = strip_prefix(message, "observation/")
    parts = [np.atleast_1d(numbers(message, key)) for key in keys]
    if any(part.ndim > 1 for part in parts):
        raise InputError(f"{keys[0]} must have one axis: a request is one observation.")
    batched = {name: v[None] if isinstance(v, np.ndarray) else v for name, v in frames.items()}
    return reader.observation(np.concatenate(parts)[None], batched, [instruction_in(message)])


def write_stock(obs: Observation, row: int) -> dict[str, Any]:
    """In ALOHA's layout if the cameras are ALOHA's, and otherwise in LIBERO's."""
    message: dict[str, Any] = {}
    if obs.prompt and obs.prompt[row].strip():  # an empty one would replace openpi's default
        message["prompt"] = obs.prompt[row]
    images = {name: frames[row] for name, frames in obs.images.items()}
    aloha = {resolve_camera_alias(name, ALOHA_CAMERAS): frame for name, frame in images.items()}
    if aloha and aloha.keys() <= set(ALOHA_CAMERAS):
        first = {name: frame.transpose(2, 0, 1) for name, frame in aloha.items()}
        return message | {"state": obs.state[row], "images": first}
    return message | {f"observation/{k}": v for k, v in {"state": obs.state[row], **images}.items()}


def write_request(request: InferenceRequest, wants_normalised: bool = False) -> dict[str, Any]:
    """A batch, with the knobs and the noise that a stock client leaves to the server."""
    solver_config, obs, noise, rtc_target, deterministic = request
    seen: dict[str, Any] = {
        "state": obs.state,
        "images": obs.images,
        "prompt": obs.prompt and list(obs.prompt),
    }
    seen |= {"past": [{"state": then.state, "images": then.images} for then in obs.past]}
    seen |= {"past_actions": obs.past_actions}
    asked = {
        "noise": noise,
        **(rtc_target._asdict() if rtc_target else {}),
        "normalised": wants_normalised,
    }
    return {EXTENSION_KEY: solver_config._asdict() | seen | asked | {"must_repeat": deterministic}}


def read_request(fields: Mapping[Any, Any], reader: RequestParser) -> InferenceRequest:
    N, solver = fields.get("N"), fields.get("solver")
    if not isinstance(N, int) or not isinstance(solver, str) or len(solver) > 100:
        raise InputError("The request needs N, a whole number, and solver, a name.")
    earlier = fields.get("past") or []
    if not isinstance(earlier, list) or len(earlier) not in (0, reader.policy.history):
        raise InputError(f"The policy takes {reader.policy.history} past observations, or none.")
    *past, obs = (
        reader.observation(
            numbers(as_dict(then, "past"), "state"),
            as_dict(then.get("images", {}), "images"),
            then.get("prompt"),
        )
        for then in (*earlier, fields)
    )
    acted = None
    if reader.policy.past_actions and fields.get("past_actions") is not None:
        acted = numbers(fields, "past_actions")
        if acted.shape[1:] != (reader.policy.past_actions, reader.policy.action_dim):
            raise InputError(f"The policy takes its last {reader.policy.past_actions} actions.")
    if past or acted is not None:
        obs = dataclasses.replace(obs, past=past, past_actions=acted)
    policy, K = reader.policy, (*numbers(fields, "noise").shape, 0, 0)[1]
    if not 1 <= K <= MAX_K:
        raise InputError(f"noise must hold from 1 to {MAX_K} draws for each observation.")
    noise, rtc_target = _floats(fields, "noise", len(obs), K, *policy.noise_shape), None
    if "weights" in fields:
        actions = _floats(fields, "actions", len(obs), policy.horizon, policy.action_dim)
        rtc_target = RtcTarget(actions, _floats(fields, "weights", len(obs), policy.horizon))
    return InferenceRequest(
        SolverConfig.parse(N, solver), obs, noise, rtc_target, fields.get("must_repeat") is True
    )


def write_spec(policy: PolicySpec) -> dict[str, Any]:
    return dataclasses.asdict(dataclasses.replace(policy, groups=None))


def read_spec(fields: Mapping[str, Any]) -> PolicySpec:
    """A newer server may state more, which is left out."""
    known = {field.name for field in dataclasses.fields(PolicySpec)}
    stated: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()
    }
    if not BENCHMARK.fullmatch(str(stated.get("env"))):  # never import what a server names
        stated["env"] = None
    return PolicySpec(**{key: stated[key] for key in known & stated.keys()})


def _floats(fields: Mapping[Any, Any], key: str, *shape: int) -> Array:
    with np.errstate(over="ignore"):
        values = numbers(fields, key).astype(np.float32)
    if values.shape != shape or not np.isfinite(values).all():
        raise InputError(f"{key} must be finite numbers of shape {list(shape)}.")
    return values
