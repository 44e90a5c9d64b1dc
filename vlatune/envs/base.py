"""The interface between a sweep and a simulator."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vlatune.actions import ActionSpace
from vlatune.control.scheduler import SafetyFilter
from vlatune.errors import InputError, match_choice
from vlatune.robot.file import RobotFile
from vlatune.spec import Array, require_int_field, require_name_tuple

STARTS_PER_SEED = 1_000_000


class Start(NamedTuple):
    """One that a benchmark has vetted."""

    number: int  # among all candidates, refused ones included
    prompt: str
    notes: str = ""  # whatever else the environment needs at its reset


class Episode(NamedTuple):
    """One trial, fixed before anything runs and the same in every cell."""

    task: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    seed: int
    vetted: Start | None = None

    @property
    def start(self) -> int:
        """The simulator's seed: `index` under seed 0, and never shared between seeds."""
        return self.seed * STARTS_PER_SEED + self.index


class Step(NamedTuple):
    """The world after a reset or an action."""

    state: Array  # [D]
    reward: float = 0.0
    success: bool = False  # ends the episode
    failure: bool = False  # ends it early, unsolved
    images: Mapping[str, Array] = {}  # uint8 [H, W, 3] for each camera asked for
    prompt: str | None = None  # the episode's instruction; read at reset


@dataclass(frozen=True)
class EnvSpec:
    """What an environment offers, known without starting it."""

    state_dim: int
    action_dim: int
    max_steps: int
    cameras: tuple[str, ...] = ()
    shorter_states: tuple[int, ...] = ()  # a policy may take only so many of its first numbers
    tasks: tuple[str, ...] = ("default",)
    episodes: int = 100  # default, per task and cell
    starts: int | None = None  # where a task has only so many, later episodes repeat them
    vets_starts: bool = False  # see Environment.vet
    action_meaning: str | None = None
    rate_hz: float | None = None  # this and the next two stand in where a policy does not say
    action_kind: str | None = None
    gripper: tuple[int, ...] = ()
    packages: tuple[str, ...] = ()  # runs on other versions of these are never pooled
    lanes: int = 1  # instances that one worker may keep open side by side
    worker_gb: float = 0.3  # a worker's memory
    worker_gpu_gb: float = 0.0  # and its GPU memory, if it renders there
    most_workers: int = 256  # by default, on one machine
    timeout_s: float = 120.0  # a worker silent for this long is replaced

    def __post_init__(self) -> None:
        least = {"state_dim": 0, "action_dim": 1, "max_steps": 1, "episodes": 1, "lanes": 1}
        for name, floor in least.items():
            require_int_field(self, name, floor)
        for name in ("cameras", "tasks", "packages"):
            require_name_tuple(self, name)
        if not self.tasks:
            raise InputError("EnvSpec's tasks must name at least one.")

    @property
    def actions(self) -> ActionSpace:
        """The size, meaning and rate of the actions that this environment takes."""
        return ActionSpace.of(self)


class Environment(ABC):
    """A simulator, constructed without arguments. An episode must not depend on earlier ones."""

    spec: EnvSpec
    safety_filter: SafetyFilter | None = (
        None  # this episode's safety layer, through which every action passes
    )

    @abstractmethod
    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        """Start `episode`, and render `cameras`."""

    @abstractmethod
    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        """Apply one action [A], and render `cameras`: none on most steps."""

    def run(self, actions: Array, cameras: Sequence[str]) -> list[Step]:
        """Apply actions [n, A] until the episode ends, rendering only after the last."""
        steps = []
        for count, action in enumerate(actions, start=1):
            step = _as_step(self.step(action, cameras if count == len(actions) else ()), "step")
            steps.append(step)
            if step.success or step.failure:
                break
        return steps

    def tallies(self) -> dict[str, float]:
        """Counts and sums of the episode that has just ended, for the results."""
        return {}

    def vet(self, task: str, seed: int, number: int) -> Start | str:
        """With `spec.vets_starts`: candidate `number` as a start, or the reason to refuse it."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027  most hold nothing that outlives their process
        """Release the simulator. A sweep calls this once for each instance, as its worker ends."""


def checked_copy(step: Step, spec: EnvSpec, cameras: Sequence[str]) -> Step:
    """Checked, and copied: a simulator may write its next state and frames over these."""
    state = np.array(_as_step(step, "reset").state)
    if state.shape != (spec.state_dim,):
        raise InputError(
            f"The environment gave a state of shape {list(state.shape)}, and its spec's "
            f"state_dim is {spec.state_dim}."
        )
    if absent := [camera for camera in cameras if camera not in step.images]:
        raise InputError(
            f"The environment was asked for the camera {absent[0]!r}, and gave no such frame. "
            "Return it in Step(..., images={name: frame})."
        )
    return step._replace(
        state=state, images={name: np.array(step.images[name]) for name in cameras}
    )


def summarize_reset(step: Step) -> dict[str, Any]:
    """Enough of a reset to tell later whether it has changed, and fit for JSON."""
    shades = [frame.mean(axis=(0, 1)).tolist() for frame in step.images.values()]
    return {"state": step.state.tolist(), "prompt": step.prompt, "shades": shades}


def _as_step(value: Any, method: str) -> Step:
    if not isinstance(value, Step):
        raise InputError(
            f"An environment's {method} must return a vlatune.Step, not a {type(value).__name__}. "
            "For Gymnasium's interface, subclass vlatune.GymEnvironment."
        )
    return value


@dataclass(frozen=True)
class NamedEnv:
    """An environment as the driver holds it: described, and not yet started."""

    name: str
    spec: EnvSpec
    make: Callable[[], Environment]  # pickled, and called in a worker
    identity: Mapping[str, Any] = field(default_factory=dict)
    robot: RobotFile | None = None  # if it is an arm that runs on the real clock
    robot_facts: Mapping[str, Any] = field(default_factory=dict)  # of any robot file that it has

    def protocol(self) -> dict[str, Any]:
        """What must be equal for two runs in this environment to be pooled."""
        return {
            "env": self.name,
            **self.identity,
            "max_steps": self.spec.max_steps,
            **{package: importlib.metadata.version(package) for package in self.spec.packages},
        }


def task_named(name: str, env: EnvSpec) -> str:
    if name not in env.tasks and name.isdecimal() and int(name[:30]) < len(env.tasks):
        return env.tasks[int(name)]
    return match_choice("task", name, env.tasks, f"; or an index up to {len(env.tasks) - 1}")
