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
from vlatune.runs.coverage import Request
from vlatune.runs.episodes import Job, Record
from vlatune.runs.metadata import About
from vlatune.runs.store import Store, open_store
from vlatune.spec import Array, Observation
from vlatune.sweep.in_sim import Simulation
from vlatune.sweep.on_robot import open_trials
from vlatune.sweep.options import GridOptions
from vlatune.sweep.plan import Plan, default_s, jobs_for
from vlatune.sweep.probe import Probe, measure_spread, probe_policy
from vlatune.sweep.protocol import (
    default_folder,
    keep_fingerprint,
    protocol_of,
    require_grip_was_kept,
    versions,
)
from vlatune.sweep.setup import Pairing, load_policy
from vlatune.sweep.timing import Stopwatch
from vlatune.workers.executor import Site, this_machine
from vlatune.workers.rollout import work

log = logging.getLogger("vlatune")


class Progress(NamedTuple):
    done: int  # episodes, counting those stored earlier
    total: int
    fraction: float  # of this command's work, weighing each episode by its network calls


Wanted = Mapping[Setting, Array]  # a mask [tasks, episodes] for each cell


class Player(Protocol):
    """Where episodes run: a `Simulation`, or `Trials` on an arm."""

    @property
    def underway(self) -> float:
        """The work done so far on episodes that have not ended."""

    def gather(self, task: str) -> tuple[Observation, Array]:
        """A probe's observations and effort."""

    def admit(self, probe: Probe, cell: Setting) -> None:
        """Refuse a cell that cannot run here."""

    def prepare(self, task: str, count: int) -> None:
        """Make the first `count` starts known to `episode`."""

    def episode(self, task: str, index: int) -> Episode: ...

    def announce(self, probe: Probe, task: str, counts: Mapping[Setting, int]) -> None: ...

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Record]]: ...


class Session:
    def __init__(
        self, options: GridOptions, pairing: Pairing, plan: Plan, store: Store, player: Player
    ) -> None:
        """Checks the policy against the store's probe, or makes that probe."""
        self.pairing, self.tasks, self.store, self._player = pairing, plan.tasks, store, player
        policy, env = pairing.policy, pairing.env
        self._probe = probe_policy(store, policy, lambda: player.gather(self.tasks[0]))
        pairing.warn_of_an_unused_prompt(self._probe.obs)
        require_grip_was_kept(store, policy.spec)
        self.fingerprint = keep_fingerprint(store, pairing, self._probe.obs)
        self.stopwatch = Stopwatch(store, policy, self._probe.obs)
        store.put_fact("env", pairing.env_arguments)
        store.put_fact("about", About.of(options.model, policy, env)._asdict())
        stated = options.model_dump(exclude_unset=True, exclude_none=True)
        command = {"name": options.COMMAND, "options": stated, "engine": policy.engine_name()}
        self.command = store.log_command(command | {"saves_requests": True} | versions())
        self._kind = options.COMMAND

    def measured(self, cells: Sequence[Setting], may_be_zero: bool = False) -> tuple[Setting, ...]:
        """`cells` with their latency and spread in the store, and measured delays filled in.

        With `may_be_zero`, a call that fits in one step has no delay.
        """
        self.stopwatch.measure(cells)  # the workers are idle
        cells = tuple(
            self._with_own_delay(cell, may_be_zero) if cell.is_measured else cell for cell in cells
        )
        measure_spread(self.store, self.pairing.policy, self._probe.obs, cells)
        for cell in cells:
            self._player.admit(self._probe, cell)
        if overrun := [cell for cell in cells if cell.steps_between_calls(cell.s) > cell.s]:
            log.info(
                "  where the delay is longer than s, as at %s, it sets how often the policy looks",
                overrun[0],
            )
        return cells

    def ask_for(self, indices: Mapping[Setting, Array]) -> Wanted:
        """Note that each cell needs these episodes of every task, and give those not yet stored."""
        is_on_an_arm = bool(self.pairing.env.robot)
        Request(self.command, self.tasks, indices, is_on_an_arm).save(self.store, self._kind)
        width = max(int(one[-1]) for one in indices.values()) + 1
        return {
            cell: np.isin(np.arange(width), wanted)
            & ~self.store.outcomes(cell, self.tasks, width).stored
            for cell, wanted in indices.items()
        }

    def announce(self, counts: Mapping[Setting, int]) -> None:
        """Say how long `counts` episodes of each cell will take."""
        self._player.announce(self._probe, self.tasks[0], counts)

    def play(self, missing: Wanted, report: Callable[[int, float], None]) -> None:
        """Run and store `missing`, reporting the episodes done and the share of the work."""
        whole = sum(work(cell) * int(mask.sum()) for cell, mask in missing.items())
        total, done, spent = sum(int(mask.sum()) for mask in missing.values()), 0, 0.0
        for row, task in enumerate(self.tasks):
            needed = [mask[row].nonzero()[0].max(initial=-1) for mask in missing.values()]
            self._player.prepare(task, int(max(needed)) + 1)
        report(0, 0.0)
        for records in self._player.run(jobs_for(missing, self.tasks, self._player.episode)):
            if records:
                self.store.add(records, self.command)
                done = min(done + len(records), total)  # an operator may undo one
                spent += sum(work(record.job.setting) for record in records)
            # On an arm, weighing by the work would tell the operator which cell had run.
            share = (
                done / total if self.pairing.env.robot else (spent + self._player.underway) / whole
            )
            report(done, min(share, 0.99))
        report(done, 1.0)

    def _with_own_delay(self, cell: Setting, may_be_zero: bool) -> Setting:
        cell = dataclasses.replace(cell, delay=self.stopwatch.delay(cell, may_be_zero))
        cell.require_fit(self.pairing.policy.spec)
        return cell


