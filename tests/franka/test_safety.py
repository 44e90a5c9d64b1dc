"""The safety layer, checked on franky-sim's own FR3 and its meshes."""

import mujoco
import numpy as np
import pytest
from franka_dense import DenseCheck, fr3
from franka_safety import Reckless, faults_of_run

import vlatune
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.collision_model import CAPSULES, LEVERS, CollisionModel
from vlatune.robot.franka.limits import franka_limits
from vlatune.robot.franka.surroundings import Obstacle

ROBOT = RobotFile.read("franka-reach")
HOME, SPACE = np.array(ROBOT.home), (ROBOT.workspace.low, ROBOT.workspace.high)


def poses(count):
    limits = franka_limits(ROBOT)
    return np.random.default_rng(0).uniform(limits.low, limits.high, (count, 7))


def test_the_capsules_enclose_the_meshes_in_any_pose():
    body, data = CollisionModel(ROBOT), mujoco.MjData(model := fr3().compile())
    for pose in poses(10):
        data.qpos[:] = *pose, 0.04, 0.04
        mujoco.mj_kinematics(model, data)
        np.testing.assert_allclose(body.tip(pose), data.site("tip").xpos, atol=1e-5)
        meshes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)
        assert len(meshes) >= 9
        for geom in meshes:
            first, count = (
                a[model.geom_dataid[geom]] for a in (model.mesh_vertadr, model.mesh_vertnum)
            )
            points = model.mesh_vert[first : first + count] @ data.geom_xmat[geom].reshape(3, 3).T
            outside = []
            for name in CAPSULES:
                (radius, half, _), placed = body._model.geom(name).size, body._data.geom(name)
                local = (points + data.geom_xpos[geom] - placed.xpos) @ placed.xmat.reshape(3, 3)
                local[:, 2] -= local[:, 2].clip(-half, half)
                outside.append(np.linalg.norm(local, axis=1) - radius)
            assert np.min(outside, axis=0).max() < 1e-4


@pytest.mark.unit
def test_no_part_moves_further_than_the_levers_allow():
    body = CollisionModel(ROBOT)
    for pose in poses(500):
        for turn, lever in zip(np.eye(7) * 1e-3, LEVERS, strict=True):
            assert body.distance_between(pose, pose + turn) <= lever * 1e-3


def test_links_that_are_left_unchecked_never_meet():
    nowhere = {"low": (-2, -2, -2), "high": (2, 2, 2)}
    body = CollisionModel(
        RobotFile.parse(ROBOT.model_dump() | {"floor": -0.99, "workspace": nowhere})
    )
    data, met = mujoco.MjData(model := fr3().compile()), 0
    for pose in poses(20_000):
        data.qpos[:] = *pose, 0.04, 0.04
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        if data.ncon:
            met += 1
            assert body.clearances(pose[None])[0] < 0
    assert met > 50


def test_a_thin_obstacle_between_two_waypoints_is_caught():
    fast = {
        "rate_hz": 5,
        "speed": 0.9,
        "clearance": 0.005,
        "workspace": {"low": (-1, -1, 0), "high": (1, 1, 1)},
    }
    robot, start = (
        RobotFile.parse(ROBOT.model_dump() | fast),
        np.array([-1.5, 0.6, 0, -1.3, 0, 1.9, 0.8]),
    )
    turning = np.tile([2.3, 0, 0, 0, 0, 0, 0], (1, 6, 1))
    free = vlatune.SafetyLayer(robot, start)
    assert free.choose(turning, "joint_velocity") == (0, 6)
    targets = free.advance(9)
    between = free.body.tip((targets[2] + targets[3]) / 2) + np.array([0, 0, 0.06])
    wire = Obstacle(center=between.tolist(), size=(0.002,) * 3)
    layer, dense = vlatune.SafetyLayer(robot, start, [wire]), DenseCheck([(wire.center, wire.size)])
    assert layer.body.clearances(targets).min() > robot.clearance  # every waypoint is clear
    space = robot.workspace.low, robot.workspace.high
    assert dense.faults(start, targets, 5, 0.9, space) == {"collision"}
    assert 0 < layer.choose(turning, "joint_velocity")[1] < 3
    assert not dense.faults(start, layer.advance(9), 5, 0.9, space)


