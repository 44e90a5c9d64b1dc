"""A grid from start to end: check, resume, measure, run, summarise."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from vlatune.backends.base import Backend
from vlatune.backends.placement import dtype_name
from vlatune.control.scheduler import Setting
from vlatune.envs.base import NamedEnv
from vlatune.spec import Array
from vlatune.sweep.batching import Batcher, batching, is_exact
from vlatune.sweep.options import GridOptions
from vlatune.sweep.pairing import load_policy, pair
from vlatune.sweep.plan import Plan
from vlatune.sweep.probe import measure, probe_observations
from vlatune.sweep.protocol import default_folder, protocol_of, versions
from vlatune.sweep.results import GridResult, summarise
from vlatune.sweep.rollout import work
from vlatune.sweep.runner import Runner
from vlatune.sweep.store import Store, open_store

MAX_POLICY_THREADS = 8  # past this they mostly wait for the GIL

log = logging.getLogger("vlatune")


class Progress(NamedTuple):
    done: int  # episodes, counting those stored earlier
    total: int
    fraction: float  # of this command's work, weighing each episode by its network calls


def grid(
    file: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | Backend | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> GridResult:
    """Sweep (s, N, solver, noise) in closed loop, as `vlatune grid` does.

    The options are the keys of a grid file, and override those in `file`. `model` may also be a
    policy that is already loaded.
    """
    name = type(model).__name__ if isinstance(model, Backend) else model
    asked = GridOptions.gather(file, {**options, "model": name})
    return run_grid(asked, model if isinstance(model, Backend) else None, progress)


def run_grid(
    options: GridOptions,
    policy: Backend | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> GridResult:
    pairing = pair(load_policy(options, policy), options)
    policy, env = pairing.policy, pairing.env
    plan = Plan.make(options, policy.spec, env.spec)
    protocol = protocol_of(pairing, options.seed)
    folder = Path(options.out or default_folder(options.model, env.name, protocol)).expanduser()

    with open_store(folder) as store, batching(policy) as batcher:
        store.require_protocol(protocol)
        missing = {c: ~store.outcomes(c, plan.tasks, plan.episodes).stored for c in plan.cells}
        to_run = sum(int(mask.sum()) for mask in missing.values())
        workers = min(options.workers or _default_workers(policy, env, batcher, to_run), to_run)
        _announce(options, policy, env, plan)
        log.info(
            "%s episodes to run on %d worker%s, %s already in %s",
            *(f"{to_run:,}", workers, "s" * (workers != 1), f"{plan.size - to_run:,}", folder),
        )
        with Runner(pairing.brief(batcher.size), env.spec, batcher, workers) as runner:
            obs = probe_observations(store, policy, runner, plan.tasks[0], plan.seed)
            if to_run:
                measure(store, policy, obs, plan.cells)  # the workers are idle
                command = store.log_command({"options": options.model_dump(), **versions()})
                _run_missing(store, runner, plan, missing, command, progress)
        return summarise(store, plan)


def _run_missing(
    store: Store,
    runner: Runner,
    plan: Plan,
    missing: Mapping[Setting, Array],
    command: int,
    progress: Callable[[Progress], None] | None,
) -> None:
    whole = sum(work(cell) * int(mask.sum()) for cell, mask in missing.items())
    done, spent = plan.size - sum(int(mask.sum()) for mask in missing.values()), 0.0
    report = progress or (lambda _: None)
    report(Progress(done, plan.size, 0.0))
    for records in runner.run(plan.jobs(missing)):
        if records:
            store.add(records, command)
            done += len(records)
            spent += sum(work(record.job.setting) for record in records)
        fraction = 1.0 if done == plan.size else min((spent + runner.underway) / whole, 0.99)
        report(Progress(done, plan.size, fraction))


def _default_workers(policy: Backend, env: NamedEnv, batcher: Batcher, episodes: int) -> int:
    """One a core, but no more than memory holds or there are batches to fill."""
    affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    if is_exact(policy) and env.spec.lanes > 1:
        cores = min(cores, MAX_POLICY_THREADS)
    room = max(int(psutil.virtual_memory().available / 1e9 / env.spec.worker_gb), 1)
    return min(cores, room, -(-episodes // min(env.spec.lanes, batcher.size)))


def _announce(options: GridOptions, policy: Backend, env: NamedEnv, plan: Plan) -> None:
    """Say which values are in force, and where each came from."""
    spec = policy.spec
    log.info(
        "%s on %s, in %s on %s", options.model, env.name, dtype_name(policy.dtype), policy.device
    )
    for knob, value in {"H": spec.horizon, "s": spec.s, "N": spec.N}.items():
        log.info("  the model's own %s is %d, from %s", knob, value, policy.origin(knob))
    if "protocol" in env.identity:
        log.info("  by the %(protocol)s protocol, rendered with %(renderer)s", env.identity)
    recipes = {"s": "the default, H/2 and H", "N": "2 and the default"}
    for knob in ("s", "N", "solver", "noise"):
        values = dict.fromkeys(str(getattr(cell, knob)) for cell in plan.cells)
        source = "given" if knob in options.model_fields_set else recipes.get(knob, "the default")
        log.info("  %s = %s (%s)", knob, ", ".join(values), source)