@contextlib.contextmanager
def open_session(
    options: GridOptions, pairing: Pairing, plan: Plan, episodes: int, loaded: Backend | None
) -> Iterator[Session]:
    """For a command of about so many `episodes`. `loaded` is a policy that has no name."""
    protocol = protocol_of(pairing, options.seed)
    folder = Path(options.out or default_folder(options.model, pairing, protocol))
    _say_what_is_in_force(options, pairing, plan.cells)
    log.info("  the run's folder is %s", folder)
    with contextlib.ExitStack() as stack:
        robot = pairing.env.robot
        site = None if robot else stack.enter_context(_site(options, pairing, loaded))
        store = stack.enter_context(open_store(folder.expanduser()))
        store.require_protocol(protocol)
        if site:
            crew = stack.enter_context(site.crew(pairing.env.spec, options.workers, episodes))
            player: Player = Simulation(pairing, store, site, crew)
        else:
            player = stack.enter_context(open_trials(pairing, store))
        yield Session(options, pairing, plan, store, player)


def _site(
    options: GridOptions, pairing: Pairing, loaded: Backend | None
) -> contextlib.AbstractContextManager[Site]:
    if not options.ray:
        return this_machine(pairing.policy, pairing.env.spec, pairing.brief())
    from vlatune.workers.ray_cluster import ray_cluster

    kind = str(pairing.policy.device).partition(":")[0]  # each replica sees only its own GPU
    there = options.model_copy(update={"device": kind, "dtype": dtype_name(pairing.policy.dtype)})
    return ray_cluster(
        options.ray,
        pairing.policy,
        pairing.env.spec,
        pairing.brief(),
        functools.partial(load_policy, there, loaded),
    )


def _say_what_is_in_force(options: GridOptions, pairing: Pairing, cells: Sequence[Setting]) -> None:
    policy, env, spec = pairing.policy, pairing.env, pairing.policy.spec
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
    for knob in KNOBS:
        given = getattr(options, knob)
        values = given or dict.fromkeys(cell.knobs()[knob] for cell in cells)
        is_relevant = given or knob in KNOBS[:4] or (knob == "join" and options.delay)
        if is_relevant and knob not in spec.fixed:
            source = "given" if given else recipes.get(knob, "the default")
            log.info("  %s = %s (%s)", knob, ", ".join(map(str, values)), source)
