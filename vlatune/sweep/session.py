"""An open run: the policy, the workers and the store, ready to play the episodes that it lacks."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vlatune.analysis.latency import steps_of_delay, time_served
from vlatune.backends.base import Backend
from vlatune.backends.placement import dtype_name
from vlatune.control.setting import KNOBS, Setting
from vlatune.spec import Array
from vlatune.sweep.crew import Crew
from vlatune.sweep.facts import About
from vlatune.sweep.forecast import forecast, in_words
from vlatune.sweep.options import GridOptions
from vlatune.sweep.pairing import Pairing, load_policy
from vlatune.sweep.plan import Plan, jobs_for
from vlatune.sweep.probe import measure, probe_episodes, probe_policy
from vlatune.sweep.protocol import default_folder, protocol_of, versions
from vlatune.sweep.rollout import work
from vlatune.sweep.runner import Runner
from vlatune.sweep.site import Site, this_machine
from vlatune.sweep.starts import Starts
from vlatune.sweep.store import Store, open_store

log = logging.getLogger("vlatune")


class Progress(NamedTuple):
    done: int  # episodes, counting those stored earlier
    total: int
    fraction: float  # of this command's work, weighing each episode by its network calls


Wanted = Mapping[Setting, Array]  # a mask [tasks, episodes] for each cell


class Session:
    def __init__(
        self,
        options: GridOptions,
        pairing: Pairing,
        plan: Plan,
        store: Store,
        site: Site,
        crew: Crew,
    ) -> None:
        """Checks the policy against the store's probe, or makes that probe."""
        self.pairing, self.tasks, self.store, self._site = pairing, plan.tasks, store, site
        policy, env = pairing.policy, pairing.env
        self._runner = Runner(crew, env.spec, site.batcher)
        self._starts = Starts.stored(env.spec, store)
        self._vet(self.tasks[0], count := probe_episodes(policy))
        self._first = [self._starts.episode(self.tasks[0], index) for index in range(count)]
        self._probe = probe_policy(store, policy, self._runner, self._first)
        store.put_fact("env", pairing.env_arguments)
        store.put_fact("about", About.of(options.model, policy, env)._asdict())
        stated = options.model_dump(exclude_unset=True, exclude_none=True)
        self.command = store.log_command({"name": options.COMMAND, "options": stated, **versions()})

    def measured(self, cells: Sequence[Setting]) -> tuple[Setting, ...]:
        """`cells` with their latency and spread in the store, and measured delays filled in."""
        measure(self.store, self.pairing.policy, self._probe.obs, cells)  # the workers are idle
        return tuple(self._with_own_delay(cell) if cell.is_measured else cell for cell in cells)

    def lacking(self, wanted: Wanted) -> Wanted:
        return {
            cell: mask & ~self.store.outcomes(cell, self.tasks, mask.shape[1]).stored
            for cell, mask in wanted.items()
        }

    def announce(self, counts: Mapping[Setting, int]) -> None:
        """Say how long `counts` episodes of each cell will take."""
        episodes = sum(counts.values())
        workers = min(len(self._runner.crew.seats), episodes)
        seconds = forecast(
            self.pairing, self._site, self._runner, self._probe, self._first[0], counts
        )
        log.info(
            "%s episodes to run on %d worker%s. Expected time: %s",
            *(f"{episodes:,}", workers, "s" * (workers != 1), in_words(seconds)),
        )

    def play(self, missing: Wanted, report: Callable[[int, float], None]) -> None:
        """Run and store `missing`, reporting the episodes done and the share of the work."""
        whole = sum(work(cell) * int(mask.sum()) for cell, mask in missing.items())
        done, spent = 0, 0.0
        for row, task in enumerate(self.tasks):
            needed = [mask[row].nonzero()[0].max(initial=-1) for mask in missing.values()]
            self._vet(task, int(max(needed)) + 1)
        report(0, 0.0)
        for records in self._runner.run(jobs_for(missing, self.tasks, self._starts.episode)):
            if records:
                self.store.add(records, self.command)
                done += len(records)
                spent += sum(work(record.job.setting) for record in records)
            report(done, min((spent + self._runner.underway) / whole, 0.99))
        report(done, 1.0)

    def _with_own_delay(self, cell: Setting) -> Setting:
        """Kept once it is measured, so that a resumed run has the same cells."""
        policy = self.pairing.policy
        name = f"delay {json.dumps(dataclasses.replace(cell, delay=0).stored())}"
        if self.store.fact(name) is None:
            timings = time_served(policy, self._probe.obs, cell)
            self.store.put_fact(name, steps_of_delay(timings, policy.spec.rate_hz or 0))
        cell = dataclasses.replace(cell, delay=self.store.fact(name))
        cell.require_fit(policy.spec)
        return cell

    def _vet(self, task: str, count: int) -> None:
        if self._starts.extend(self._runner.crew, task, count):
            self.store.put_fact("starts", self._starts.kept)


@contextlib.contextmanager
def open_session(
    options: GridOptions, pairing: Pairing, plan: Plan, episodes: int, loaded: Backend | None
) -> Iterator[Session]:
    """For a command of about so many `episodes`. `loaded` is a policy that has no name."""
    protocol = protocol_of(pairing, options.seed)
    folder = Path(options.out or default_folder(options.model, pairing, protocol))
    _say_what_is_in_force(options, pairing, plan.cells)
    log.info("  the run's folder is %s", folder)
    with _site(options, pairing, loaded) as site, open_store(folder.expanduser()) as store:
        store.require_protocol(protocol)
        with site.crew(pairing.env.spec, options.workers, episodes) as crew:
            yield Session(options, pairing, plan, store, site, crew)


def _site(
    options: GridOptions, pairing: Pairing, loaded: Backend | None
) -> contextlib.AbstractContextManager[Site]:
    if not options.ray:
        return this_machine(pairing)
    from vlatune.sweep.cluster import ray_cluster

    kind = str(pairing.policy.device).partition(":")[0]  # each replica sees only its own GPU
    there = options.model_copy(update={"device": kind, "dtype": dtype_name(pairing.policy.dtype)})
    return ray_cluster(options.ray, pairing, functools.partial(load_policy, there, loaded))


def _say_what_is_in_force(options: GridOptions, pairing: Pairing, cells: Sequence[Setting]) -> None:
    policy, env, spec = pairing.policy, pairing.env, pairing.policy.spec
    log.info(
        "%s on %s, in %s on %s", options.model, env.name, dtype_name(policy.dtype), policy.device
    )
    for knob, value in {"H": spec.horizon, "s": spec.s, "N": spec.N}.items():
        if knob not in spec.fixed:
            log.info("  the model's own %s is %d, from %s", knob, value, policy.origin(knob))
    for fact in ("protocol", "renderer"):
        if fact in env.identity:
            log.info("  the %s is %s", fact, env.identity[fact])
    recipes = {"s": "the default, H/2 and H", "N": "2 and the default"}
    for knob in KNOBS:
        given = getattr(options, knob)
        values = given or dict.fromkeys(cell.knobs()[knob] for cell in cells)
        is_relevant = given or knob in KNOBS[:4] or (knob == "join" and options.delay)
        if is_relevant and knob not in spec.fixed:
            source = "given" if given else recipes.get(knob, "the default")
            log.info("  %s = %s (%s)", knob, ", ".join(map(str, values)), source)
