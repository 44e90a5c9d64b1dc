"""An open run: the policy, the workers and the store, ready to play the episodes that it lacks."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vlatune.backends.base import Backend
from vlatune.backends.placement import dtype_name
from vlatune.control.scheduler import Setting
from vlatune.spec import Array
from vlatune.sweep.crew import Crew
from vlatune.sweep.forecast import forecast, in_words
from vlatune.sweep.options import GridOptions
from vlatune.sweep.pairing import Pairing, load_policy, pair
from vlatune.sweep.plan import Plan
from vlatune.sweep.probe import Probe, measure, probe_episodes, probe_policy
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
        self, options: GridOptions, pairing: Pairing, plan: Plan, store: Store, site: Site
    ) -> None:
        self.options, self.pairing, self.plan, self.store = options, pairing, plan, store
        self._site = site
        self._starts = Starts.stored(pairing.env.spec, store)

    def lacking(self, wanted: Wanted) -> Wanted:
        tasks = self.plan.tasks
        return {
            cell: mask & ~self.store.outcomes(cell, tasks, mask.shape[1]).stored
            for cell, mask in wanted.items()
        }

    @contextlib.contextmanager
    def staffed(self, counts: Mapping[Setting, int]) -> Iterator[None]:
        """Start workers for `counts` more episodes of each cell, check the policy, and time it."""
        policy, env, site = self.pairing.policy, self.pairing.env.spec, self._site
        episodes = sum(counts.values())
        suitable = min(site.seats, -(-episodes // min(env.lanes, site.batcher.size)))
        workers = min(self.options.workers or suitable, episodes)
        log.info(
            "%s episodes to run on %d worker%s, into %s",
            *(f"{episodes:,}", workers, "s" * (workers != 1), self.store.folder),
        )
        with Crew(site.hire, max(workers, 1)) as crew:
            self._runner = Runner(crew, env, site.batcher)
            task = self.plan.tasks[0]
            self._vet(task, count := probe_episodes(policy))
            first = [self._starts.episode(task, index) for index in range(count)]
            self.probe: Probe = probe_policy(self.store, policy, self._runner, first)
            if episodes:
                measure(self.store, policy, self.probe.obs, self.plan.cells)  # the workers are idle
                seconds = forecast(self.pairing, site, self._runner, self.probe, first[0], counts)
                log.info("Expected time: %s", in_words(seconds))
                details = {"options": self.options.model_dump(), **versions()}
                self.store.put_fact("env", self.pairing.env_arguments)
                self._command = self.store.log_command(details)
            yield

    def play(self, missing: Wanted, report: Callable[[int, float], None]) -> None:
        """Run and store `missing`, reporting the episodes done and the share of the work."""
        whole = sum(work(cell) * int(mask.sum()) for cell, mask in missing.items())
        done, spent = 0, 0.0
        for row, task in enumerate(self.plan.tasks):
            needed = [mask[row].nonzero()[0].max(initial=-1) for mask in missing.values()]
            self._vet(task, int(max(needed)) + 1)
        report(0, 0.0)
        for records in self._runner.run(self.plan.jobs(missing, self._starts.episode)):
            if records:
                self.store.add(records, self._command)
                done += len(records)
                spent += sum(work(record.job.setting) for record in records)
            report(done, min((spent + self._runner.underway) / whole, 0.99))
        report(done, 1.0)

    def _vet(self, task: str, count: int) -> None:
        if self._starts.extend(self._runner.crew, task, count):
            self.store.put_fact("starts", self._starts.kept)


@contextlib.contextmanager
def open_session(options: GridOptions, loaded: Backend | None = None) -> Iterator[Session]:
    pairing = pair(load_policy(options, loaded), options)
    plan = Plan.make(options, pairing.policy.spec, pairing.env.spec)
    protocol = protocol_of(pairing, options.seed)
    folder = Path(options.out or default_folder(options.model, pairing.env.name, protocol))
    _announce(options, pairing, plan.cells)
    with _site(options, pairing, loaded) as site, open_store(folder.expanduser()) as store:
        store.require_protocol(protocol)
        yield Session(options, pairing, plan, store, site)


def _site(
    options: GridOptions, pairing: Pairing, loaded: Backend | None
) -> contextlib.AbstractContextManager[Site]:
    if not options.ray:
        return this_machine(pairing)
    from vlatune.sweep.cluster import ray_cluster

    kind = str(pairing.policy.device).partition(":")[0]  # each replica sees only its own GPU
    there = options.model_copy(update={"device": kind, "dtype": dtype_name(pairing.policy.dtype)})
    return ray_cluster(options.ray, pairing, functools.partial(load_policy, there, loaded))


def _announce(options: GridOptions, pairing: Pairing, cells: Sequence[Setting]) -> None:
    """Say which values are in force, and where each came from."""
    policy, env, spec = pairing.policy, pairing.env, pairing.policy.spec
    log.info(
        "%s on %s, in %s on %s", options.model, env.name, dtype_name(policy.dtype), policy.device
    )
    for knob, value in {"H": spec.horizon, "s": spec.s, "N": spec.N}.items():
        log.info("  the model's own %s is %d, from %s", knob, value, policy.origin(knob))
    for fact in ("protocol", "renderer"):
        if fact in env.identity:
            log.info("  the %s is %s", fact, env.identity[fact])
    recipes = {"s": "the default, H/2 and H", "N": "2 and the default"}
    for knob in ("s", "N", "solver", "noise"):
        values = dict.fromkeys(str(getattr(cell, knob)) for cell in cells)
        source = "given" if knob in options.model_fields_set else recipes.get(knob, "the default")
        log.info("  %s = %s (%s)", knob, ", ".join(values), source)
