"""What a policy sees, and what it states about itself."""

import dataclasses
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vlatune.actions import ActionSpace
from vlatune.errors import InputError

Array: TypeAlias = NDArray[Any]
# What clients and environments call the instruction. The first that holds any text counts.
INSTRUCTION_KEYS = ("prompt", "task_description", "language_instruction", "instruction", "task")
_SAME_CAMERAS = {
    "image2": "wrist_image",  # lerobot's name, and LIBERO's
    "cam_high": "head_camera",  # ALOHA's, and RoboTwin's
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}
CAMERA_ALIASES = _SAME_CAMERAS | {theirs: ours for ours, theirs in _SAME_CAMERAS.items()}


def strip_prefix(message: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """The entries whose keys start with `prefix`, less that."""
    named = ((key, value) for key, value in message.items() if isinstance(key, str))
    return {key.removeprefix(prefix): value for key, value in named if key.startswith(prefix)}


def resolve_camera_alias(name: str, offered: Container[str]) -> str:
    """`name` or, if only that is offered, the other usual name of the same camera."""
    other = CAMERA_ALIASES.get(name, name)
    return other if name not in offered and other in offered else name


@dataclass(frozen=True, eq=False)
class Observation:
    """A batch of B observations."""

    state: Array  # [B, D] in the robot's units, held as float32
    images: Mapping[str, Array] = field(default_factory=dict)  # uint8 [B, H, W, 3], RGB, upright
    prompt: Sequence[str] | None = None  # B instructions
    # For a policy that remembers. A scheduler supplies them; left out, the episode has just begun.
    past: Sequence["Observation"] = ()  # the `spec.history` earlier steps, oldest first
    past_actions: Array | None = None  # [B, spec.past_actions, A] likewise; NaN before the episode

    def __post_init__(self) -> None:
        state = np.asarray(self.state)
        if state.dtype.kind not in "fiub" or state.ndim != 2 or not len(state):
            raise InputError(
                f"state must be real numbers of shape [B, D], not {state.dtype} "
                f"{list(state.shape)}. For one observation, pass state[None]."
            )
        with np.errstate(over="ignore"):
            state = state.astype(np.float32)
        if not np.isfinite(state).all():
            raise InputError("state holds NaN or infinity. Check the sensor or the simulator.")
        images = {name: np.asarray(frames) for name, frames in (self.images or {}).items()}
        for name, frames in images.items():
            shape = frames.shape
            if frames.dtype != np.uint8 or len(shape) != 4 or shape[::3] != (len(state), 3):
                raise InputError(
                    f"Camera {name!r} must be uint8 RGB of shape [{len(state)}, H, W, 3], "
                    f"not {frames.dtype} {list(shape)}."
                )
        if self.prompt is not None:
            object.__setattr__(self, "prompt", _as_texts(self.prompt, len(state)))
        alike = (len(state), state.shape[1], {name: v.shape for name, v in images.items()})
        for then in self.past:
            if alike != (*then.state.shape, {name: v.shape for name, v in then.images.items()}):
                raise InputError("Each of `past` must have the present's shapes and cameras.")
        if self.past_actions is not None:
            with np.errstate(over="ignore"):
                acted = np.asarray(self.past_actions, np.float32)
            if acted.ndim != 3 or len(acted) != len(state) or np.isinf(acted).any():
                raise InputError(f"past_actions must have the shape [{len(state)}, steps, A].")
            object.__setattr__(self, "past_actions", acted)
        object.__setattr__(self, "state", state)
        object.__setattr__(self, "images", images)

    def __len__(self) -> int:
        return len(self.state)

    @property
    def lacks_instruction(self) -> bool:
        """Whether any row has no prompt, or a blank one."""
        return self.prompt is None or not all(text.strip() for text in self.prompt)

    def shapes(self) -> tuple[Any, ...]:
        """Equal for observations that can be joined."""
        images = sorted((name, frames.shape[1:]) for name, frames in self.images.items())
        acted = None if self.past_actions is None else self.past_actions.shape[1:]
        return self.state.shape[1], self.prompt is None, len(self.past), acted, *images

    def take(self, rows: Array) -> Self:
        """The observations at `rows`, which may repeat."""
        return type(self)(
            self.state[rows],
            {name: frames[rows] for name, frames in self.images.items()},
            None if self.prompt is None else [self.prompt[row] for row in rows],
            [then.take(rows) for then in self.past],
            None if self.past_actions is None else self.past_actions[rows],
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Several batches with the same cameras, as one."""
        first, acted = parts[0], [p.past_actions for p in parts if p.past_actions is not None]
        return cls(
            np.concatenate([part.state for part in parts]),
            {name: np.concatenate([part.images[name] for part in parts]) for name in first.images},
            None if first.prompt is None else [text for p in parts for text in p.prompt or ()],
            [cls.join(thens) for thens in zip(*(part.past for part in parts), strict=True)],
            np.concatenate(acted) if acted else None,
        )

    def arrays(self) -> dict[str, Array]:
        """Under names that `from_arrays` reads."""
        found = {"state": self.state, "past_actions": self.past_actions}
        found |= {"prompt": self.prompt and np.array(self.prompt)}  # type: ignore[dict-item]
        found |= {f"images/{name}": frames for name, frames in self.images.items()}
        for lag, then in enumerate(self.past):
            found |= {f"{lag}/{name}": values for name, values in then.arrays().items()}
        return {name: values for name, values in found.items() if values is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        lags = itertools.takewhile(
            bool, (strip_prefix(arrays, f"{lag}/") for lag in itertools.count())
        )
        prompt = arrays["prompt"].tolist() if "prompt" in arrays else None
        past = list(map(cls.from_arrays, lags))
        return cls(
            arrays["state"],
            strip_prefix(arrays, "images/"),
            prompt,
            past,
            arrays.get("past_actions"),
        )


def _as_texts(prompt: Any, count: int) -> list[str]:
    """Plain strings in a list, whether they came in a list, a tuple or a NumPy array."""
    texts = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if (
        isinstance(texts, str)
        or not isinstance(texts, Collection)
        or len(texts) != count
        or not all(isinstance(text, str) for text in texts)
    ):
        raise InputError(f"prompt must be a list of {count} strings, one an observation.")
    return list(map(str, texts))


class ModalityGroups(NamedTuple):
    """The names and sizes of the state's and the action's parts, as GR00T's clients send them."""

    state: Mapping[str, int]
    action: Mapping[str, int]
    has_libero_gripper: bool = False  # on the wire it is 1 for open and 0 for closed


def require_int_field(spec: object, name: str, least: int) -> None:
    if not isinstance(value := getattr(spec, name), Integral) or int(value) < least:
        raise InputError(
            f"{type(spec).__name__}'s {name} must be a whole number from {least}, not {value!r}."
        )


def require_name_tuple(spec: object, name: str) -> None:
    """And make them a tuple. One name in brackets, without a comma, would be read as letters."""
    value = getattr(spec, name)
    if isinstance(value, str) or not all(isinstance(item, str) for item in value):
        raise InputError(
            f"{type(spec).__name__}'s {name} must be a tuple of names, as in ('one',), "
            f"not {value!r}."
        )
    object.__setattr__(spec, name, tuple(value))


@dataclass(frozen=True)
class PolicySpec:
    """A policy's shapes, its default knobs and the meaning of its actions."""

    horizon: int  # H, the actions in a chunk
    action_dim: int  # A
    s: int  # default execution horizon
    N: int  # default solver steps
    cameras: tuple[str, ...] = ()
    env: str | None = None  # where a sweep runs unless told otherwise
    protocol: str | None = None  # likewise, on LIBERO
    state_dim: int | None = None
    action_meaning: str | None = None  # compared with the environment's where both state it
    rate_hz: float | None = None  # likewise
    action_kind: str | None = None  # one of ACTION_KINDS
    gripper: tuple[int, ...] = ()  # action dimensions that spread leaves out
    latent_shape: tuple[int, int] | None = None  # where the flow runs on a padded chunk
    large: bool = False  # too costly to run in padded batches, or once on each core
    history: int = 0  # earlier observations that it looks at
    past_actions: int = 0  # and earlier actions
    groups: ModalityGroups | None = field(default=None, hash=False)
    fixed: Mapping[str, str] = field(default_factory=dict, hash=False)  # knobs it lacks, and why
    reads_language: bool = False  # then it is never run without an instruction

    def __post_init__(self) -> None:
        for name in ("horizon", "action_dim", "s", "N"):
            require_int_field(self, name, 1)
        if self.s > self.horizon:
            raise InputError(f"PolicySpec's s={self.s} is over its horizon of {self.horizon}.")
        require_name_tuple(self, "cameras")
        object.__setattr__(self, "gripper", self.actions.gripper)  # this validates them too

    @cached_property
    def actions(self) -> ActionSpace:
        """The size, meaning and rate of this policy's actions."""
        return ActionSpace.of(self)

    def with_actions(self, actions: ActionSpace) -> Self:
        """Return a copy of this spec with another action space."""
        return dataclasses.replace(self, **actions.as_dict())

    def require_instruction(self, obs: Observation, cause: str) -> None:
        """`cause` says who gave none, and how to give one."""
        if self.reads_language and obs.lacks_instruction:
            raise InputError(f"The policy needs an instruction, and {cause}")

    @property
    def noise_shape(self) -> tuple[int, int]:
        """The shape of one noise draw."""
        return self.latent_shape or (self.horizon, self.action_dim)
