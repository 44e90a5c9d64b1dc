"""`vlatune report` on 100,000 episodes: a small real run, its episodes stored many times over."""

import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import vlatune

EPISODES, TIMES = 25, 200  # in each of 20 cells

with tempfile.TemporaryDirectory() as folder:
    vlatune.grid(s=[8, 12, 16, 24], N=range(1, 6), episodes=EPISODES, out=folder, report=False)
    with closing(sqlite3.connect(Path(folder, "run.sqlite"))) as database, database:
        for copy in range(1, TIMES):
            database.execute(
                "INSERT INTO episodes SELECT cell, task, episode + ?, command, success, reward, "
                "steps, replans, tallies, actions, rewards FROM episodes WHERE episode < ?",
                (copy * EPISODES, EPISODES),
            )
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "vlatune", "report", folder], check=True)
    seconds, size = time.perf_counter() - started, Path(folder, "report.html").stat().st_size
    print(f"{seconds:.1f} s, and a page of {size / 1e6:.2f} MB")
