"""Every command from start to exit, on a usual input and on one ten times the size.

python benchmarks/commands.py [COMMAND...]
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time

import numpy as np

# A name, the arguments, and the usual size.
CASES = [
    ("grid", "grid --episodes {n} --out run{n}", 100),
    ("resume", "grid --episodes {n} --out run{n} --no-report", 100),
    ("report", "report run{n}", 100),
    ("video", "video run1000 --limit {n}", 2),
    ("tune", "tune --budget {n} --out tune{n}", 600),
    ("spread", "spread --observations {n} --out spread{n}", 128),
    ("spread on data", "spread --data {n}.npz --out data{n}", 250_000),
    ("train", "train --data {n}.npz --steps 100 --out policy{n}", 250_000),
    ("check", "check", None),
    ("bench", "bench", None),
    ("export", "export --out exported", None),
    ("serve", "serve --port 0 --groot-port 0 --json", None),
    ("help", "grid --help", None),
]


def seconds(arguments):
    """Until it exits; or, for a server, until it is ready."""
    start, command = time.perf_counter(), [sys.executable, "-m", "vlatune", *shlex.split(arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if is_server := arguments.startswith("serve"):
            process.stdout.readline()
        else:
            process.communicate()
        elapsed = time.perf_counter() - start
        process.terminate()
    assert is_server or process.returncode == 0, arguments
    return f"{elapsed:.1f} s"


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for steps in (250_000, 2_500_000):
        state = np.random.default_rng(0).uniform(0, 500, (steps, 5)).astype("f4")
        ends = np.arange(100, steps + 1, 100)
        np.savez(str(steps), state=state, action=state[:, :2] + 5, episode_ends=ends)
    for name, arguments, size in CASES:
        if name in sys.argv[1:] or not sys.argv[1:]:
            sizes = (size, 10 * size) if size else [None]
            print(
                name, size, *(seconds(arguments.format(n=n)) for n in sizes), sep=" | ", flush=True
            )
