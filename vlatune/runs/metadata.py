"""What a store knows besides its episodes: what was run, and each call's latency and spread."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from vlatune.addresses import without_secrets
from vlatune.backends.base import Backend
from vlatune.control.setting import BatchKey, Setting
from vlatune.envs.base import NamedEnv
from vlatune.runs.store import Store


class RunInfo(NamedTuple):
    model: str
    env: str
    s: int  # the model's own
    N: int
    fixed: Sequence[str]  # knobs that mean nothing for it
    tasks: Sequence[str]  # all of the environment's, in its order
    starts: int | None
    max_steps: int
    training: dict[str, Any]
    engine: str | None = None  # of the latest command; each command's log has its own

    @classmethod
    def of(cls, model: str, policy: Backend, env: NamedEnv) -> Self:
        ours, theirs = policy.spec, env.spec
        world = theirs.tasks, theirs.starts, theirs.max_steps
        training = dict(policy.training)
        engine = policy.engine_name()
        return cls(model, env.name, ours.s, ours.N, list(ours.fixed), *world, training, engine)


class LatencyStats(NamedTuple):
    ms: Sequence[float] = ()  # each call's
    nfe: int | None = None
    first_action_ms: float | None = None  # for a policy that streams
    joules: float | None = None
    engine: str | None = None
    hardware: str | None = None
    disturbance: str | None = None  # what was wrong, if no attempt was quiet

    @property
    def typical_ms(self) -> float:
        """The mean; or the median, which a busy machine's stalls move far less."""
        return statistics.median(self.ms) if self.disturbance else statistics.fmean(self.ms)


class RunMetadata:
    def __init__(self, store: Store) -> None:
        self._store = store

    def about(self) -> RunInfo:
        about = RunInfo(**self._store.fact("about"))
        return about._replace(model=without_secrets(about.model))  # version 0.1.0 stored them

    def call(self, call: BatchKey) -> LatencyStats:
        return LatencyStats(**self._store.fact(_call_key(call)) or {})

    def put_call(self, call: BatchKey, timed: LatencyStats) -> None:
        self._store.put_fact(_call_key(call), timed._asdict())

    def spread(self, cell: Setting) -> float | None:
        return self._store.fact(_spread_key(cell))

    def put_spread(self, cell: Setting, radius: float) -> None:
        self._store.put_fact(_spread_key(cell), radius)


def _call_key(call: BatchKey) -> str:
    return (
        f"call N={call.solver_config.N} {call.solver_config.solver} K={call.K}"
        + " guided" * call.is_guided
    )


def _spread_key(cell: Setting) -> str:
    return f"spread N={cell.N} {cell.solver} scale={cell.noise_mode.scale}"
