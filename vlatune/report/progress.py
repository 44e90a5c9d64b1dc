"""A progress bar with the time left, on standard error."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LOG_LINES = 10


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yield `show(fraction done, status)`. A log gets a line now and then in place of a bar."""
    console = Console(stderr=True, highlight=False)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, refresh_per_second=5, transient=True)
    task = bar.add_task("", total=1.0)
    started = logged = math.inf

    def show(fraction: float, status: str) -> None:
        nonlocal started, logged
        now = time.monotonic()
        if started == math.inf:
            started = logged = now
            if console.is_terminal:
                bar.start()
        elif 0 < fraction < 1:
            status += f", {timedelta(seconds=math.ceil((now - started) * (1 / fraction - 1)))} left"
        bar.update(task, completed=fraction, description=status)
        if not console.is_terminal and (fraction == 1 or now > logged + SECONDS_BETWEEN_LOG_LINES):
            console.out(f"{fraction:.0%}: {status}")
            logged = now

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
