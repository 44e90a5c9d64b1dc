"""Results stay the same, and no process stays behind, whatever happens to a sweep."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    COMMAND,
    LINE,
    count_episodes,
    own,
    run_cli,
    run_grid,
    stored_episodes,
    wait_for,
)
from own_policies import Gaussian

import vlatune
from vlatune.backends.batching import open_batcher
from vlatune.control.requests import InferenceRequest
from vlatune.flow.solvers import SolverConfig

SWEEP = {"s": "6,24", "N": "2,5", "episodes": 60}
LINE_SWEEP = {"model": own("Gaussian"), "env": LINE, "s": 2, "N": 2}


def as_arguments(options):
    return [str(part) for key, value in options.items() for part in (f"--{key}", value)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return stored_episodes(run_grid(**SWEEP, workers=1, out=tmp_path_factory.mktemp("a")).run)


@pytest.fixture
def start():
    """Starts `vlatune grid --out run` in the background."""
    started = []

    def start(options, **variables):
        command = [*COMMAND, "grid", "--out", "run", "--no-report", *as_arguments(options)]
        process = psutil.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | variables
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.wait()
        process.stderr.close()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("workers", [2, 5])
def test_any_number_of_workers_gives_the_same_bits(undisturbed, workers):
    assert stored_episodes(run_grid(**SWEEP, workers=workers).run) == undisturbed
    assert not psutil.Process().children()


def test_an_episode_does_not_depend_on_the_rest_of_the_grid(undisturbed):
    alone = stored_episodes(run_grid(s=6, N=5, episodes=1).run)
    assert len(alone) == 1
    assert alone[0] in undisturbed


@pytest.mark.unit
def test_threads_do_not_share_what_a_policy_keeps_on_self():
    both_have_encoded = threading.Barrier(2, timeout=120)

    class Stashing(Gaussian):
        def encode(self, obs):
            self.state = torch.tensor(obs.state)[:, None]
            both_have_encoded.wait()
            return super().encode(obs)

        def decode(self, context, x):
            return 0 * x + self.state

    def first_action(state):
        obs = vlatune.Observation([[state]])
        request = InferenceRequest(SolverConfig(1, "euler"), obs, np.zeros((1, 1, 4, 1), "f4"))
        (chunks,) = batcher.answer([request])
        return chunks[0, 0, 0, 0]

    with open_batcher(Stashing()) as batcher, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(first_action, [1, 2])) == [1, 2]


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)]
)
def test_a_stopped_sweep_resumes_to_the_same_bits(start, undisturbed, signal_number, status):
    driver = start({**SWEEP, "workers": 2})
    wait_for(lambda: count_episodes("run"))
    workers = driver.children(recursive=True)
    driver.send_signal(signal_number)
    assert "Traceback" not in driver.communicate()[1]
    assert driver.returncode == status
    assert len(workers) == 2
    wait_for(lambda: all(map(is_gone, workers)))
    assert 0 < len(stored_episodes("run")) < len(undisturbed)
    assert stored_episodes(run_grid(**SWEEP, out="run").run) == undisturbed


def test_a_killed_push_t_worker_changes_nothing(start, undisturbed):
    driver = start({**SWEEP, "workers": 1})
    wait_for(lambda: count_episodes("run"))
    driver.children()[0].kill()
    assert "Its episodes start again" in driver.communicate()[1]
    assert driver.returncode == 0
    assert stored_episodes("run") == undisturbed


@pytest.mark.parametrize("fault", ["die", "hang", "raise"])
def test_a_lost_episode_is_run_again(fault, monkeypatch):
    expected = stored_episodes(run_grid(**LINE_SWEEP, out="clean").run)
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setenv("FAULT_MARK", "mark")
    assert stored_episodes(run_grid(**LINE_SWEEP, out="run").run) == expected
    assert not psutil.pid_exists(int(Path("mark").read_text()))


def test_a_simulator_that_keeps_crashing_under_many_lanes_still_finishes():
    options = LINE_SWEEP | {"episodes": 45, "workers": 1}
    flaky = run_grid(**options | {"env": LINE.replace(":Line", ":Flaky")})
    assert stored_episodes(flaky.run) == stored_episodes(run_grid(**options).run)


def test_an_episode_that_always_crashes_stops_the_run_and_is_not_a_failure():
    fault = {"FAULT": "raise", "FAULT_MARK": "mark", "FAULT_ALWAYS": "1"}
    done = run_cli("grid", "--out", "run", "--workers", 1, *as_arguments(LINE_SWEEP), **fault)
    assert done.returncode == 1
    assert "Episode 5 of near at s=2 N=2 could not finish in 5 attempts" in done.stderr
    assert "the renderer broke" in done.stderr
    assert [row[2] for row in stored_episodes("run")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("fault", ["hang", *["spin"] * psutil.LINUX])
def test_a_stuck_worker_dies_with_a_killed_driver(start, fault):
    driver = start(LINE_SWEEP, FAULT=fault, FAULT_MARK="mark")
    wait_for(Path("mark").exists)
    workers = driver.children(recursive=True)
    driver.kill()
    assert workers
    wait_for(lambda: all(map(is_gone, workers)))


def test_nan_actions_stop_the_run_with_the_cause():
    done = run_cli("grid", "--out", "run", *as_arguments(LINE_SWEEP | {"model": own("NanLater")}))
    assert done.returncode == 1
    assert "NaN or infinite actions at N=2 with euler" in done.stderr
    assert "Traceback" not in done.stderr
    assert all(b"\xc0\x7f" not in row[7] and row[1] == "near" for row in stored_episodes("run"))
