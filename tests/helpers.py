import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

TESTS = Path(__file__).parent
ROOT = TESTS.parent
LINE = f"{TESTS / 'own_env.py'}:Line"
RIGHTMOST = LINE.replace(":Line", ":rightmost")
COMMAND = [sys.executable, "-m", "vlatune"]


def own(name):
    return f"{TESTS / 'own_policies.py'}:{name}"


def run_cli(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | variables
    )


def run_json(*arguments, **variables):
    done = run_cli(*arguments, "--json", **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def stored_episodes(folder):
    """Every stored episode, without the number of the command that ran it."""
    query = (
        "SELECT cell, task, episode, success, reward, steps, replans, actions, rewards "
        "FROM episodes ORDER BY cell, task, episode"
    )
    with contextlib.closing(
        sqlite3.connect(f"file:{folder}/run.sqlite?mode=ro", uri=True)
    ) as database:
        return database.execute(query).fetchall()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def count_episodes(folder):
    try:
        return len(stored_episodes(folder))
    except sqlite3.OperationalError:  # not made yet
        return 0


@contextlib.contextmanager
def serving(*arguments, **variables):
    """`vlatune serve` on free loopback ports. Yields its process and its addresses."""
    command = [*COMMAND, "serve", "--port=0", "--groot-port=0", "--json", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | variables
        )

        def read_log():
            return os.pread(log.fileno(), 10**7, 0).decode()

        try:
            ready = process.stdout.readline()
            assert ready, read_log()
            yield SimpleNamespace(process=process, log=read_log, **json.loads(ready))
        finally:
            if process.poll() is None:
                process.kill()
            process.communicate()
