"""What the commands do, from Python. The options are a command's, and override those in `file`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vlatune.backends.base import Backend
from vlatune.commands.grid import run_grid
from vlatune.commands.spread import SpreadResult, run_spread
from vlatune.commands.tune import TuneResult, run_tune
from vlatune.envs.base import Environment
from vlatune.errors import InputError
from vlatune.runs.results import GridResult
from vlatune.sweep.options import GridOptions, RunOptions, SpreadOptions, TuneOptions
from vlatune.sweep.session import Progress

File = str | os.PathLike[str]
Model = File | Backend | None  # a name, or a policy that is already loaded
Options = TypeVar("Options", bound=RunOptions)

log = logging.getLogger("vlatune")


def _quietly(*_: Any) -> None:
    pass


def grid(
    file: File | None = None,
    *,
    model: Model = None,
    progress: Callable[[Progress], None] = _quietly,
    **options: Any,
) -> GridResult:
    """Sweep the knobs in closed loop, and write the run's report."""
    asked, loaded = _gather(GridOptions, file, model, options)
    result = run_grid(asked, loaded, progress)
    if asked.report:
        refresh_report(result.run)
    return result


def tune(
    file: File | None = None,
    *,
    model: Model = None,
    progress: Callable[[Progress], None] = _quietly,
    **options: Any,
) -> TuneResult:
    """Find the best setting within a budget of episodes, and write its profile and report."""
    asked, loaded = _gather(TuneOptions, file, model, options)
    result = run_tune(asked, loaded, progress)
    if asked.report:
        refresh_report(result.run)
    return result


def spread(
    *, model: Model = None, progress: Callable[[int, int], None] = _quietly, **options: Any
) -> SpreadResult:
    """Measure how the sampled chunks scatter at each depth, and draw their fans."""
    result, fans = run_spread(*_gather(SpreadOptions, None, model, options), progress)
    from vlatune.report.fans import save_spread  # matplotlib is slow to import

    save_spread(result, fans)
    return result


def refresh_report(run: Path) -> None:
    """The episodes are stored by now, so a report that cannot be written is no reason to fail."""
    from vlatune.report.page import write_report

    try:
        log.info("Report: %s", write_report([run])["report"])
    except InputError as error:
        log.warning("%s `vlatune report` tries again.", error)


def _gather(
    kind: type[Options], file: File | None, model: Model, options: dict[str, Any]
) -> tuple[Options, Backend | None]:
    if isinstance(options.get("env"), type | Environment):
        raise InputError('Workers import the environment themselves. Give env="file.py:Name".')
    if isinstance(model, Backend):
        return kind.gather(file, {**options, "model": type(model).__name__}), model
    return kind.gather(file, {**options, "model": model}), None
