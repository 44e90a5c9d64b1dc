"""A grid: every cell plays the same episodes."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from vlatune.backends.base import Backend
from vlatune.control.setting import Setting
from vlatune.runs.comparison import RunComparison
from vlatune.runs.results import GridResult, Ledger
from vlatune.stats.interaction import interaction, interaction_in_words
from vlatune.sweep.options import GridOptions
from vlatune.sweep.plan import Plan
from vlatune.sweep.session import Progress, open_session
from vlatune.sweep.setup import pair

log = logging.getLogger("vlatune")


def run_grid(
    options: GridOptions, loaded: Backend | None, progress: Callable[[Progress], None]
) -> GridResult:
    pairing = pair(options, loaded)
    plan = Plan.make(options, pairing.policy, pairing.env)
    with open_session(options, pairing, plan, plan.size, loaded) as session:
        cells = session.measured(plan.cells)
        missing = session.ask_for(dict.fromkeys(cells, np.arange(plan.episodes)))
        counts = {cell: int(mask.sum()) for cell, mask in missing.items()}
        if stored := plan.size - sum(counts.values()):
            log.info("%s of %s episodes are already stored", f"{stored:,}", f"{plan.size:,}")
        if stored < plan.size:
            session.announce(counts)
            session.play(
                missing, lambda done, part: progress(Progress(stored + done, plan.size, part))
            )
        result = _result(Ledger(session.store, plan.tasks, plan.episodes), cells)
        if result.interaction:
            session.store.put_fact("interaction", vars(result.interaction))
        return result


def _result(ledger: Ledger, cells: Sequence[Setting]) -> GridResult:
    """The table is this command's. The recommendation is the report's, from the whole folder."""
    results = tuple(map(ledger.summary, cells))
    found = interaction(*ledger.paired(cells))
    run = RunComparison(ledger.store)
    lines = [interaction_in_words(found, results[0].episodes)] if found else []
    if run.unfinished_note:
        lines.append(run.unfinished_note)
    if sum(one.episodes for one in run.results.values()) > sum(one.episodes for one in results):
        lines.append("With the other episodes in this folder:")
    lines += [contest.recommendation for contest in run.contests]
    protocol = ledger.store.fact("protocol")
    return GridResult(
        ledger.store.folder, results, found, "\n".join(lines), protocol, ledger.about.engine
    )
