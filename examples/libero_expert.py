"""Demonstrations on LIBERO's object suite, from a scripted expert that knows the true poses.

    python examples/libero_expert.py demos.npz

It runs under the groot protocol, whose starts are random, so the 50 stored starts that a sweep
uses are never trained on.
"""

import argparse
import multiprocessing
from contextlib import closing

import numpy as np

import vlatune

CAMERA = "wrist_image"
METRES_AN_ACTION = 0.05  # the controller's goal moves this far for an action of 1
CRUISE_HEIGHT, DROP_HEIGHT = 0.28, 0.2
OPEN, SHUT = -1.0, 1.0
STEP_LIMIT = 250


def expert(world):
    """Yield the actions that put the task's object in the basket."""
    ((_, item, _),) = world.parsed_problem["goal_state"]
    data, site_id = world.sim.data, world.robots[0].eef_site_id
    hand, turn = data.site_xpos[site_id], data.site_xmat[site_id].reshape(3, 3)
    held, basket = (data.body_xpos[world.obj_body_id[name]] for name in (item, "basket_1"))
    down = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1.0]])

    def toward(goal, gripper):
        move = (goal - hand) / METRES_AN_ACTION * 0.8
        tilt = 0.5 * np.cross(turn.T, down.T).sum(axis=0)
        return np.array([*move / max(np.abs(move).max() / 0.9, 1), *tilt, gripper])

    def gap(goal):
        return np.linalg.norm((goal - hand)[:2])

    def grip():
        height = max(top(world, item) - 0.035, 0.012)
        back = 0.015 * (height < 0.02)  # low down, the hand would land on a tall neighbour
        return np.array([held[0] - back, held[1], height])

    while np.linalg.norm(grip() - hand) > 0.008:  # down a funnel, so that the fingers clear it
        yield toward(grip() + np.array([0, 0, min(4 * max(gap(grip()) - 0.008, 0), 0.12)]), OPEN)
    here = hand.copy()
    for _ in range(10):
        yield toward(here, SHUT)
    while hand[2] < CRUISE_HEIGHT - 0.08:
        yield toward(np.array([*here[:2], CRUISE_HEIGHT]), SHUT)
    while gap(basket) > 0.02:
        yield toward(np.array([*basket[:2], CRUISE_HEIGHT]), SHUT)
    while hand[2] > DROP_HEIGHT + 0.02:
        yield toward(np.array([*basket[:2], DROP_HEIGHT]), SHUT)
    while True:
        yield toward(np.array([*basket[:2], DROP_HEIGHT]), OPEN)


def top(world, item):
    """The height of the item's highest collision box."""
    model, data = world.sim.model, world.sim.data
    boxes = [model.geom_name2id(name) for name in world.objects_dict[item].contact_geoms]
    return max(
        data.geom_xpos[box, 2] + np.abs(data.geom_xmat[box, 6:]) @ model.geom_size[box]
        for box in boxes
    )


def demonstrate(env, episode, stride):
    """One episode, or None if it fails. The arm is jostled, so that the data show recoveries."""
    generator = np.random.default_rng([episode.start, *episode.task.encode()])
    now = env.reset(episode, ())
    prompt, states, actions, frames = now.prompt, [], [], {}
    for _ in range(10):  # the objects are dropped into place
        now = env.step(np.array([0, 0, 0, 0, 0, 0, OPEN]), ())
    jostle = np.zeros(7)
    for step, action in zip(range(STEP_LIMIT), expert(env.scene.env), strict=False):
        states.append(now.state)
        actions.append(action)
        if now.images:
            frames[step] = now.images[CAMERA]
        jostle[:6] = 0.7 * jostle[:6] + generator.normal(0, [0.07] * 3 + [0.01] * 3)
        now = env.step(action + jostle, [CAMERA] * ((step + episode.index) % stride == 0))
        if now.success:
            return prompt, states, actions, frames
    return None


def demonstrate_task(task, episodes, stride):
    with closing(vlatune.make_env("libero:object", protocol="groot")) as env:
        name = env.spec.tasks[task]
        demos = [demonstrate(env, vlatune.Episode(name, k, 1), stride) for k in range(episodes)]
    solved = [demo for demo in demos if demo]
    print(f"{name}: {len(solved)} of {episodes} solved", flush=True)
    return solved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--episodes", type=int, default=25, help="for each task")
    parser.add_argument("--stride", type=int, default=5, help="steps between frames")
    parser.add_argument("--tasks", type=int, nargs="+", default=range(10))
    asked = parser.parse_args()
    with multiprocessing.Pool() as pool:
        jobs = [(task, asked.episodes, asked.stride) for task in asked.tasks]
        demos = [demo for task in pool.starmap(demonstrate_task, jobs, 1) for demo in task]
    prompts, states, actions, frames = zip(*demos, strict=True)
    ends = np.cumsum([len(episode) for episode in states])
    starts = [0, *ends[:-1]]
    np.savez(
        asked.out,
        state=np.concatenate(states),
        action=np.concatenate(actions),
        episode_ends=ends,
        prompt=prompts,
        frame_steps=[at + step for at, seen in zip(starts, frames, strict=True) for step in seen],
        **{CAMERA: np.array([frame for seen in frames for frame in seen.values()])},
    )


if __name__ == "__main__":
    main()
