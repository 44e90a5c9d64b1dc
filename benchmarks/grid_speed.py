"""Time `vlatune grid` as a whole command: beside a plain loop, and at ten times the episodes.

Usage: python benchmarks/grid_speed.py [EPISODES]     (default 500; about 20 minutes on 2 cores)
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
VLATUNE = [sys.executable, "-m", "vlatune"]
MODELS = {"shipped policy": "pusht", "own policy": f"{HERE / 'own_policy.py'}:Policy"}


def timed(command):
    """Seconds, and the peak resident megabytes of the process and its children together."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in [parent, *parent.children()]))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=0.5)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, peak / 1e6


def sweep(model, episodes):
    with tempfile.TemporaryDirectory() as out:
        options = ["--s", "2,24", "--N", "2,10", "--episodes", str(episodes), "--out", out]
        return timed([*VLATUNE, "grid", "--model", model, *options])


def main(episodes):
    help_s = statistics.median(timed([*VLATUNE, "--help"])[0] for _ in range(9))
    print(f"--help: {help_s:.2f} s", flush=True)
    for name, model in MODELS.items():
        ours, megabytes = sweep(model, episodes)
        plain, _ = timed([sys.executable, HERE / "plain_loop.py", model, str(episodes)])
        print(
            f"{name}: grid {ours:.1f} s and {megabytes:.0f} MB, plain loop {plain:.1f} s, "
            f"{plain / ours:.1f} times faster",
            flush=True,
        )
    seconds, megabytes = sweep("pusht", 10 * episodes)
    print(f"shipped policy, ten times the episodes: {seconds:.1f} s and {megabytes:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
