"""An open run: the policy, the workers and the store, ready to play the episodes that it lacks."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from vlatune.backends.base import Backend
from vlatune.backends.placement import dtype_name
from vlatune.control.setting import KNOBS, Setting
from vlatune.envs.base import Episode
from vlatune.runs.coverage import EpisodeRequest
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.runs.metadata import RunInfo
from vlatune.runs.store import Store, open_store
from vlatune.spec import Array, Observation
from vlatune.sweep.in_sim import SimEvaluator
from vlatune.sweep.on_robot import open_robot_evaluator
from vlatune.sweep.options import GridOptions
from vlatune.sweep.plan import Plan, default_s, jobs_for
from vlatune.sweep.probe import CalibrationSet, load_calibration_set, measure_spread
from vlatune.sweep.protocol import (
    default_folder,
    keep_fingerprint,
    protocol_of,
    require_grip_was_kept,
    versions,
)
from vlatune.sweep.setup import EvalSetup, load_policy
from vlatune.sweep.timing import LatencyMeter
from vlatune.workers.executor import Executor, local_executor
from vlatune.workers.rollout import estimated_episode_cost

log = logging.getLogger("vlatune")


class Progress(NamedTuple):
    done: int  # episodes, counting those stored earlier
    total: int
    fraction: float  # of this command's work, weighing each episode by its network calls


Wanted = Mapping[Setting, Array]  # a mask [tasks, episodes] for each cell


class Evaluator(Protocol):
    """Where episodes run: a `SimEvaluator`, or `Trials` on an arm."""

    @property
    def partial_progress(self) -> float:
        """The work done so far on episodes that have not ended."""

    def gather(self, task: str) -> tuple[Observation, Array]:
        """A probe's observations and effort."""

    def validate(self, probe: CalibrationSet, cell: Setting) -> None:
        """Refuse a cell that cannot run here."""

    def prepare(self, task: str, count: int) -> None:
        """Make the first `count` starts known to `episode`."""

    def episode(self, task: str, index: int) -> Episode: ...

    def log_eta(self, probe: CalibrationSet, task: str, counts: Mapping[Setting, int]) -> None: ...

    def run(self, jobs: Iterable[EpisodeJob]) -> Iterator[list[EpisodeResult]]: ...


class Session:
    def __init__(
        self, options: GridOptions, setup: EvalSetup, plan: Plan, store: Store, evaluator: Evaluator
    ) -> None:
        """Checks the policy against the store's probe, or makes that probe."""
        self.setup, self.tasks, self.store, self._evaluator = setup, plan.tasks, store, evaluator
        policy, env = setup.policy, setup.env
        self._probe = load_calibration_set(store, policy, lambda: evaluator.gather(self.tasks[0]))
        setup.warn_of_an_unused_prompt(self._probe.obs)
        require_grip_was_kept(store, policy.spec)
        self.fingerprint = keep_fingerprint(store, setup, self._probe.obs)
        self.latency_meter = LatencyMeter(store, policy, self._probe.obs)
        store.put_fact("env", setup.env_arguments)
        store.put_fact("about", RunInfo.of(options.model, policy, env)._asdict())
        stated = options.model_dump(exclude_unset=True, exclude_none=True)
        command = {"name": options.COMMAND, "options": stated, "engine": policy.engine_name()}
        self.command = store.log_command(command | {"saves_requests": True} | versions())
        self._kind = options.COMMAND

    def measured(self, cells: Sequence[Setting], may_be_zero: bool = False) -> tuple[Setting, ...]:
        """`cells` with their latency and spread in the store, and measured delays filled in.

        With `may_be_zero`, a call that fits in one step has no delay.
        """
        self.latency_meter.measure(cells)  # the workers are idle
        cells = tuple(
            self._with_own_delay(cell, may_be_zero) if cell.is_measured else cell for cell in cells
        )
        measure_spread(self.store, self.setup.policy, self._probe.obs, cells)
        for cell in cells:
            self._evaluator.validate(self._probe, cell)
        if overrun := [cell for cell in cells if cell.steps_between_calls(cell.s) > cell.s]:
            log.info(
                "  where the delay is longer than s, as at %s, it sets how often the policy looks",
                overrun[0],
            )
        return cells

    def ask_for(self, indices: Mapping[Setting, Array]) -> Wanted:
        """Note that each cell needs these episodes of every task, and give those not yet stored."""
        is_on_an_arm = bool(self.setup.env.robot)
        EpisodeRequest(self.command, self.tasks, indices, is_on_an_arm).save(self.store, self._kind)
        width = max(int(one[-1]) for one in indices.values()) + 1
        return {
            cell: np.isin(np.arange(width), wanted)
            & ~self.store.outcomes(cell, self.tasks, width).stored
            for cell, wanted in indices.items()
        }

    def log_eta(self, counts: Mapping[Setting, int]) -> None:
        """Say how long `counts` episodes of each cell will take."""
        self._evaluator.log_eta(self._probe, self.tasks[0], counts)

    def play(self, missing: Wanted, report: Callable[[int, float], None]) -> None:
        """Run and store `missing`, reporting the episodes done and the share of the work."""
        whole = sum(
            estimated_episode_cost(cell) * int(mask.sum()) for cell, mask in missing.items()
        )
        total, done, spent = sum(int(mask.sum()) for mask in missing.values()), 0, 0.0
        for row, task in enumerate(self.tasks):
            needed = [mask[row].nonzero()[0].max(initial=-1) for mask in missing.values()]
            self._evaluator.prepare(task, int(max(needed)) + 1)
        report(0, 0.0)
        for records in self._evaluator.run(jobs_for(missing, self.tasks, self._evaluator.episode)):
            if records:
                self.store.add(records, self.command)
                done = min(done + len(records), total)  # an operator may undo one
                spent += sum(estimated_episode_cost(record.job.setting) for record in records)
            # On an arm, weighing by the work would tell the operator which cell had run.
            share = (
                done / total
                if self.setup.env.robot
                else (spent + self._evaluator.partial_progress) / whole
            )
            report(done, min(share, 0.99))
        report(done, 1.0)

    def _with_own_delay(self, cell: Setting, may_be_zero: bool) -> Setting:
        cell = dataclasses.replace(cell, delay=self.latency_meter.delay(cell, may_be_zero))
        cell.require_fit(self.setup.policy.spec)
        return cell