@pytest.mark.parametrize("kind", ["joint_position", "joint_velocity", "droid", "cartesian_delta"])
@pytest.mark.parametrize("seed", range(4))
def test_whatever_it_is_given_and_whenever_it_is_cut_short_the_motion_is_safe(kind, seed):
    generator = np.random.default_rng(seed)
    rate, speed = [(15, 0.25), (5, 0.9), (50, 0.6), (15, 0.9)][seed]
    box = Obstacle(center=(0.55, 0.1, 0.2), size=(0.3, 0.01, 0.4))
    robot = RobotFile.parse(ROBOT.model_dump() | {"rate_hz": rate, "speed": speed, "actions": kind})
    layer, targets = vlatune.SafetyLayer(robot, HOME, [box]), []
    for cycle in range(40):
        if cycle % 5 == 0:
            lure = generator.normal(0, 10.0 ** generator.integers(-1, 2), robot.action_dim)
        shape = generator.integers(1, 6), generator.integers(1, 9), robot.action_dim
        candidates = lure * generator.normal(1, 0.3, shape)
        candidates[generator.random(shape) < 0.005] = generator.choice([np.nan, np.inf, 1e30])
        layer.choose(candidates)
        targets.append(layer.advance(generator.integers(1, 10)))
    layer.stop()
    targets = np.concatenate([*targets, layer.advance(rate)])
    assert np.ptp(targets, axis=0).max() > 0.3
    assert np.array_equal(targets[-1], targets[-2])
    assert not DenseCheck([(box.center, box.size)]).faults(HOME, targets, rate, speed, SPACE)


@pytest.mark.unit
def test_the_order_is_a_safe_candidate_then_a_prefix_then_a_stop():
    def turning(*speeds):
        return np.array([[[speed, 0, 0, 0, 0, 0, 0]] * 16 for speed in speeds], float)

    layer = vlatune.SafetyLayer(ROBOT, HOME, [Obstacle(center=(0.55, 0, 0.25), radius=0.08)])
    assert layer.choose(turning(0.6, np.nan, -0.2, -0.1), "joint_velocity") == (2, 16)
    assert layer.tallies["vetoes"] == 2
    assert 0 < layer.choose(turning(0.6), "joint_velocity")[1] < 16
    for _ in range(12):
        layer.advance(max(layer.choose(turning(0.6), "joint_velocity")[1], 1))
    assert all(layer.tallies[name] for name in ("clips", "prefixes", "shortened", "stops"))
    assert layer.choose(turning(-0.3), "joint_velocity") == (0, 16)  # it is not trapped


@pytest.mark.unit
def test_candidates_of_another_shape_or_kind_are_refused():
    layer = vlatune.SafetyLayer(ROBOT, HOME)
    for shape, kind in [
        ((1, 4, 8), None),
        ((4, 7), None),
        ((1, 0, 7), None),
        ((1, 4, 7), "position"),
    ]:
        with pytest.raises(vlatune.InputError, match=r"must be \[K, n, 7\]|Unknown kind"):
            layer.choose(np.zeros(shape), kind)


@pytest.mark.unit
def test_a_cartesian_delta_moves_the_hand_by_that_much():
    layer = vlatune.SafetyLayer(ROBOT, HOME)
    layer.choose(np.tile([0.002, 0, 0.001, 0, 0, 0], (1, 20, 1)), "cartesian_delta")
    moved = layer.body.tip(layer.advance(20)[-1]) - layer.body.tip(HOME)
    np.testing.assert_allclose(moved, [0.04, 0, 0.02], atol=0.003)


def test_a_reckless_policy_does_harm_only_with_the_layer_off():
    options = {
        "model": Reckless(),
        "env": "franka-reach",
        "s": 8,
        "N": 1,
        "episodes": 6,
        "workers": 1,
    }
    (guarded,) = (result := vlatune.grid(**options)).cells
    assert guarded.counts["clips"] and guarded.counts["vetoes"]
    assert not faults_of_run(result.run)
    assert faults_of_run(vlatune.grid(**options, safety="off").run).keys() >= {
        "collision",
        "velocity",
    }


def test_the_shipped_policy_reaches_still_goals_safely():
    result = vlatune.grid(
        model="franka-reach", tasks="free,obstacle", s=4, N=2, K=8, episodes=10, workers=1
    )
    assert result.cells[0].success >= 0.9
    assert not faults_of_run(result.run)


def shove(candidates, state):
    return candidates + 5


def test_a_correction_is_certified_too():
    options = {"model": "franka-reach", "s": 4, "N": 1, "episodes": 2, "workers": 1}
    result = vlatune.grid(**options, correct=f"{__file__}:shove")
    assert result.cells[0].success == 0
    assert not faults_of_run(result.run)
