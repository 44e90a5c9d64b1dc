"""The planner's paths for franka-reach, with recoveries from off them.

python examples/reach_demos.py demos.npz
"""

import argparse

import numpy as np

from vlatune.envs.reach.env import draw_scene
from vlatune.envs.reach.planner import plan
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import JointLimits
from vlatune.robot.paths import Motion
from vlatune.robot.state import reach_state

RESTING_TICKS = 3


def demonstrations(robot, task, generator):
    """(states, targets) for one scene: the whole path, then others that join it from astray."""
    scene, limits = draw_scene(robot, task, generator), JointLimits.of(robot)
    body, steps = (
        CollisionModel(robot, scene.obstacles),
        np.diff(scene.path, axis=0, prepend=[scene.start]),
    )
    starts = [Motion(scene.start, np.zeros(7))]
    for tick in (*generator.integers(len(steps), size=2), -generator.integers(1, 5)):
        astray = scene.path[tick] + generator.normal(0, generator.uniform(0.01, 0.06), 7)
        step = steps[tick] * generator.choice([0, 0.5, 1, 1]) + generator.normal(0, 0.004, 7)
        starts.append(Motion(astray, step.clip(-limits.step, limits.step)))
    for start in starts:
        is_safe = body.clearances(start.target[None])[0] > robot.clearance
        if is_safe and (path := plan(body, limits, start, scene.goal)) is not None:
            path = np.vstack([start.target, path, *[path[-1]] * RESTING_TICKS])
            motions = map(Motion, path[:-1], [start.step, *np.diff(path, axis=0)])
            yield [reach_state(body, now, scene.goal, scene.obstacles) for now in motions], path[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--scenes", type=int, default=4500)
    asked = parser.parse_args()
    robot, generator = RobotFile.read("franka-reach"), np.random.default_rng(0)
    tasks = np.resize(["free", "obstacle", "obstacle"], asked.scenes)
    demos = [demo for task in tasks for demo in demonstrations(robot, task, generator)]
    states, actions = zip(*demos, strict=True)
    ends = np.cumsum([len(episode) for episode in states])
    np.savez(
        asked.out, state=np.concatenate(states), action=np.concatenate(actions), episode_ends=ends
    )


if __name__ == "__main__":
    main()
