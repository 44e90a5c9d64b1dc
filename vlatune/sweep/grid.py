"""A grid: every cell plays the same episodes."""

import logging
from collections.abc import Callable

import numpy as np

from vlatune.backends.base import Backend
from vlatune.sweep.options import GridOptions
from vlatune.sweep.pairing import pair
from vlatune.sweep.plan import Plan
from vlatune.sweep.results import GridResult, Ledger
from vlatune.sweep.session import Progress, open_session

log = logging.getLogger("vlatune")


def run_grid(
    options: GridOptions, loaded: Backend | None, progress: Callable[[Progress], None]
) -> GridResult:
    pairing = pair(options, loaded)
    plan = Plan.make(options, pairing.policy, pairing.env)
    with open_session(options, pairing, plan, plan.size, loaded) as session:
        cells = session.measured(plan.cells)
        everything = np.ones((len(plan.tasks), plan.episodes), bool)
        missing = session.lacking(dict.fromkeys(cells, everything))
        counts = {cell: int(mask.sum()) for cell, mask in missing.items()}
        if stored := plan.size - sum(counts.values()):
            log.info("%s of %s episodes are already stored", f"{stored:,}", f"{plan.size:,}")
        if stored < plan.size:
            session.announce(counts)
            session.play(
                missing, lambda done, part: progress(Progress(stored + done, plan.size, part))
            )
        result = Ledger(session.store, plan.tasks, plan.episodes).grid(cells)
        if result.interaction:
            session.store.put_fact("interaction", vars(result.interaction))
        return result
