"""From the fields of any client's message to an observation that a policy can safely be given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import INSTRUCTION_KEYS, Array, Observation, PolicySpec, resolve_camera_alias

MAX_SIDE, MAX_ASPECT = 4096, 8
MAX_STATE = MAX_PROMPT = 10_000
MAX_ROWS = 256


class RequestParser(NamedTuple):
    policy: PolicySpec
    cameras: Mapping[str, str]  # the policy's name for each that clients call otherwise
    prompt: str  # for a request that has none
    own_names: frozenset[str] = frozenset()  # cameras that may also come by the policy's name

    def observation(self, state: Array, frames: Mapping[Any, Any], prompts: Any) -> Observation:
        """`state` is [B, D], each of `frames` [B, H, W, 3], and `prompts` B texts or None."""
        if state.ndim != 2 or len(state) > MAX_ROWS or state.shape[1] > MAX_STATE:
            raise InputError(f"The state has the wrong shape, or over {MAX_ROWS} rows.")
        if self.policy.state_dim not in (None, state.shape[1]):
            raise InputError(
                f"The policy takes a state of {self.policy.state_dim} numbers, "
                f"not {state.shape[1]}."
            )
        images = {name: self._frames(name, frames) for name in self.policy.cameras}
        texts = [None] * len(state) if prompts is None else prompts
        if not (isinstance(texts, list) or np.shape(texts)[:1] == state.shape[:1]):
            raise InputError("The prompts must be a list, with one for each observation.")
        return Observation(state, images, [_text(text) or self.prompt for text in texts])

    def _frames(self, camera: str, offered: Mapping[Any, Any]) -> Array:
        name = resolve_camera_alias(self.cameras.get(camera, camera), offered)
        if name not in offered and camera in self.own_names:
            name = resolve_camera_alias(camera, offered)
        if name not in offered:
            raise InputError(
                f"The policy needs the camera {name!r}; the request has {list(offered)!a:.200}. "
                "Send it, or start the server with --camera POLICY=CLIENT."
            )
        frames = offered[name]
        if not isinstance(frames, np.ndarray) or frames.ndim != 4:
            raise InputError(f"The camera {name!r} must be a uint8 array, [H, W, 3] a frame.")
        if frames.shape[1] == 3 != frames.shape[3]:  # ALOHA's channels come first
            frames = frames.transpose(0, 2, 3, 1)
        short, long = sorted(frames.shape[1:3])
        if not 0 < long <= min(MAX_SIDE, short * MAX_ASPECT):
            raise InputError(
                f"The camera {name!r} is {frames.shape[1]} by {frames.shape[2]}. The limits are "
                f"{MAX_SIDE} pixels a side, and an aspect ratio of {MAX_ASPECT}."
            )
        return frames


def numbers(message: Mapping[Any, Any], key: str) -> Array:
    """An array, a list or one number."""
    if key not in message:
        raise InputError(f"The request lacks {key!r}; it has {list(message)!a:.200}.")
    value = message[key]
    is_flat = not isinstance(value, list) or all(isinstance(v, int | float) for v in value)
    if not is_flat or (array := np.asarray(value)).dtype.kind not in "biuf":
        raise InputError(f"{key} must be a NumPy array of numbers.")
    return array


def as_dict(value: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a map, and not {type(value).__name__}.")
    return value


def instruction_in(message: Mapping[Any, Any]) -> str:
    """Under any of its usual names. Only `prompt` must be text: a `task` may be a number."""
    found = [_text(message.get("prompt"))]
    for prefix in ("", "observation/"):
        values = (_unwrapped(message.get(prefix + key)) for key in INSTRUCTION_KEYS)
        found += [_text(value) for value in values if isinstance(value, str)]
    return next(filter(None, found), "")


def has_text(prompts: Any) -> bool:
    """Whether a batch of prompts holds any instruction."""
    rows = prompts if isinstance(prompts, list) or np.ndim(prompts) else [prompts]
    return any(isinstance(text, str) and text.strip() for text in map(_unwrapped, rows))


def _unwrapped(value: Any) -> Any:
    """Clients wrap it in lists and arrays, whose last entry is the present one."""
    while isinstance(value, list) and value:
        value = value[-1]
    if isinstance(value, np.ndarray) and value.size:
        value = value.flat[-1]
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value


def _text(value: Any) -> str:
    """A blank one counts as none."""
    value = _unwrapped(value)
    if value is not None and (not isinstance(value, str) or len(value) > MAX_PROMPT):
        raise InputError(f"A prompt must be text of at most {MAX_PROMPT:,} characters.")
    return str(value) if value and value.strip() else ""
