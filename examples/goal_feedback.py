"""Goal feedback for franka-reach: vlatune grid --model franka-reach --correct THIS_FILE:pull"""

import numpy as np

import vlatune

ROBOT = vlatune.RobotFile.read("franka-reach")
BODY = vlatune.SafetyLayer(ROBOT, ROBOT.home).body
NEAR, TICKS = 0.08, 2  # metres within which it acts, and over how many ticks


def pull(candidates, state):
    """Near the goal, shift each chunk [K, H, 7] so that it gets there sooner."""
    joints, gap = state[:7], state[14:17]
    if np.linalg.norm(gap) > NEAR:
        return candidates
    shift = np.linalg.lstsq(BODY.jacobian(joints), np.append(gap, np.zeros(3)))[0]
    ramp = np.minimum(np.arange(1, candidates.shape[1] + 1) / TICKS, 1)[:, None]
    return candidates + ramp * (joints + shift - candidates)
