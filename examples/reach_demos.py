"""Write demonstrations for franka-reach: the planner's paths, and recoveries from beside them.

python examples/reach_demos.py demos.npz
"""

import argparse

import numpy as np

from vlatune.envs.reach.planner import plan
from vlatune.envs.reach.scene import draw_scene
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import franka_limits
from vlatune.robot.franka.state import reach_state
from vlatune.robot.motion import Motion

RESTING_TICKS = 3  # at the goal, at the end of each demonstration


def perturbed_starts(scene, limits, generator):
    """Return three motions near the scene's path: two anywhere along it, and one near its end."""
    steps = np.diff(scene.path, axis=0, prepend=[scene.start])
    ticks = list(generator.integers(len(steps), size=2))
    ticks.append(-generator.integers(1, 5))
    starts = []
    for tick in ticks:
        target = scene.path[tick] + generator.normal(0, generator.uniform(0.01, 0.06), 7)
        step = steps[tick] * generator.choice([0, 0.5, 1, 1]) + generator.normal(0, 0.004, 7)
        starts.append(Motion(target, step.clip(-limits.max_step, limits.max_step)))
    return starts


def demonstrations(robot, task, generator):
    """Draw one scene, and yield (states [n, 21], targets [n, 7]) for each start in it."""
    scene = draw_scene(robot, task, generator)
    limits = franka_limits(robot)
    body = CollisionModel(robot, scene.obstacles)
    for start in [Motion.at_rest(scene.start), *perturbed_starts(scene, limits, generator)]:
        if body.clearances(start.target[None])[0] <= robot.clearance:
            continue
        path = plan(body, limits, start, scene.goal)
        if path is None:
            continue
        path = np.vstack([start.target, path, np.tile(path[-1], (RESTING_TICKS, 1))])
        steps = np.vstack([start.step, np.diff(path, axis=0)])
        motions = map(Motion, path[:-1], steps)
        states = [reach_state(body, motion, scene.goal, scene.obstacles) for motion in motions]
        yield states, path[1:]


def main():
    """Write the demonstrations as an .npz file that `vlatune train` reads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--scenes", type=int, default=4500)
    arguments = parser.parse_args()
    robot = RobotFile.read("franka-reach")
    generator = np.random.default_rng(0)
    tasks = np.resize(["free", "obstacle", "obstacle"], arguments.scenes)
    demos = [demo for task in tasks for demo in demonstrations(robot, task, generator)]
    states, actions = zip(*demos, strict=True)
    ends = np.cumsum([len(episode) for episode in states])
    np.savez(
        arguments.out,
        state=np.concatenate(states),
        action=np.concatenate(actions),
        episode_ends=ends,
    )


if __name__ == "__main__":
    main()
