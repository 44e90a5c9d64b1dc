"""What a store knows besides its episodes: what was run, and each call's latency and spread."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from vlatune.backends.base import Backend
from vlatune.control.setting import Call, Setting
from vlatune.envs.base import NamedEnv
from vlatune.sweep.store import Store


class About(NamedTuple):
    model: str
    env: str
    s: int  # the model's own
    N: int
    fixed: Sequence[str]  # knobs that mean nothing for it
    tasks: Sequence[str]  # all of the environment's, in its order
    starts: int | None
    max_steps: int
    training: dict[str, Any]

    @classmethod
    def of(cls, model: str, policy: Backend, env: NamedEnv) -> Self:
        ours, theirs = policy.spec, env.spec
        world = theirs.tasks, theirs.starts, theirs.max_steps
        return cls(model, env.name, ours.s, ours.N, list(ours.fixed), *world, dict(policy.training))


class Facts:
    def __init__(self, store: Store) -> None:
        self._store = store

    def about(self) -> About:
        return About(**self._store.fact("about"))

    def timings(self, call: Call) -> list[float]:
        """In milliseconds; empty if it was never timed."""
        return (self._store.fact(_call_key(call)) or {}).get("ms", [])

    def evaluations(self, call: Call) -> int | None:
        return self._store.fact(_call_key(call))["nfe"]

    def put_call(self, call: Call, timings_ms: list[float], evaluations: int | None) -> None:
        self._store.put_fact(_call_key(call), {"ms": timings_ms, "nfe": evaluations})

    def spread(self, cell: Setting) -> float | None:
        return self._store.fact(_spread_key(cell))

    def put_spread(self, cell: Setting, radius: float) -> None:
        self._store.put_fact(_spread_key(cell), radius)


def _call_key(call: Call) -> str:
    return f"call N={call.depth.N} {call.depth.solver} K={call.K}" + " guided" * call.is_guided


def _spread_key(cell: Setting) -> str:
    return f"spread N={cell.N} {cell.solver} scale={cell.noise_mode.scale}"
