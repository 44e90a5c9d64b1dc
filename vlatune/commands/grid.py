"""A grid: every cell plays the same episodes."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from vlatune.backends.base import Backend
from vlatune.control.setting import Setting
from vlatune.runs.comparison import RunComparison
from vlatune.runs.results import GridResult, RunResults
from vlatune.stats.interaction import describe_interaction, interaction
from vlatune.sweep.options import GridOptions
from vlatune.sweep.plan import Plan
from vlatune.sweep.session import Progress, open_session
from vlatune.sweep.setup import load_setup

log = logging.getLogger("vlatune")


def run_grid(
    options: GridOptions, loaded: Backend | None, progress: Callable[[Progress], None]
) -> GridResult:
    setup = load_setup(options, loaded)
    plan = Plan.make(options, setup.policy, setup.env)
    with open_session(options, setup, plan, plan.size, loaded) as session:
        cells = session.measured(plan.cells)
        missing = session.ask_for(dict.fromkeys(cells, np.arange(plan.episodes)))
        counts = {cell: int(mask.sum()) for cell, mask in missing.items()}
        if stored := plan.size - sum(counts.values()):
            log.info("%s of %s episodes are already stored", f"{stored:,}", f"{plan.size:,}")
        if stored < plan.size:
            session.log_eta(counts)
            session.play(
                missing, lambda done, part: progress(Progress(stored + done, plan.size, part))
            )
        result = _result(RunResults(session.store, plan.tasks, plan.episodes), cells)
        if result.interaction:
            session.store.put_fact("interaction", vars(result.interaction))
        return result


def _result(run_results: RunResults, cells: Sequence[Setting]) -> GridResult:
    """The table is this command's. The recommendation is the report's, from the whole folder."""
    results = tuple(map(run_results.summary, cells))
    found = interaction(*run_results.paired(cells))
    run = RunComparison(run_results.store)
    lines = [describe_interaction(found, results[0].episodes)] if found else []
    if run.unfinished_note:
        lines.append(run.unfinished_note)
    if sum(one.episodes for one in run.results.values()) > sum(one.episodes for one in results):
        lines.append("With the other episodes in this folder:")
    lines += [delay_group.recommendation for delay_group in run.delay_groups]
    protocol = run_results.store.fact("protocol")
    return GridResult(
        run_results.store.folder,
        results,
        found,
        "\n".join(lines),
        protocol,
        run_results.about.engine,
    )
