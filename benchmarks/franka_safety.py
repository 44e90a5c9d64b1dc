"""Check the motion that the safety layer allows on franka-reach, or time one of its cycles.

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
        """Return the reckless chunk [B, H, 7] for each state."""
        chunks = np.array([self.lure(state) for state in obs.state])
        return torch.tensor(chunks, dtype=torch.float32)

    def velocity(self, context, x, t):
        """Leave the noise as it is."""
        return torch.zeros_like(x)

    def decode(self, context, x):
        """Return the reckless chunk, with a little noise so that candidates differ."""
        return context + 0.002 * x

    def lure(self, state):
        """Return targets [16, 7] that head for a collision or a joint limit from `state` [21]."""
        joints = state[:7]
        tip = self._body.tip(joints)
        goal = state[14:17] + tip
        ball = state[17:20] + tip
        has_ball = state[20] > 0
        whim = int(abs(goal[2]) * 200)  # an arbitrary number that is constant within an episode
        aim = posture(ball if has_ball else goal * [1, 1, -0.5])
        if whim % 3 == 0:
            aim = joints + np.eye(7)[whim % 7] * (9 if whim % 2 else -9)
        pace = 0.15 / max(np.abs(aim - joints).max(), 1e-6)  # just under the arm's own limit
        return joints + np.minimum(np.arange(1, 17) * pace, 1)[:, None] * (aim - joints)


def faults_of_run(folder):
    """Count a run's episodes that have each kind of fault, according to the dense check."""
    env = vlatune.make_env("franka-reach")
    dense = DenseCheck()
    faults = Counter()
    space = (ROBOT.workspace.low, ROBOT.workspace.high)
    database = sqlite3.connect(Path(folder, "run.sqlite"))
    for task, index, actions in database.execute("SELECT task, episode, actions FROM episodes"):
        env.reset(vlatune.Episode(task, index, 0), ())
        ball = next(([*sphere.center, sphere.radius] for sphere in env.scene.obstacles), None)
        targets = np.frombuffer(actions, "<f4").reshape(-1, 7)
        faults.update(
            dense.faults(env.scene.start, targets, ROBOT.rate_hz, ROBOT.speed, space, ball)
        )
    database.close()
    return dict(faults)


def check(episodes):
    """Print the faults of the shipped and the reckless policy, with the layer on and off."""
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
    """Print the milliseconds from an observation to certified targets, for 16 candidates."""
    env = vlatune.make_env("franka-reach")
    shipped = vlatune.load("franka-reach")
    lure = Reckless().lure
    for name, is_lured, N in (("shipped", False, 4), ("shipped", False, 10), ("lured", True, 4)):
        setting = Setting(8, N, K=16, select="medoid")
        timings = []
        with single_robot_batching(shipped):
            for index in range(episodes // 5 if is_lured else episodes):
                step = env.reset(vlatune.Episode("obstacle", index, 0), ())
                scheduler = Scheduler(
                    setting, shipped.spec, (0, "", index), Hooks(), env.safety_filter
                )
                while not (step.success or step.failure):
                    bait = lure(step.state).astype(np.float32) if is_lured else None
                    start = time.perf_counter()
                    obs = vlatune.Observation(step.state[None])
                    request = build_request(obs, [scheduler.replan(obs.state[0])])
                    chunks = sample_batch(shipped, [request])[0].actions[0]
                    # When lured, all 16 head for the obstacle, so all must be searched.
                    scheduler.receive(chunks - chunks.mean(axis=0) + bait if is_lured else chunks)
                    timings.append(time.perf_counter() - start)
                    step = env.run(scheduler.take(8), ())[-1]
        p50, p99, worst = np.percentile(timings, [50, 99, 100]) * 1000
        print(
            f"{name}, N={N}, {len(timings)} cycles: p50 {p50:.1f}, p99 {p99:.1f}, max {worst:.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["check", "cycle"])
    parser.add_argument("--episodes", type=int, default=334, help="for each task")
    arguments = parser.parse_args()
    benchmark = check if arguments.what == "check" else cycle
    benchmark(arguments.episodes)
