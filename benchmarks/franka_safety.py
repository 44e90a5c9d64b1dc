"""The safety layer on franka-reach: a dense check of what ran, and the time of a cycle.

python benchmarks/franka_safety.py check [--episodes 334]
python benchmarks/franka_safety.py cycle
"""

import argparse
import sqlite3
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from franka_dense import DenseCheck

import vlatune
from vlatune.backends.batching import sample_batch, single_robot_batching
from vlatune.control.requests import build_request
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.envs.reach.planner import posture

ROBOT = vlatune.RobotFile.read("franka-reach")


class Reckless(vlatune.FlowBackend):
    """Steers into the obstacle or the floor; or, from some starts, into a joint's stop."""

    spec = vlatune.PolicySpec(horizon=16, action_dim=7, s=8, N=1, state_dim=21)

    def __init__(self):
        self._body = vlatune.SafetyLayer(ROBOT, ROBOT.home).body

    def encode(self, obs):
        return torch.tensor(
            np.array([self._lure(state) for state in obs.state]), dtype=torch.float32
        )

    def velocity(self, context, x, t):
        return torch.zeros_like(x)

    def decode(self, context, x):
        return context + 0.002 * x

    def _lure(self, state):
        joints, (goal, ball) = state[:7], state[14:20].reshape(2, 3) + self._body.tip(state[:7])
        whim = int(abs(goal[2]) * 200)  # the same throughout an episode
        aim = posture(ball if state[20] else goal * [1, 1, -0.5])
        if whim % 3 == 0:
            aim = joints + np.eye(7)[whim % 7] * (9 if whim % 2 else -9)
        pace = 0.15 / max(np.abs(aim - joints).max(), 1e-6)  # just under the arm's own limit
        return joints + np.minimum(np.arange(1, 17) * pace, 1)[:, None] * (aim - joints)


def faults_of_run(folder):
    """The episodes with each kind of fault, over all cells, by the dense check."""
    env, dense, found = vlatune.make_env("franka-reach"), DenseCheck(), Counter()
    space = ROBOT.workspace.low, ROBOT.workspace.high
    database = sqlite3.connect(Path(folder, "run.sqlite"))
    for task, index, actions in database.execute("SELECT task, episode, actions FROM episodes"):
        env.reset(vlatune.Episode(task, index, 0), ())
        ball = next(([*one.center, one.radius] for one in env.scene.obstacles), None)
        targets = np.frombuffer(actions, "<f4").reshape(-1, 7)
        found.update(
            dense.faults(env.scene.start, targets, ROBOT.rate_hz, ROBOT.speed, space, ball)
        )
    database.close()
    return dict(found)


def check(episodes):
    runs = [
        ("franka-reach", "on"),
        (Reckless(), "on"),
        ("franka-reach", "off"),
        (Reckless(), "off"),
    ]
    for model, safety in runs:
        with tempfile.TemporaryDirectory() as out:
            options = {"s": 8, "N": 2, "episodes": episodes, "safety": safety, "report": False}
            (cell,) = vlatune.grid(model=model, env="franka-reach", out=out, **options).cells
            name = model if isinstance(model, str) else "reckless"
            counts = {key: cell.counts.get(key) for key in ("cycles", "clips", "vetoes", "stops")}
            print(f"{name}, layer {safety}, {cell.episodes} episodes: {counts}")
            print(f"  faults: {faults_of_run(out) or 'none'}", flush=True)


def cycle(episodes):
    """From an observation to certified targets, for 16 candidates, as on the arm."""
    env, shipped = vlatune.make_env("franka-reach"), vlatune.load("franka-reach")
    for name, is_lured, N in (("shipped", False, 4), ("shipped", False, 10), ("lured", True, 4)):
        setting, timings, lure = Setting(8, N, K=16, select="medoid"), [], Reckless()._lure
        with single_robot_batching(shipped):
            for index in range(episodes // 5 if is_lured else episodes):
                step = env.reset(vlatune.Episode("obstacle", index, 0), ())
                scheduler = Scheduler(
                    setting, shipped.spec, (0, "", index), Hooks(), env.safety_filter
                )
                while not (step.success or step.failure):
                    bait = lure(step.state).astype(np.float32) if is_lured else None
                    start, obs = time.perf_counter(), vlatune.Observation(step.state[None])
                    request = build_request(obs, [scheduler.replan(obs.state[0])])
                    chunks = sample_batch(shipped, [request])[0].actions[0]
                    # Lured, all 16 head for the obstacle, and so all must be searched.
                    scheduler.receive(chunks - chunks.mean(axis=0) + bait if is_lured else chunks)
                    timings.append(time.perf_counter() - start)
                    step = env.run(scheduler.take(8), ())[-1]
        p50, p99, most = np.percentile(timings, [50, 99, 100]) * 1000
        print(f"{name}, N={N}, {len(timings)} cycles: p50 {p50:.1f}, p99 {p99:.1f}, max {most:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["check", "cycle"])
    parser.add_argument("--episodes", type=int, default=334, help="for each task")
    asked = parser.parse_args()
    {"check": check, "cycle": cycle}[asked.what](asked.episodes)
