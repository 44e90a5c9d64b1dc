"""A grid: every cell plays the same episodes."""

import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from vlatune.backends.base import Backend
from vlatune.sweep.options import GridOptions
from vlatune.sweep.results import GridResult, summarise
from vlatune.sweep.session import Progress, open_session

log = logging.getLogger("vlatune")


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
    with open_session(options, policy) as session:
        plan, report = session.plan, progress or (lambda _: None)
        everything = np.ones((len(plan.tasks), plan.episodes), bool)
        missing = session.lacking(dict.fromkeys(plan.cells, everything))
        counts = {cell: int(mask.sum()) for cell, mask in missing.items()}
        if stored := plan.size - sum(counts.values()):
            log.info("%s of %s episodes are already stored", f"{stored:,}", f"{plan.size:,}")
        with session.staffed(counts):
            if stored < plan.size:
                session.play(
                    missing, lambda done, share: report(Progress(stored + done, plan.size, share))
                )
        return summarise(session.store, plan)
