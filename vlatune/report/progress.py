"""A progress bar with the time left, on standard error."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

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


@contextlib.contextmanager
def episode_bar() -> Iterator[Callable[[tuple[int, int, float]], None]]:
    """Yield a function of a sweep's `Progress`."""
    with progress_bar() as show:
        yield lambda now: show(now[2], f"{now[0]:,}/{now[1]:,} episodes")


@contextlib.contextmanager
def counting_bar(things: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `show(done, total)`."""
    with progress_bar() as show:
        yield lambda done, total: show(done / total, f"{done:,}/{total:,} {things}")


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Yield `show(text)`. A log gets a line now and then, if the text has changed."""
    console = Console(stderr=True, highlight=False)
    live = Live(console=console, auto_refresh=False, transient=True)
    logged, last = time.monotonic(), ""

    def show(text: str) -> None:
        nonlocal logged, last
        if console.is_terminal:
            live.start()
            live.update(Text(text), refresh=True)
        elif text != last and time.monotonic() > logged + SECONDS_BETWEEN_LOG_LINES:
            console.out(text)
            logged, last = time.monotonic(), text

    try:
        yield show
    finally:
        live.stop()