@contextlib.contextmanager
def open_session(
    options: GridOptions, setup: EvalSetup, plan: Plan, episodes: int, loaded: Backend | None
) -> Iterator[Session]:
    """For a command of about so many `episodes`. `loaded` is a policy that has no name."""
    protocol = protocol_of(setup, options.seed)
    folder = Path(options.out or default_folder(options.model, setup, protocol))
    _say_what_is_in_force(options, setup, plan.cells)
    log.info("  the run's folder is %s", folder)
    with contextlib.ExitStack() as stack:
        robot = setup.env.robot
        executor = None if robot else stack.enter_context(_executor(options, setup, loaded))
        store = stack.enter_context(open_store(folder.expanduser()))
        store.require_protocol(protocol)
        if executor:
            pool = stack.enter_context(executor.pool(setup.env.spec, options.workers, episodes))
            evaluator: Evaluator = SimEvaluator(setup, store, executor, pool)
        else:
            evaluator = stack.enter_context(open_robot_evaluator(setup, store))
        yield Session(options, setup, plan, store, evaluator)


def _executor(
    options: GridOptions, setup: EvalSetup, loaded: Backend | None
) -> contextlib.AbstractContextManager[Executor]:
    if not options.ray:
        return local_executor(setup.policy, setup.env.spec, setup.worker_config())
    from vlatune.workers.ray_cluster import ray_executor

    kind = str(setup.policy.device).partition(":")[0]  # each replica sees only its own GPU
    there = options.model_copy(update={"device": kind, "dtype": dtype_name(setup.policy.dtype)})
    return ray_executor(
        options.ray,
        setup.policy,
        setup.env.spec,
        setup.worker_config(),
        functools.partial(load_policy, there, loaded),
    )


def _say_what_is_in_force(options: GridOptions, setup: EvalSetup, cells: Sequence[Setting]) -> None:
    policy, env, spec = setup.policy, setup.env, setup.policy.spec
    log.info(
        "%s on %s, in %s on %s", options.model, env.name, dtype_name(policy.dtype), policy.device
    )
    if engine := policy.engine_name():
        log.info("  the engine is %s", engine)
    for knob, value in {"H": spec.horizon, "s": spec.s, "N": spec.N}.items():
        if knob not in spec.fixed:
            log.info("  the model's own %s is %d, from %s", knob, value, policy.origin(knob))
    for fact in ("protocol", "renderer"):
        if fact in env.identity:
            log.info("  the %s is %s", fact, env.identity[fact])
    *shorter, longest = default_s(spec)
    recipes = {"s": f"{', '.join(shorter)} and {longest}", "N": "2 and the default"}
    given_knobs = options.given_knobs()
    for knob in KNOBS:
        given = given_knobs.get(knob)
        values = given or dict.fromkeys(cell.knobs()[knob] for cell in cells)
        is_relevant = given or KNOBS[knob].is_basic or (knob == "join" and "delay" in given_knobs)
        if is_relevant and knob not in spec.fixed:
            source = "given" if given else recipes.get(knob, "the default")
            log.info("  %s = %s (%s)", knob, ", ".join(map(str, values)), source)
